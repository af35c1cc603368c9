"""OpenAI's Responses API, and the chat that vLLM makes of such a request.

The conversion covers the common cases. For any other request, only a worker's render route can say
what the prompt is.
"""

from typing import Any

from kvatlas.api import chat
from kvatlas.api.chat import ChatBody, Message
from kvatlas.api.inputs import ChatInput, Input
from kvatlas.api.request import body_parser
from kvatlas.api.route import Route, SampleRequest
from kvatlas.api.stream import StreamFormat, error_event, named_event

_PATH = "/v1/responses"


class _ResponsesBody(ChatBody):
    input: Any = None
    instructions: Any = None
    reasoning: Any = None
    truncation: Any = None

    def inputs(self, data: bytes, max_inputs: int) -> list[Input]:
        if self.previous_response_id is not None:
            raise ValueError("only the worker knows the earlier turns")
        rendering = self.to_render_input(_PATH, data, self._converted())
        rendering.media_options.append(self.truncation)
        return [rendering]

    def _converted(self) -> ChatInput | None:
        try:
            self.messages = _to_messages(self.instructions, self.input)
            tools = [chat.function_tool(tool, "parameters") for tool in self.tools or ()]
            self.tools = tools or None
            self.reasoning_effort = (self.reasoning or {}).get("effort")
            return self.to_chat(generates=True)
        except chat.CONVERSION_ERRORS:
            return None


def _to_messages(instructions: Any, items: Any) -> list[Message]:
    messages: list[Message] = []
    if instructions:
        messages.append({"role": "system", "content": instructions})
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    for item in items:
        _add_item(messages, item)
    if items[-1].get("status") in ("in_progress", "incomplete"):
        raise ValueError("the last message is to be continued")
    return messages


def _add_item(messages: list[Message], item: Message) -> None:
    kind = item.get("type", "message")
    if kind == "function_call_output":
        content = _to_content(item["output"])
        messages.append({"role": "tool", "content": content, "tool_call_id": item["call_id"]})
    elif kind == "function_call":
        call = chat.tool_call(item["call_id"], item["name"], item["arguments"])
        _assistant_turn(messages, lacking=None).setdefault("tool_calls", []).append(call)
    elif kind == "reasoning" or (kind == "message" and item["role"] == "assistant"):
        field = "reasoning" if kind == "reasoning" else "content"
        parts = item["content"]
        text = parts if isinstance(parts, str) else parts[0]["text"]
        _assistant_turn(messages, lacking=field)[field] = text
    elif kind == "message":
        messages.append({"role": item["role"], "content": _to_content(item["content"])})
    else:
        raise ValueError(f"the item type {kind} is not converted")


def _assistant_turn(messages: list[Message], lacking: str | None) -> Message:
    """Return the last message if it is the assistant's and lacks that field, or else add one."""
    if not messages or messages[-1]["role"] != "assistant" or lacking in messages[-1]:
        messages.append({"role": "assistant"})
    return messages[-1]


def _to_content(content: Any) -> Any:
    if isinstance(content, str):
        return content
    return [
        chat.image_part(part["image_url"])
        if part["type"] == "input_image"
        else chat.text_part(part["text"])
        for part in content
    ]


def _sample(text: str, image: str | None) -> dict[str, Any]:
    items: Any = text
    if image is not None:
        url = f"data:image/png;base64,{image}"
        picture = {"type": "input_image", "image_url": url, "detail": "auto"}
        items = [{"role": "user", "content": [picture, {"type": "input_text", "text": text}]}]
    return {"input": items, "store": False, "max_output_tokens": 1, "temperature": 0}


def _sample_with_tool_call(text: str, image: str | None) -> dict[str, Any]:
    call_id = chat.SAMPLE_CALL_ID
    name = chat.SAMPLE_TOOL["name"]
    items = [
        {"role": "user", "content": text},
        {"type": "function_call", "call_id": call_id, "name": name, "arguments": "{}"},
        {"type": "function_call_output", "call_id": call_id, "output": "Nothing."},
    ]
    tool = {"type": "function", **chat.SAMPLE_TOOL, "parameters": chat.SAMPLE_TOOL_SCHEMA}
    return {**_sample(text, None), "input": items, "tools": [tool], "tool_choice": "none"}


_EVENTS = StreamFormat(
    token_event=named_event(rb"response\.[\w.]+\.delta"),
    # An answer that reaches its token limit is `incomplete`, which is no error.
    final_event=named_event(rb"response\.(?:completed|incomplete|failed)"),
    error_event=error_event(rb"error|response\.(?:error|failed)"),
    names_events=True,
)

ROUTE = Route(
    path=_PATH,
    kind="generate",
    parser=body_parser(_ResponsesBody),
    stream=_EVENTS,
    stores_responses=True,
    samples=(
        SampleRequest("responses", _sample, takes_images=True),
        SampleRequest("responses with a tool call", _sample_with_tool_call, "tool_call"),
        SampleRequest("responses follow-up", _sample, "follow_up"),
    ),
)
RETRIEVE_ROUTE = Route(path=_PATH + "/{id}", method="GET", kind="stored", stream=_EVENTS)
CANCEL_ROUTE = Route(path=_PATH + "/{id}/cancel", kind="stored")
