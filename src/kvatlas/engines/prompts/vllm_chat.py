"""What vLLM passes to a chat template for a chat."""

import json
from typing import Any

from msgspec.structs import replace

from kvatlas.api.chat import text_part
from kvatlas.api.inputs import ChatInput, Message
from kvatlas.engines.prompts.rules import ServerOptions, TemplateArguments, TemplateTraits

BILLING_HEADER = "x-anthropic-billing-header"
"""Claude Code starts its system text with such a line, which changes each time. vLLM drops it."""

_TEXT_FIELDS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}
"""For each type of part that counts as text, the field that holds the text."""


def convert_chat(chat: ChatInput, options: ServerOptions) -> ChatInput:
    if options.hides_unusable_tools and not chat.may_call_tools:
        return replace(chat, tools=None)
    return chat


def template_arguments(
    chat: ChatInput, traits: TemplateTraits, *, is_validated: bool = True
) -> TemplateArguments:
    """Return the template's arguments. Validating a chat sorts some of its keys."""
    as_parts = traits.loops_over_parts
    messages = []
    has_developer = False
    for sent in chat.messages:
        role = sent["role"]
        content: Any = sent.get("content")
        is_plain = len(sent) == 2 and type(content) is str and role != "developer" and not as_parts
        if is_plain and (role != "system" or not content.startswith(BILLING_HEADER)):
            messages.append({"role": role, "content": content})
        else:
            messages.append(_message(sent, as_parts=as_parts, is_validated=is_validated))
            has_developer = has_developer or role == "developer"
    if has_developer and not traits.knows_developer:
        messages = _with_developer_as_system(messages)
    tools = None if chat.tools is None else [_tool(tool) for tool in chat.tools]
    variables = chat.variables
    if variables:
        # vLLM takes these two values to mean that a variable is not set.
        variables = {name: v for name, v in variables.items() if v not in (None, "auto")}
        tools = variables.get("tools", tools)
    return messages, tools, variables


def _message(sent: Message, *, as_parts: bool, is_validated: bool) -> Message:
    role = sent["role"]
    message = {"role": role, "content": _content(role, sent.get("content"), as_parts=as_parts)}
    if role == "assistant":
        if sent.get("tool_calls"):
            calls = sent["tool_calls"]
            message["tool_calls"] = [_call(call, is_validated=is_validated) for call in calls]
        if sent.get("reasoning") is not None:
            message["reasoning"] = message["reasoning_content"] = sent["reasoning"]
    if role == "tool" and "tool_call_id" in sent:
        message["tool_call_id"] = sent["tool_call_id"]
    for field in ("name", "task"):
        if isinstance(sent.get(field), str):
            message[field] = sent[field]
    if role == "developer":
        message["tools"] = sent.get("tools")
        if is_validated and message["tools"]:
            message["tools"] = [dict(sorted(tool.items())) for tool in message["tools"]]
    return message


def _content(role: str, sent: Any, *, as_parts: bool) -> Any:
    given = [sent] if isinstance(sent, str) else sent or ()
    parts = [_part(part) for part in given]
    if role == "system":
        parts = _without_billing_header(parts)
    is_text = all(part["type"] == "text" for part in parts)
    if as_parts:
        return "\n".join(part["text"] for part in parts) if role == "tool" and is_text else parts
    if any(part["type"] == "image" for part in parts):
        raise ValueError("the template has no place for images")
    return "\n".join(filter(None, (part.get("text") or part.get("name") for part in parts)))


def _part(sent: Any) -> Message:
    if isinstance(sent, str):
        return text_part(sent)
    kind = sent["type"]
    if kind in _TEXT_FIELDS:
        return text_part(sent[_TEXT_FIELDS[kind]] or "")
    if kind == "tool_reference":
        return {"type": kind, "name": sent["name"]}
    if kind in ("image_url", "input_image"):
        return {"type": "image"}
    raise ValueError("only text and images are supported")


def _without_billing_header(parts: list[Message]) -> list[Message]:
    kept = []
    for part in parts:
        text = part.get("text", "")
        if not text.startswith(BILLING_HEADER):
            kept.append(part)
        elif later_lines := text.partition("\n")[2]:
            kept.append(text_part(later_lines))
    return kept


def _with_developer_as_system(messages: list[Message]) -> list[Message]:
    """Give developer messages the system role, and join all system text in a first message."""
    system = [one for one in messages if one["role"] in ("system", "developer")]
    others = [one for one in messages if one["role"] not in ("system", "developer")]
    if len(system) == 1 and system[0] is messages[0]:
        first = {name: value for name, value in system[0].items() if name != "tools"}
        return [{**first, "role": "system"}, *others]
    texts = []
    for message in system:
        content = message["content"]
        if isinstance(content, list):
            content = "\n".join(part["text"] for part in content if "text" in part)
        texts.append(content)
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *others]


def _tool(sent: Message) -> Message:
    """Put the outer keys of a tool in vLLM's order. Those of the parameters keep their order."""
    given = sent["function"]
    function = {name: given.get(name) for name in ("name", "description", "parameters")}
    for name in ("strict", "defer_loading"):
        if given.get(name) is not None:
            function[name] = given[name]
    tool = {"type": "function", "function": function}
    if sent.get("defer_loading") is not None:
        tool["defer_loading"] = sent["defer_loading"]
        function.setdefault("defer_loading", sent["defer_loading"])
    return tool


def _call(sent: Message, *, is_validated: bool) -> Message:
    name = sent["function"]["name"]
    arguments = sent["function"].get("arguments")
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        arguments = {}
    function = {"name": name, "arguments": arguments}
    if is_validated:
        function = {"arguments": arguments, "name": name}
    return {"id": sent.get("id"), "function": function, "type": "function"}
