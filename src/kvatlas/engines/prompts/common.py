"""The pieces of the conversions in which vLLM and SGLang agree."""

import json
from typing import Any

from kvatlas.api.chat import tool_call
from kvatlas.api.inputs import Message

CUSTOM_TOOL_SCHEMA = {
    "type": "object",
    "properties": {
        "input": {"type": "string", "description": "The freeform text payload for this tool."}
    },
    "required": ["input"],
    "additionalProperties": False,
}
"""The parameters of the function that stands for a custom tool of the Responses API."""


def custom_tool_call(item: Message) -> Message:
    """Convert a `custom_tool_call` item to a call of the function that stands for its tool."""
    arguments = json.dumps({"input": item.get("input") or ""}, ensure_ascii=False)
    return tool_call(item.get("call_id") or item["id"], item["name"], arguments)


def tool_use_call(block: Message) -> Message:
    """Convert a `tool_use` block of the Messages API."""
    return tool_call(block["id"], block["name"], json.dumps(block.get("input") or {}))


def object_schema(tool: Message) -> Message:
    """Return the schema of a Messages tool. The engines add its type at the end if it has none."""
    schema: Message = tool["input_schema"]
    return schema if "type" in schema else {**schema, "type": "object"}


def simplest_content(parts: list[Message]) -> Any:
    """Return the text itself if it is the only part, and otherwise the parts."""
    if len(parts) == 1 and parts[0]["type"] == "text":
        return parts[0]["text"]
    return parts


def blocks_of(content: Any) -> list[Message]:
    """Return some content as a list of blocks, even if it is plain text or absent."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return list(content or ())


def without_nulls(fields: Message) -> Message:
    return {name: value for name, value in fields.items() if value is not None}
