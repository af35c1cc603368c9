"""The chat that SGLang makes of a request to the Responses API."""

import base64
import json
import zlib
from typing import Any

from kvatlas.api.chat import image_part, text_part, tool_call
from kvatlas.api.inputs import ChatInput, Message, ResponsesInput
from kvatlas.engines.prompts.common import (
    CUSTOM_TOOL_SCHEMA,
    blocks_of,
    custom_tool_call,
    without_nulls,
)
from kvatlas.engines.prompts.rules import ServerOptions
from kvatlas.engines.prompts.sglang_chat import new_chat, with_given_variables

_DEVELOPER_HEADING = "Developer instructions:"
_IMAGE_PARTS = ("input_image", "image_url")
_ITEM_FIELDS = ("id", "status", "type")
_PACKED_REASONING_PREFIX = "sglang-reasoning-v1."
_MAX_UNPACKED_BYTES = 1 << 20
_MAX_UNPACKED_RATIO = 16
"""Packed reasoning that grows more than so many times is not unpacked, to bound the memory used."""


def convert_responses(request: ResponsesInput, options: ServerOptions) -> ChatInput:
    messages = [{"role": "system", "content": request.system}] if request.system else []
    for item in request.messages:
        message = _convert_item(item, options)
        if message is None:
            continue
        if messages and _continues_turn(messages[-1], message):
            _extend_turn(messages[-1], message)
        else:
            messages.append(message)
    if options.merges_system:
        messages = _with_system_first(messages)
    declared = (tool for tool in request.tools or () if tool["type"] in ("function", "custom"))
    tools = [_function_tool(tool) for tool in declared]
    choice = _tool_choice(request.tool_choice)
    return new_chat(messages, tools, choice, _variables(request), repairs_schemas=False)


def _variables(request: ResponsesInput) -> dict[str, Any]:
    effort = None if request.reasoning is None else request.reasoning.get("effort", "medium")
    variables: dict[str, Any] = {}
    if effort is not None:
        variables["reasoning_effort"] = effort
        variables["thinking"] = variables["enable_thinking"] = effort != "none"
    return with_given_variables(variables, request.variables)


def _convert_item(item: Message, options: ServerOptions) -> Message | None:
    match item.get("type"):
        case "function_call":
            call = tool_call(item.get("call_id") or item["id"], item["name"], _arguments(item))
            return {"role": "assistant", "tool_calls": [call]}
        case "custom_tool_call":
            return {"role": "assistant", "tool_calls": [custom_tool_call(item)]}
        case "function_call_output" | "custom_tool_call_output":
            content = _tool_output(item.get("output", ""), options)
            return {"role": "tool", "tool_call_id": item.get("call_id"), "content": content}
        case "reasoning":
            text = _reasoning_text(item)
            return {"role": "assistant", "reasoning_content": text} if text else None
        case None | "message":
            return _convert_message(item)
        case other:
            raise ValueError(f"the item type {other} is not known")


def _convert_message(item: Message) -> Message:
    message = without_nulls({k: v for k, v in item.items() if k not in _ITEM_FIELDS})
    if isinstance(message.get("content"), list):
        message["content"] = [_part(part) for part in message["content"]]
    if message["role"] == "developer":
        message["role"] = "system"
        message["content"] = _with_developer_heading(message.get("content"))
    return message


def _part(part: Message) -> Message:
    if part["type"] in ("input_text", "output_text"):
        return text_part(part.get("text", ""))
    return image_part(part["image_url"]) if part["type"] == "input_image" else part


def _with_developer_heading(content: Any) -> Any:
    if isinstance(content, str):
        return f"{_DEVELOPER_HEADING}\n{content}"
    if content is None:
        return None
    for number, part in enumerate(content):
        if "text" in part:
            headed = text_part(f"{_DEVELOPER_HEADING}\n{part['text']}")
            return [*content[:number], headed, *content[number + 1 :]]
    return [text_part(_DEVELOPER_HEADING), *content]


