"""OpenAI's Responses API."""

from typing import Any

from kvatlas.api import chat
from kvatlas.api.chat import ChatBody
from kvatlas.api.inputs import Input, ResponsesInput
from kvatlas.api.request import body_parser
from kvatlas.api.route import Route, SampleRequest
from kvatlas.api.stream import StreamFormat, error_event, named_event

_PATH = "/v1/responses"
_SAMPLE_OUTPUT_TOKENS = 3
"""SGLang's Rust front end refuses a smaller `max_output_tokens`."""


class _ResponsesBody(ChatBody):
    input: Any = None
    instructions: Any = None
    truncation: Any = None

    def inputs(self, data: bytes, max_inputs: int) -> list[Input]:
        if self.previous_response_id is not None:
            raise ValueError("only the worker knows the earlier turns")
        rendering = self.to_render_input(_PATH, data, self._conversation())
        rendering.media_options.append(self.truncation)
        return [rendering]

    def _conversation(self) -> ResponsesInput | None:
        items = self.input
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        if not items or not isinstance(items, list):
            return None
        if not all(isinstance(item, dict) for item in items):
            return None
        return ResponsesInput(
            items,
            tools=self.tools,
            variables=self.chat_template_kwargs or {},
            tool_choice=self.tool_choice,
            reasoning=self.reasoning,
            system=self.instructions,
        )


def _sample(text: str, image: str | None) -> dict[str, Any]:
    items: Any = text
    if image is not None:
        url = f"data:image/png;base64,{image}"
        picture = {"type": "input_image", "image_url": url, "detail": "auto"}
        items = [{"role": "user", "content": [picture, {"type": "input_text", "text": text}]}]
    limit = _SAMPLE_OUTPUT_TOKENS
    return {"input": items, "store": False, "max_output_tokens": limit, "temperature": 0}


def _sample_with_tools(text: str, image: str | None) -> dict[str, Any]:
    tool = {"type": "function", **chat.SAMPLE_TOOL, "parameters": chat.SAMPLE_TOOL_SCHEMA}
    return {**_sample(text, None), "tools": [tool]}


def _sample_with_tool_call(text: str, image: str | None) -> dict[str, Any]:
    call_id = chat.SAMPLE_CALL_ID
    name = chat.SAMPLE_TOOL["name"]
    items = [
        {"role": "user", "content": text},
        {"type": "function_call", "call_id": call_id, "name": name, "arguments": "{}"},
        {"type": "function_call_output", "call_id": call_id, "output": "Nothing."},
    ]
    return {**_sample_with_tools(text, None), "input": items, "tool_choice": "none"}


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
    is_chat=True,
    parser=body_parser(_ResponsesBody),
    stream=_EVENTS,
    one_token={"max_output_tokens": 1, "min_tokens": None, "store": False},
    stores_responses=True,
    samples=(
        SampleRequest("responses", _sample, takes_images=True),
        SampleRequest("responses with a tool call", _sample_with_tool_call, "tool_call"),
        SampleRequest("responses that offer tools", _sample_with_tools, "tool_call"),
        SampleRequest("responses follow-up", _sample, "follow_up"),
    ),
)
RETRIEVE_ROUTE = Route(
    path=_PATH + "/{id}",
    method="GET",
    other_methods=("DELETE",),  # Only TensorRT-LLM can delete a stored response.
    kind="stored",
    stream=_EVENTS,
)
CANCEL_ROUTE = Route(path=_PATH + "/{id}/cancel", kind="stored")
