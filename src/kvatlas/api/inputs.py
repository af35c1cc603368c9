"""The forms in which a request gives a prompt, before that prompt is tokenized."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from msgspec import Struct

from kvatlas.scope import Media

ONLY_TEXT = "a message can have only text; images, audio and files are not supported"

Message = dict[str, Any]

_TEXT_PARTS = (
    "text",
    "refusal",
    "thinking",
    "reasoning",
    "input_text",
    "output_text",
    "tool_reference",
)
_MEDIA_BLOCKS = ("image", "document", "image_url", "input_image", "input_file", "input_audio")
_NESTING_FIELDS = ("content", "output", "summary")


class TextInput(Struct):
    text: str
    add_special_tokens: bool

    def shape(self) -> Hashable:
        """Return a value that is equal for texts that a tokenizer treats alike."""
        return "text", self.add_special_tokens, self.text.isascii()

    def tokenize_body(self) -> dict[str, Any]:
        """Return the body for a worker's `/tokenize`, without the model."""
        return {"prompt": self.text, "add_special_tokens": self.add_special_tokens}


class ChatInput(Struct):
    """A chat, as vLLM reads it. `PromptRules.convert` gives any engine's own reading."""

    messages: list[Message]
    tools: list[Any] | None = None
    may_call_tools: bool = True
    """The model may call the tools. Otherwise an engine may leave them out of the prompt."""
    variables: dict[str, Any] = {}
    """Further variables for the chat template."""
    add_special_tokens: bool = False
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template: str | None = None
    """The client's own chat template. It is a stranger's program, so only an engine may run it."""
    tool_choice: Any = None
    given_variables: dict[str, Any] | None = None
    """The request's `chat_template_kwargs`, without the variables that other fields stand for."""
    reasoning_effort: Any = None
    reasoning: Any = None
    thinking: Any = None
    input_ids: Any = None
    """SGLang runs these token ids in place of the messages."""
    path: str | None = None
    """The path of the request's route, if a worker may have a render route for it."""
    body: bytes = b""
    """The whole request, for that render route."""
    to_template: Callable[..., Any] | None = None
    """Makes the arguments of the chat template, if the engine does not make them as vLLM does."""
    tokenize_differs: bool = False
    """The engine's `/tokenize` would make another prompt of this chat than the real route does."""

    def media(self) -> list[Any]:
        """Return the content parts that are not text."""
        found = []
        for message in self.messages:
            content = message.get("content")
            if type(content) is list:
                found += [part for part in content if not is_text(part)]
        return found

    def shape(self) -> Hashable:
        """Return a value that is equal for chats that likely take one path through a template."""
        messages = self.messages
        kinds = set()
        for message in messages:
            content = message.get("content")
            form = _outline(content) if type(content) is list else type(content)
            kinds.add((message["role"], form, *message))
        flags = (self.add_special_tokens, self.add_generation_prompt, self.continue_final_message)
        ends = (messages[0]["role"], messages[-1]["role"])
        extras = None
        if self.tools or self.variables or self.thinking or self.reasoning or self.template:
            extras = self._shape_of_extras()
        # The shape is kept as a hash, since the client chooses these names and their sizes.
        return "chat", hash((frozenset(kinds), ends, flags, extras))

    def _shape_of_extras(self) -> Hashable:
        switches = frozenset(
            (name, value if isinstance(value, bool) else None)
            for name, value in self.variables.items()
        )
        tools = frozenset(map(_tool_outline, self.tools or ()))
        settings = map(_kind, (self.tool_choice, self.thinking, self.reasoning))
        return switches, tools, *settings, self.template is None

    def tokenize_body(self) -> dict[str, Any]:
        """Return the body for vLLM's `/tokenize`, without the model."""
        body = {
            "messages": self.messages,
            "tools": self.tools,
            "chat_template": self.template,
            "chat_template_kwargs": self.variables or None,
            "add_special_tokens": self.add_special_tokens,
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
        }
        return {name: value for name, value in body.items() if value is not None}


