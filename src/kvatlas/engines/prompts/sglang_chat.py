"""How SGLang reads a chat, and what it passes to a chat template."""

import json
from typing import Any, NoReturn

from kvatlas._native import pack_tokens
from kvatlas.api.chat import text_part
from kvatlas.api.inputs import ChatInput, Message
from kvatlas.engines.prompts.common import without_nulls
from kvatlas.engines.prompts.rules import ServerOptions, TemplateArguments, TemplateTraits

_FUNCTION_FIELDS = ("description", "name", "parameters", "strict", "defer_loading")
_OMITTED_IF_NULL = ("strict", "defer_loading")
_SCHEMA_TYPES = ("null", "boolean", "object", "array", "number", "string", "integer")
_DEFINITION_KEYS = ("$defs", "definitions")
_THINKING_PARTS = ("thinking", "reasoning")
_TRUE_WORDS = ("1", "true", "yes", "y", "on")


def convert_chat(chat: ChatInput, options: ServerOptions) -> ChatInput | bytes:
    if chat.input_ids is not None:
        return pack_tokens(chat.input_ids)
    converted = new_chat(chat.messages, chat.tools, chat.tool_choice, _variables(chat))
    converted.continue_final_message = chat.continue_final_message
    return converted


def new_chat(
    messages: list[Message],
    tools: list[Message] | None,
    tool_choice: Any,
    variables: dict[str, Any],
    *,
    repairs_schemas: bool = True,
) -> ChatInput:
    """Return a chat that reaches the template in SGLang's way.

    SGLang repairs unusual tool schemas on `/tokenize`, and on the routes that `repairs_schemas`
    stands for. Such repairs are left to the worker.
    """
    chat = ChatInput(
        messages,
        tools=tools or None,
        may_call_tools=tool_choice != "none",
        variables=variables,
        tool_choice=tool_choice if tools else None,
        to_template=_template_arguments,
    )
    if not tools or tool_choice == "none":
        return chat
    functions = [_tool(tool)["function"] for tool in tools]
    chat.tokenize_differs = not all(map(_keeps_key_order, functions))
    if any(_may_be_repaired(function["parameters"]) for function in functions):
        if repairs_schemas:
            chat.to_template = _leave_to_worker
        else:
            chat.tokenize_differs = True
    return chat


def _variables(chat: ChatInput) -> dict[str, Any]:
    """Return the template variables, with those that the three fields for reasoning stand for."""
    effort = chat.reasoning_effort
    thinks = None
    if isinstance(chat.reasoning, dict):
        given = without_nulls(chat.reasoning)
        effort = given.get("effort", given.get("reasoning_effort", effort))
        if str(given.get("enabled", given.get("enable"))).strip().lower() in _TRUE_WORDS:
            thinks = True
    thinking = without_nulls(chat.thinking) if isinstance(chat.thinking, dict) else None
    if thinking is not None:
        effort = thinking.get("effort", effort)
        thinks = True
    variables: dict[str, Any] = {}
    if effort is not None:
        variables["reasoning_effort"] = _effort(effort)
        thinks = variables["reasoning_effort"] != "none"
    if thinking and "type" in thinking:
        thinks = thinking["type"] != "disabled"
    if thinks is not None:
        variables["thinking"] = variables["enable_thinking"] = thinks
    return with_given_variables(variables, chat.given_variables)


def with_given_variables(variables: dict[str, Any], given: dict[str, Any] | None) -> dict[str, Any]:
    """Let a request's `chat_template_kwargs` override the variables, unless its effort is null."""
    if not given:
        return variables
    overrides = {k: v for k, v in given.items() if k != "reasoning_effort" or v is not None}
    return variables | overrides


def _effort(given: Any) -> Any:
    if given == "off":
        return "none"
    return given if isinstance(given, str) else float(given)


def _leave_to_worker(chat: ChatInput, traits: TemplateTraits) -> NoReturn:
    raise ValueError("SGLang may rewrite the schema of a tool")


