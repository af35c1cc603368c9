"""Running a model's chat template on the arguments that an engine would give it."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from msgspec.structs import replace

from kvatlas.api.chat import effort_variables, tool_call
from kvatlas.api.inputs import ChatInput, Message
from kvatlas.engines.prompts.rules import TemplateTraits
from kvatlas.engines.prompts.vllm_chat import template_arguments
from kvatlas.tokenization import template_syntax

_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_MEDIA_WORDS = ("image", "audio", "video", "vision")
_PROBE_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
_LATE_SYSTEM_TEXT = "a later system message"


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and prints only its contents."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Most of a template's time would go to checking these two harmless look-ups."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute in obj and not hasattr(dict, attribute):
            return obj[attribute]
        if type(obj) is LoopContext and attribute in ("first", "last", "index", "index0"):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


# Templates are written for the settings and helpers that Hugging Face's library gives them.
_ENVIRONMENT = _Sandbox(
    trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"]
)
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.globals["raise_exception"] = _refuse
_ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
_BARE_ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
)


class ChatTemplate:
    """A compiled chat template. The constructor raises ValueError for a syntax error."""

    def __init__(self, source: str) -> None:
        self._source = source
        try:
            tree = _ENVIRONMENT.parse(source)
            self.traits = TemplateTraits(
                loops_over_parts=template_syntax.loops_over_parts(tree),
                loops_over_message_content=template_syntax.loops_over_message_content(tree),
                mentions_media=any(word in source for word in _MEDIA_WORDS),
                knows_developer='"developer"' in source or "'developer'" in source,
                reads_reasoning=template_syntax.reads_field(tree, "reasoning_content"),
                mentions_thinking="think" in source,
            )
            self._template = _ENVIRONMENT.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"line {error.lineno} of the chat template: {error.message}") from None
        self._template.globals = dict(self._template.globals)  # A ChainMap is slow to copy.
        late_system = _render_late_system(source)
        self.traits = replace(
            self.traits,
            accepts_late_system=late_system is not None,
            prints_late_system=_LATE_SYSTEM_TEXT in (late_system or ""),
            can_disable_thinking=self._can_disable_thinking(),
            prints_whole_calls=self._prints_whole_calls(),
        )

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return ChatTemplate, (self._source,)

    def render(self, chat: ChatInput, special_tokens: Mapping[str, str]) -> str:
        """Return a chat's prompt. A malformed chat, or the template itself, may raise anything."""
        messages, tools, variables = (chat.to_template or template_arguments)(chat, self.traits)
        return self._template.render(
            {"documents": None, **special_tokens, **variables},
            messages=messages,
            tools=tools,
            add_generation_prompt=chat.add_generation_prompt,
        )

    def _probe(self, messages: list[Message], **variables: Any) -> str | None:
        """Return the prompt for a small test chat, or None if the template refuses the chat."""
        try:
            return self._template.render(
                {**_PROBE_TOKENS, **variables},
                messages=messages,
                tools=None,
                add_generation_prompt=True,
            )
        except Exception:  # A template is a program, and may raise anything.
            return None

    def _can_disable_thinking(self) -> bool:
        def prompt_with(effort: str) -> str | None:
            greeting = [{"role": "user", "content": "Hi"}]
            return self._probe(greeting, **effort_variables(effort, None))

        disabled = prompt_with("none")
        return disabled is not None and disabled not in map(prompt_with, _EFFORTS)

    def _prints_whole_calls(self) -> bool:
        def prompt_with(function: Message) -> str | None:
            call = {**tool_call("call00001", "", ""), "function": function}
            answer = {"role": "assistant", "content": "", "tool_calls": [call]}
            return self._probe([{"role": "user", "content": "Hi"}, answer])

        name_first = prompt_with({"name": "f", "arguments": {}})
        return name_first != prompt_with({"arguments": {}, "name": "f"})


def _render_late_system(source: str) -> str | None:
    """Render a chat with a second system message, or return None if the template raises.

    The engines run this test without special tokens and without Hugging Face's helpers, so a
    template that needs those fails it, even if it would print such a message.
    """
    turns = [("system", "a"), ("user", "b"), ("system", _LATE_SYSTEM_TEXT), ("user", "c")]
    messages = [{"role": role, "content": text} for role, text in turns]
    try:
        template = _BARE_ENVIRONMENT.from_string(source)
        return template.render(messages=messages, add_generation_prompt=False)
    except Exception:  # A template is a program, and may raise anything.
        return None
