"""The chat that vLLM makes of a request to the Messages API."""

from typing import Any

from kvatlas.api.chat import effort_variables, image_part, text_part
from kvatlas.api.inputs import ChatInput, Message, MessagesInput
from kvatlas.engines.prompts.common import (
    blocks_of,
    object_schema,
    simplest_content,
    tool_use_call,
    without_nulls,
)
from kvatlas.engines.prompts.rules import ServerOptions
from kvatlas.engines.prompts.vllm_chat import BILLING_HEADER, convert_chat

_TOOL_CHANGES = ("tool_addition", "tool_removal")


def convert_messages(request: MessagesInput, options: ServerOptions) -> ChatInput:
    effort = request.reasoning_effort
    if (request.thinking or {}).get("type") == "disabled":
        effort = "none" if options.can_disable_thinking else "low"
    tools = _current_tools(request)
    chat = ChatInput(
        _messages(request, options),
        tools=None if tools is None else [_function_tool(tool) for tool in tools],
        may_call_tools=(request.tool_choice or {}).get("type") != "none",
        variables=effort_variables(effort, request.variables),
    )
    return convert_chat(chat, options)


def _messages(request: MessagesInput, options: ServerOptions) -> list[Message]:
    system = request.system if isinstance(request.system, str) else _system_text(request.system)
    messages: list[Message] = []
    for turn in request.messages:
        role = turn["role"]
        content = turn["content"]
        if role == "system" and options.merges_system:
            system += _system_text(content)
        elif role == "system":
            text = _system_text(content)
            if text:
                messages.append({"role": role, "content": text})
        elif isinstance(content, str):
            messages.append({"role": role, "content": content})
        else:
            messages += _convert_blocks(role, content)
    return [{"role": "system", "content": system}, *messages] if system else messages


def _system_text(content: Any) -> str:
    texts = (block.get("text") or "" for block in blocks_of(content) if block["type"] == "text")
    return "".join(text for text in texts if not text.startswith(BILLING_HEADER))


def _convert_blocks(role: str, blocks: list[Message]) -> list[Message]:
    """Convert one turn. A user's tool results become messages of their own, before the rest."""
    messages: list[Message] = []
    message: Message = {"role": role}
    parts = []
    for block in blocks:
        match block["type"]:
            case "text" if block.get("text"):
                parts.append(text_part(block["text"]))
            case "image" if block.get("source"):
                parts.append(_image(block["source"]))
            case "thinking" if block.get("thinking") is not None:
                message["reasoning"] = message.get("reasoning", "") + block["thinking"]
            case "tool_use":
                message.setdefault("tool_calls", []).append(tool_use_call(block))
            case "tool_result" if role == "user":
                messages += _convert_tool_result(block)
            case "tool_result":
                parts.append(text_part(f"Tool result: {block.get('content') or ''}"))
            case "text" | "image" | "thinking" | "redacted_thinking" | "tool_reference":
                pass
            case other:
                raise ValueError(f"the block type {other} is not known")
    if parts:
        message["content"] = simplest_content(parts)
    if parts or role != "user":
        messages.append(message)
    return messages


def _convert_tool_result(block: Message) -> list[Message]:
    """Convert a result to up to three messages: its text, its images and its tool references."""
    texts = []
    images = []
    references = []
    for part in blocks_of(block.get("content")):
        match part.get("type"):
            case "text":
                texts.append(part.get("text", ""))
            case "image":
                images.append(_image(part.get("source", {})))
            case "tool_reference" if part.get("tool_name") or part.get("name"):
                name = part.get("tool_name") or part["name"]
                references.append({"type": "tool_reference", "name": name})
    result = {"role": "tool", "tool_call_id": block.get("tool_use_id") or ""}
    messages: list[Message] = [{**result, "content": "\n".join(texts)}]
    if images:
        messages.append({"role": "user", "content": images})
    if references:
        messages.append({**result, "content": references})
    return messages


def _image(source: Message) -> Message:
    if source.get("type") == "url":
        return image_part(source["url"])
    return image_part(f"data:{source.get('media_type', 'image/jpeg')};base64,{source['data']}")


def _current_tools(request: MessagesInput) -> list[Message] | None:
    """Return the tools that are left after the additions and removals in system messages."""
    system = (turn["content"] for turn in request.messages if turn["role"] == "system")
    blocks = (block for content in system for block in blocks_of(content))
    changes = [block for block in blocks if block["type"] in _TOOL_CHANGES]
    if not changes:
        return request.tools
    tools = {tool["name"]: tool for tool in request.tools or ()}
    is_removed = {}
    for change in changes:
        definition = change["tool"].get("definition")
        name = (definition or change["tool"])["name"]
        is_removed[name] = change["type"] == "tool_removal"
        if not is_removed[name]:
            tools[name] = definition or {**tools[name], "defer_loading": None}
    return [tool for name, tool in tools.items() if not is_removed.get(name)]


def _function_tool(tool: Message) -> Message:
    function = {
        "name": tool["name"],
        "description": tool.get("description"),
        "parameters": object_schema(tool),
        "strict": tool.get("strict"),
        "defer_loading": tool.get("defer_loading"),
    }
    return {"type": "function", "function": without_nulls(function)}
