"""Anthropic's Messages API, and the chat that vLLM makes of such a request.

The conversion covers the common cases. For any other request, only a worker's render route can say
what the prompt is.
"""

import json
from typing import Any

from kvatlas.api import chat
from kvatlas.api.chat import ChatBody, Message
from kvatlas.api.inputs import ChatInput, Input
from kvatlas.api.request import RequestBody, body_parser
from kvatlas.api.route import Route, SampleRequest
from kvatlas.api.stream import StreamFormat, error_event, named_event

_PATH = "/v1/messages"
_BILLING_HEADER = "x-anthropic-billing-header"
"""Claude Code starts its system prompt with a block that changes each time. vLLM drops it."""


class _MessagesBody(ChatBody):
    system: Any = None
    thinking: Any = None
    output_config: Any = None

    def inputs(self, data: bytes, max_inputs: int) -> list[Input]:
        return [self.to_render_input(_PATH, data, self._converted())]

    def _converted(self) -> ChatInput | None:
        try:
            self.messages = _to_messages(self.system, self.messages or [])
            if self.tools is not None:
                self.tools = [chat.function_tool(tool, "input_schema") for tool in self.tools]
            self.tool_choice = (self.tool_choice or {}).get("type")
            self.reasoning_effort = (self.output_config or {}).get("effort")
            if (self.thinking or {}).get("type") == "disabled":
                self.reasoning_effort = "none"
            return self.to_chat(generates=True)
        except chat.CONVERSION_ERRORS:
            return None


class _CountTokensBody(RequestBody):
    def inputs(self, data: bytes, max_inputs: int) -> list[Input]:
        return []  # The worker prefills nothing.


def _to_messages(system: Any, turns: list[Message]) -> list[Message]:
    if isinstance(system, list):
        texts = (block["text"] for block in system)
        system = "".join(text for text in texts if not text.startswith(_BILLING_HEADER))
    messages: list[Message] = [{"role": "system", "content": system}] if system else []
    for turn in turns:
        role = turn["role"]
        if role not in ("user", "assistant"):
            raise ValueError(f"the role {role} is not converted")
        if isinstance(turn["content"], str):
            messages.append({"role": role, "content": turn["content"]})
        else:
            messages += _convert_blocks(role, turn["content"])
    return messages


def _convert_blocks(role: str, blocks: list[Message]) -> list[Message]:
    """Convert one turn. Each tool result becomes a message of its own, before the rest."""
    messages: list[Message] = []
    message: Message = {"role": role}
    parts = []
    for block in blocks:
        match block["type"]:
            case "text":
                if block["text"]:
                    parts.append(chat.text_part(block["text"]))
            case "image":
                parts.append(chat.image_part(_image_url(block["source"])))
            case "thinking":
                message["reasoning"] = message.get("reasoning", "") + block["thinking"]
            case "tool_use":
                arguments = json.dumps(block.get("input") or {})
                call = chat.tool_call(block["id"], block["name"], arguments)
                message.setdefault("tool_calls", []).append(call)
            case "tool_result" if role == "user":
                messages.append(_tool_result(block))
            case other:
                raise ValueError(f"the block type {other} is not converted")
    if len(parts) == 1 and parts[0]["type"] == "text":
        message["content"] = parts[0]["text"]
    elif parts:
        message["content"] = parts
    if role == "assistant" or parts:
        messages.append(message)
    return messages


def _image_url(source: Message) -> Any:
    if source["type"] == "url":
        return source["url"]
    return f"data:{source.get('media_type')};base64,{source.get('data')}"


def _tool_result(block: Message) -> Message:
    result = block.get("content") or ""
    text = result if isinstance(result, str) else "\n".join(part["text"] for part in result)
    return {"role": "tool", "tool_call_id": block["tool_use_id"], "content": text}


def _sample(text: str, image: str | None) -> dict[str, Any]:
    content: Any = text
    if image is not None:
        source = {"type": "base64", "media_type": "image/png", "data": image}
        content = [{"type": "image", "source": source}, chat.text_part(text)]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "temperature": 0}


ROUTE = Route(
    path=_PATH,
    kind="generate",
    parser=body_parser(_MessagesBody),
    stream=StreamFormat(
        token_event=named_event(b"content_block_delta"),
        final_event=named_event(b"message_stop"),
        error_event=error_event(),
        names_events=True,
    ),
    samples=(SampleRequest("messages", _sample, takes_images=True),),
    sample_headers={"anthropic-version": "2023-06-01"},
)
COUNT_TOKENS_ROUTE = Route(
    path=_PATH + "/count_tokens", kind="utility", parser=body_parser(_CountTokensBody)
)
