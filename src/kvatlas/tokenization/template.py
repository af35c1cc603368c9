"""Running a model's chat template on what vLLM would give it.

This follows vLLM's common cases, not all of them. Its result is trusted only for shapes of chat on
which a worker has agreed with it.
"""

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

from kvatlas.api.inputs import ChatInput, is_text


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


class ChatTemplate:
    """Raises ValueError for a template with a syntax error."""

    def __init__(self, source: str) -> None:
        try:
            tree = _ENVIRONMENT.parse(source)
            self._takes_parts = any(_is_content(loop.iter) for loop in tree.find_all(nodes.For))
            self._template = _ENVIRONMENT.from_string(tree)
            self._template.globals = dict(self._template.globals)  # a ChainMap is slow to copy
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"line {error.lineno} of the chat template: {error.message}") from None

    def render(self, chat: ChatInput, special_tokens: Mapping[str, str]) -> str:
        """Raises whatever the template does, or a chat that is not well formed."""
        return self._template.render(
            {"documents": None, **special_tokens, **chat.variables},
            messages=[self._message(message) for message in chat.messages],
            tools=None if chat.tools is None else [_tool(tool) for tool in chat.tools],
            add_generation_prompt=chat.add_generation_prompt,
        )

    def _message(self, sent: dict[str, Any]) -> dict[str, Any]:
        role, content = sent["role"], sent.get("content")
        if len(sent) == 2 and isinstance(content, str) and not self._takes_parts:
            return {"role": role, "content": content}
        parts = [] if content is None else content if isinstance(content, list) else [content]
        texts = [_text(part) for part in parts]
        message: dict[str, Any] = {"role": role, "content": "\n".join(filter(None, texts))}
        if self._takes_parts and role != "tool":
            message["content"] = [
                {"type": "image"} if text is None else {"type": "text", "text": text}
                for text in texts
            ]
        elif None in texts:
            raise ValueError("the template has no place for images")
        if role == "assistant":
            if sent.get("tool_calls"):
                message["tool_calls"] = [_call(call) for call in sent["tool_calls"]]
            if sent.get("reasoning") is not None:
                message["reasoning"] = message["reasoning_content"] = sent["reasoning"]
        if role == "tool" and "tool_call_id" in sent:
            message["tool_call_id"] = sent["tool_call_id"]
        if isinstance(sent.get("name"), str):
            message["name"] = sent["name"]
        return message


def _text(part: Any) -> str | None:
    """None for an image."""
    if isinstance(part, str):
        return part
    if not is_text(part) and part["type"] != "image_url":
        raise ValueError("only text and images are supported")
    return str(part[part["type"]] or "") if is_text(part) else None


def _is_content(node: nodes.Node) -> bool:
    """Whether a loop runs over a message's content, which must then be a list of parts."""
    match node:
        case nodes.Filter(node=inner) if inner is not None:
            return _is_content(inner)
        case nodes.Getattr(attr="content") | nodes.Name(name="content"):
            return True
        case nodes.Getitem(arg=nodes.Const(value="content")):
            return True
    return False


def _tool(sent: dict[str, Any]) -> dict[str, Any]:
    """vLLM fixes the order of the outer keys, and leaves those of the parameters alone."""
    given = sent["function"]
    function = {name: given.get(name) for name in ("name", "description", "parameters")}
    if given.get("strict") is not None:
        function["strict"] = given["strict"]
    return {"type": "function", "function": function}


def _call(sent: dict[str, Any]) -> dict[str, Any]:
    arguments = sent["function"].get("arguments")
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        arguments = None
    function = {**sent["function"], "arguments": arguments if isinstance(arguments, dict) else {}}
    return {**sent, "function": function}
