"""The forms in which a request gives a prompt, before that prompt is tokenized."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from msgspec import Struct

from kvatlas.scope import Media

ONLY_TEXT = "a message can have only text; images, audio and files are not supported"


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
    messages: list[dict[str, Any]]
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

    def media(self) -> list[Any]:
        """Return the content parts that are not text."""
        contents = (message.get("content") for message in self.messages)
        parts = (part for content in contents if isinstance(content, list) for part in content)
        return [part for part in parts if not is_text(part)]

    def shape(self) -> Hashable:
        """Return a value that is equal for chats that likely take one path through a template."""
        messages = frozenset(
            (message["role"], type(message.get("content")), frozenset(message))
            for message in self.messages
        )
        switches = frozenset(
            (name, value if isinstance(value, bool) else None)
            for name, value in self.variables.items()
        )
        flags = (
            bool(self.tools),
            self.may_call_tools,
            self.add_special_tokens,
            self.add_generation_prompt,
        )
        # The shape is kept as a hash, since the client chooses these names and their sizes.
        return "chat", hash((messages, self.messages[0]["role"], switches, flags))

    def tokenize_body(self) -> dict[str, Any]:
        """Return the body for a worker's `/tokenize`, without the model."""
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


class RenderInput(Struct):
    """A request whose prompt only a worker's render route is sure to know."""

    path: str
    """The path of the request's route. The render route is this path followed by `/render`."""
    body: bytes
    chat: ChatInput | None
    """The chat that the request is expected to become, if kvatlas can convert it."""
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
    return isinstance(part, str) or kind in ("text", "refusal", "thinking")