def _arguments(item: Message) -> str:
    arguments = item.get("arguments")
    if isinstance(arguments, dict):
        return json.dumps(arguments)
    return arguments if isinstance(arguments, str) and arguments.strip() else "{}"


def _tool_output(output: Any, options: ServerOptions) -> Any:
    if not isinstance(output, list):
        return output
    if options.takes_images and any(part.get("type") in _IMAGE_PARTS for part in output):
        return [_part(part) for part in output]
    return "".join(part.get("text", "") for part in output)


def _reasoning_text(item: Message) -> str:
    for field in ("summary", "content"):
        text = "\n".join(filter(None, (part.get("text") for part in item.get(field) or ())))
        if text:
            return text
    return _unpack_reasoning(item.get("encrypted_content") or "")


def _unpack_reasoning(packed: str) -> str:
    """Read the `encrypted_content` that SGLang itself wrote, which is only compressed."""
    if not packed.startswith(_PACKED_REASONING_PREFIX):
        return ""
    limit = min(_MAX_UNPACKED_BYTES, _MAX_UNPACKED_RATIO * len(packed))
    unpacker = zlib.decompressobj()
    try:
        compressed = base64.urlsafe_b64decode(packed.removeprefix(_PACKED_REASONING_PREFIX))
        text = unpacker.decompress(compressed, limit)
    except zlib.error:
        return ""
    if not unpacker.eof:
        raise ValueError("the reasoning is too long, or it is cut off")
    return text.decode()


def _continues_turn(turn: Message, message: Message) -> bool:
    """Tell whether a message belongs to the same answer of the assistant as the turn before it."""
    if turn["role"] != "assistant" or message["role"] != "assistant":
        return False
    if turn.get("phase") == message.get("phase") or turn.keys() == {"role", "reasoning_content"}:
        return True
    return turn.get("phase") == "commentary" and message.keys() == {"role", "tool_calls"}


def _extend_turn(turn: Message, message: Message) -> None:
    if "phase" in message:
        turn["phase"] = message["phase"]
    if message.get("content", "") != "":
        turn["content"] = _joined_content(turn.get("content", ""), message["content"])
    if message.get("tool_calls"):
        turn["tool_calls"] = [*turn.get("tool_calls", ()), *message["tool_calls"]]
    if message.get("reasoning_content"):
        thoughts = (turn.get("reasoning_content"), message["reasoning_content"])
        turn["reasoning_content"] = "\n".join(filter(None, thoughts))


def _joined_content(first: Any, second: Any) -> Any:
    if first == "":
        return second
    if isinstance(first, str) and isinstance(second, str):
        return f"{first}\n\n{second}"
    return blocks_of(first) + blocks_of(second)


def _with_system_first(messages: list[Message]) -> list[Message]:
    system = (message for message in messages if message["role"] == "system")
    parts = (part for message in system for part in blocks_of(message.get("content")))
    texts = [part["text"] for part in parts if "text" in part]
    others = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": "\n\n".join(texts)}, *others] if texts else others


def _function_tool(tool: Message) -> Message:
    is_custom = tool["type"] == "custom"
    function = {
        "name": tool["name"],
        "description": _custom_description(tool) if is_custom else tool.get("description"),
        "parameters": CUSTOM_TOOL_SCHEMA if is_custom else tool.get("parameters"),
        "strict": tool.get("strict", False),
    }
    return {"type": "function", "function": function}


def _custom_description(tool: Message) -> str | None:
    paragraphs = [tool.get("description")]
    form = tool.get("format") or {}
    if form.get("type") == "grammar":
        syntax = form.get("syntax") or "lark"
        grammar = form.get("definition") or ""
        paragraphs.append(f"The payload must conform to this {syntax} grammar:\n{grammar}")
    return "\n\n".join(filter(None, paragraphs)) or None


def _tool_choice(choice: Any) -> Any:
    if not isinstance(choice, dict):
        return choice
    name = choice.get("name") or (choice.get("function") or {}).get("name")
    if name and choice.get("type") in ("function", "custom"):
        return {"type": "function", "function": {"name": name}}
    return "auto"
