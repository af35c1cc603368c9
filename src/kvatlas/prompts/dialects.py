"""The chat that vLLM makes of a request to the Responses or the Messages API.

These follow the common cases. For the rest they raise one of UNFOLLOWABLE, and only the engine's
render route can say what the prompt is.
"""

import json
from typing import Any

UNFOLLOWABLE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
Message = dict[str, Any]


def from_responses(instructions: Any, items: Any) -> list[Message]:
    chat = [{"role": "system", "content": instructions}] if instructions else []
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        kind = item.get("type", "message")
        turn = chat[-1] if chat and chat[-1]["role"] == "assistant" else None
        if kind == "function_call_output":
            content = _responses_content(item["output"])
            chat.append({"role": "tool", "content": content, "tool_call_id": item["call_id"]})
        elif kind == "function_call":
            if turn is None:
                chat.append(turn := {"role": "assistant"})
            call = _call(item["call_id"], item["name"], item["arguments"])
            turn.setdefault("tool_calls", []).append(call)
        elif kind == "reasoning" or (kind == "message" and item["role"] == "assistant"):
            name, parts = "reasoning" if kind == "reasoning" else "content", item["content"]
            if turn is None or name in turn:
                chat.append(turn := {"role": "assistant"})
            turn[name] = parts if isinstance(parts, str) else parts[0]["text"]
        elif kind == "message":
            chat.append({"role": item["role"], "content": _responses_content(item["content"])})
        else:
            raise ValueError(kind)
    if not isinstance(items, str) and items[-1].get("status") in ("in_progress", "incomplete"):
        raise ValueError("the last message is to be continued")
    return chat


def _responses_content(content: Any) -> Any:
    if isinstance(content, str):
        return content
    return [
        _image(part["image_url"]) if part["type"] == "input_image" else _text(part["text"])
        for part in content
    ]


def responses_tools(tools: list[Any]) -> list[Any]:
    return [_tool(tool, "parameters") for tool in tools]


def from_messages(system: Any, messages: list[Message]) -> list[Message]:
    if isinstance(system, list):
        texts = (block["text"] for block in system)
        system = "".join(t for t in texts if not t.startswith("x-anthropic-billing-header"))
    chat = [{"role": "system", "content": system}] if system else []
    for message in messages:
        role, blocks = message["role"], message["content"]
        if role not in ("user", "assistant"):
            raise ValueError(role)
        turn = {"role": role, "content": blocks}
        if not isinstance(blocks, str):
            turn = _messages_turn(role, blocks, chat)
        if role == "assistant" or "content" in turn:
            chat.append(turn)
    return chat


def _messages_turn(role: str, blocks: list[Message], chat: list[Message]) -> Message:
    """Results of tools become messages of their own, which are added to `chat`."""
    turn: Message = {"role": role}
    parts = []
    for block in blocks:
        match block["type"]:
            case "text":
                parts += [_text(block["text"])] if block["text"] else []
            case "image":
                source = block["source"]
                inline = f"data:{source.get('media_type')};base64,{source.get('data')}"
                parts.append(_image(source["url"] if source["type"] == "url" else inline))
            case "thinking":
                turn["reasoning"] = turn.get("reasoning", "") + block["thinking"]
            case "tool_use":
                call = _call(block["id"], block["name"], json.dumps(block.get("input") or {}))
                turn.setdefault("tool_calls", []).append(call)
            case "tool_result" if role == "user":
                result = block.get("content") or ""
                text = result if isinstance(result, str) else "\n".join(p["text"] for p in result)
                chat.append({"role": "tool", "tool_call_id": block["tool_use_id"], "content": text})
            case other:
                raise ValueError(other)
    if parts:
        alone = len(parts) == 1 and parts[0]["type"] == "text"
        turn["content"] = parts[0]["text"] if alone else parts
    return turn


def messages_tools(tools: list[Any]) -> list[Any]:
    return [_tool(tool, "input_schema") for tool in tools]


def _text(text: str) -> Message:
    return {"type": "text", "text": text}


def _image(url: str) -> Message:
    return {"type": "image_url", "image_url": {"url": url}}


def _call(identity: str, name: str, arguments: str) -> Message:
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}


def _tool(sent: Message, schema: str) -> Message:
    function = {"name": sent["name"], "description": sent.get("description")}
    function["parameters"] = sent.get(schema)
    if sent.get("strict") is not None:
        function["strict"] = sent["strict"]
    return {"type": "function", "function": function}
