"""The part of an engine's adapter that concerns prompts.

A request becomes a prompt in two steps. `PromptRules.convert` makes a chat of it, which is what a
worker's `/tokenize` takes. The chat's `to_template` then makes the arguments of the chat template.
"""

from collections.abc import Callable
from itertools import combinations
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from kvatlas.api.inputs import ChatInput, Message, MessagesInput, ResponsesInput, TextInput
from kvatlas.engines.models import ServedModel

_CONVERSION_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    OverflowError,
    RecursionError,
)
"""What a conversion raises for a request that is malformed, or that the engine refuses."""

TemplateArguments = tuple[list[Message], list[Any] | None, dict[str, Any]]
"""The messages, the tools and the further variables of a chat template."""

ConvertedPrompt = TextInput | ChatInput | bytes
"""A prompt in one engine's own reading. Bytes are token ids, packed as u32."""


class TemplateTraits(Struct, frozen=True, kw_only=True):
    """What the engines find out about a chat template. The defaults stand for an unknown one."""

    loops_over_parts: bool = False
    """vLLM's test finds a loop over a message's content."""
    loops_over_message_content: bool = False
    """SGLang's narrower test finds such a loop."""
    mentions_media: bool = False
    mentions_thinking: bool = False
    knows_developer: bool = False
    """The template names the role `developer`."""
    reads_reasoning: bool = False
    """The template reads a message's `reasoning_content`."""
    accepts_late_system: bool = True
    """The template does not raise for a system message that is not the first message."""
    prints_late_system: bool = True
    can_disable_thinking: bool = True
    """The reasoning effort `none` gives a prompt that no other effort gives."""
    prints_whole_calls: bool = False
    """The order of the keys in a tool call shows in the prompt."""


class ServerOptions(Struct, frozen=True, kw_only=True):
    """The facts about a server on which its conversions depend, and which it does not state.

    They are guessed from the chat template, and corrected when token counts contradict them.
    """

    merges_system: bool = False
    """The server does not leave a later system message in its place."""
    hides_unusable_tools: bool = False
    """vLLM runs with `--exclude-tools-when-tool-choice-none`."""
    can_disable_thinking: bool = True
    """vLLM reads disabled thinking as the effort `none`, and otherwise as `low`."""
    prints_whole_calls: bool = False
    has_reasoning_parser: bool = False
    template_reads_reasoning: bool = False
    takes_images: bool = False


def _unchanged(chat: ChatInput, options: ServerOptions) -> ChatInput:
    return chat


def _not_converted(request: ChatInput, options: ServerOptions) -> ChatInput:
    raise ValueError("the engine's conversion of this API is not known")


def _default_options(traits: TemplateTraits) -> ServerOptions:
    return ServerOptions()


def _vllm_tokenize_body(prompt: TextInput | ChatInput, model: str) -> dict[str, Any] | None:
    if isinstance(prompt, ChatInput) and prompt.tokenize_differs:
        return None
    return {"model": model, **prompt.tokenize_body()}


class PromptRules(Struct, frozen=True, kw_only=True, eq=False):
    """How one engine turns a request into a prompt, and how it can be asked for the tokens.

    By default, chats and `/tokenize` work as in vLLM, and the other APIs are not predicted.
    """

    convert_chat: Callable[[ChatInput, ServerOptions], ChatInput | bytes] = _unchanged
    convert_messages: Callable[[MessagesInput, ServerOptions], ChatInput] = _not_converted
    convert_responses: Callable[[ResponsesInput, ServerOptions], ChatInput] = _not_converted
    likely_options: Callable[[TemplateTraits], ServerOptions] = _default_options
    uncertain_options: tuple[str, ...] = ()
    """The fields of `ServerOptions` that may be guessed wrongly for this engine."""
    tokenize_path: str = "/tokenize"
    tokenize_body: Callable[[TextInput | ChatInput, str], dict[str, Any] | None] = (
        _vllm_tokenize_body
    )
    """Makes the body for `tokenize_path` from a converted prompt and the name of a model.

    It returns None if that route cannot give the tokens that the request's own route would use.
    """
    has_render_routes: bool = False
    reads_tokenizer_fields: bool = True
    """The engine obeys `add_special_tokens` and `truncate_prompt_tokens` in a request."""
    read_template: Callable[[str], str] = str
    """Makes the source of a chat template from the text of the file that a server names."""
    model_id_names_tokenizer: bool = False
    """The engine states no model root, but a model's id is often its Hugging Face name."""

    def convert(
        self, item: TextInput | ChatInput, options: ServerOptions
    ) -> ConvertedPrompt | None:
        """Return the engine's reading of an input, or None if it has a part that is not known.

        The input is left unchanged.
        """
        try:
            if type(item) is ChatInput:
                return self.convert_chat(item, options)
            if isinstance(item, MessagesInput):
                return self.convert_messages(item, options)
            if isinstance(item, ResponsesInput):
                return self.convert_responses(item, options)
        except _CONVERSION_ERRORS:
            return None
        return item if self.reads_tokenizer_fields else replace(item, add_special_tokens=True)

    def alternatives(
        self, item: TextInput | ChatInput, options: ServerOptions
    ) -> list[ServerOptions]:
        """Return options for each different reading of an input, from `options` to the farthest."""
        found = []
        readings = []
        for count in range(len(self.uncertain_options) + 1):
            for names in combinations(self.uncertain_options, count):
                changed = replace(options, **{name: not getattr(options, name) for name in names})
                reading = self.convert(item, changed)
                if reading not in readings:
                    readings.append(reading)
                    found.append(changed)
        return found

    def tokenizer_name(self, model: ServedModel, stated: str | None) -> str | None:
        """Return the name or folder of a model's tokenizer, given what the server states for it."""
        fallback = model.id if self.model_id_names_tokenizer else None
        return stated or model.root or fallback