class _OtherApiInput(ChatInput):
    """A conversation whose messages and tools are still in the words of another API.

    Each engine converts such a request to a chat in its own way. Nothing in it has been validated.
    """

    system: Any = None
    """The system text that the request gives apart from its messages."""

    def media(self) -> list[Any]:
        blocks = _nested_parts(self.messages)
        return [block for block in blocks if _kind(block) in _MEDIA_BLOCKS]

    def shape(self) -> Hashable:
        roles = [_kind(message.get("role")) for message in self.messages]
        kinds = frozenset(
            (
                role,
                _kind(message),
                _kind(message.get("clear_at")),
                *(_outline(message.get(field)) for field in _NESTING_FIELDS),
            )
            for role, message in zip(roles, self.messages, strict=True)
        )
        ends = (roles[0], roles[-1], _kind(self.messages[-1].get("status")))
        has_late_system = "system" in roles[1:] or "developer" in roles[1:]
        system = min(len(self.system), 2) if isinstance(self.system, list) else bool(self.system)
        return hash((kinds, ends, has_late_system, system, self._shape_of_extras()))


class MessagesInput(_OtherApiInput):
    """A request to Anthropic's Messages API."""


class ResponsesInput(_OtherApiInput):
    """A request to OpenAI's Responses API. Its `messages` are the input items."""


class RenderInput(Struct):
    """A request that an engine converts, or whose images it processes, before it has a prompt."""

    path: str
    """The path of the request's route. The render route is this path followed by `/render`."""
    body: bytes
    chat: ChatInput | None
    """The request's conversation, or None if that is not a list of objects."""
    media_options: list[Any] = []
    """The other fields of the request that change how its images become tokens."""

    def shape(self) -> Hashable:
        """Return a value that is equal for requests that an engine likely converts alike."""
        if self.chat is None:
            return self.path, None
        return self.path, self.chat.shape(), min(len(self.chat.media()), 2)


Input = TextInput | ChatInput | RenderInput | bytes
"""One prompt of a request. Bytes are token ids, packed as u32."""


class Rendered(NamedTuple):
    """A prompt as the model sees it."""

    tokens: bytes
    """The token ids, packed as u32."""
    media: tuple[Media, ...] = ()


def is_text(part: Any) -> bool:
    """Tell whether a part of a message's content is text, as opposed to an image or other media."""
    kind = part.get("type") if isinstance(part, dict) else None
    return isinstance(part, str) or kind in _TEXT_PARTS


def _kind(value: Any) -> object:
    """Return a word itself, the `type` of an object, or else the value's Python type."""
    if isinstance(value, dict):
        value = value.get("type", value)
    return value if isinstance(value, str) else type(value)


def _outline(content: Any, *, is_nested: bool = False) -> object:
    """Return the kinds of the parts in some content, and of the parts directly inside those."""
    if not isinstance(content, list):
        return type(content)
    kinds: set[object] = set()
    for part in content:
        if not isinstance(part, dict):
            kinds.add(type(part))
        elif is_nested or "content" not in part:
            kinds.add(_kind(part))
        else:
            kinds.add((_kind(part), _outline(part["content"], is_nested=True)))
    return frozenset(kinds)


def _tool_outline(tool: Any) -> Hashable:
    if not isinstance(tool, dict):
        return None
    function = tool.get("function")
    return _kind(tool), *tool, *(function if isinstance(function, dict) else ())


def _nested_parts(messages: list[Message]) -> Iterator[Message]:
    """Yield the parts of these messages, and the parts inside those, in no particular order."""
    pending = list(messages)
    while pending:
        holder = pending.pop()
        for field in _NESTING_FIELDS:
            parts = holder.get(field)
            if isinstance(parts, list):
                found = [part for part in parts if isinstance(part, dict)]
                pending += found
                yield from found