def _template_arguments(chat: ChatInput, traits: TemplateTraits) -> TemplateArguments:
    as_parts = traits.mentions_media or traits.loops_over_message_content
    messages = [_message(sent, as_parts=as_parts) for sent in chat.messages]
    last = messages[-1]
    is_plain_answer = isinstance(last["content"], str) and "reasoning_content" not in last
    if last["role"] == "assistant" and is_plain_answer:
        messages[-1] = {"role": "user", "content": last["content"]}
    tools = [_tool(tool) for tool in chat.tools or () if chat.may_call_tools]
    if isinstance(chat.tool_choice, dict):
        chosen = chat.tool_choice["function"]["name"]
        tools = [tool for tool in tools if tool["function"]["name"] == chosen]
    return messages, tools or None, chat.variables


def _message(sent: Message, *, as_parts: bool) -> Message:
    role = sent["role"].lower()
    content = sent.get("content")
    if len(sent) == 2 and isinstance(content, str):
        return {"role": role, "content": content}
    message = {"role": role, "content": _content(role, content, as_parts=as_parts)}
    if role == "user":
        return message
    for field in ("tool_call_id", "name", "phase"):
        message[field] = sent.get(field)
    message["reasoning_content"] = _reasoning(role, sent)
    if sent.get("tool_calls") is not None:
        message["tool_calls"] = [_call(call) for call in sent["tool_calls"]]
    if sent.get("tools") is not None:
        message["tools"] = [_tool(tool) for tool in sent["tools"]]
    message["prefix"] = sent.get("prefix")
    return without_nulls(message)


def _content(role: str, content: Any, *, as_parts: bool) -> Any:
    if not isinstance(content, list):
        return content or ""
    parts = []
    for part in content:
        if part["type"] == "text":
            parts.append(text_part(part["text"]))
        elif part["type"] == "tool_reference":
            parts.append({"type": "tool_reference", "name": part["name"]})
        elif part["type"] not in _THINKING_PARTS:
            raise ValueError("only text is supported")
    texts = [part["text"] for part in parts if "text" in part]
    is_tool_text = role == "tool" and len(texts) == len(parts)
    return parts if as_parts and not is_tool_text else " ".join(texts)


def _reasoning(role: str, sent: Message) -> Any:
    if sent.get("reasoning_content") is not None or role != "assistant":
        return sent.get("reasoning_content")
    if isinstance(sent.get("reasoning"), str):
        return sent["reasoning"]
    parts = sent["content"] if isinstance(sent.get("content"), list) else ()
    thoughts = [part for part in parts if part["type"] in _THINKING_PARTS]
    if not thoughts:
        return None
    return "".join(part.get("thinking") or part.get("text") or "" for part in thoughts)


def _call(sent: Message) -> Message:
    arguments = sent["function"].get("arguments")
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    function = {"name": sent["function"]["name"], "arguments": arguments}
    identity = {"id": sent.get("id"), "index": sent.get("index")}
    return {**identity, "type": "function", "function": function}


def _tool(sent: Message) -> Message:
    """Keep the known keys of a function in the client's order, and add the missing ones."""
    function = {name: v for name, v in sent["function"].items() if name in _FUNCTION_FIELDS}
    for name in _FUNCTION_FIELDS:
        function.setdefault(name, None)
    tool = {"type": sent.get("type", "function"), "function": function}
    if sent.get("defer_loading") is not None:
        tool["defer_loading"] = sent["defer_loading"]
        if function["defer_loading"] is None:
            function["defer_loading"] = sent["defer_loading"]
    for name in _OMITTED_IF_NULL:
        if function[name] is None:
            del function[name]
    return tool


def _keeps_key_order(function: Message) -> bool:
    """Tell whether `/tokenize` leaves a function as it is. That route moves nulls to the end."""
    return list(_tool({"function": without_nulls(function)})["function"]) == list(function)


def _may_be_repaired(schema: Any) -> bool:
    """Tell whether a schema has a type that is not standard, or definitions below its top."""
    pending = [schema]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            given = node.get("type")
            names = given if isinstance(given, list) else [given]
            if any(isinstance(name, str) and name not in _SCHEMA_TYPES for name in names):
                return True
            if node is not schema and not node.keys().isdisjoint(_DEFINITION_KEYS):
                return True
            pending += node.values()
    return False
