"""Anthropic's Messages API."""

from typing import Any

from kvatlas.api import chat
from kvatlas.api.chat import ChatBody
from kvatlas.api.inputs import Input, MessagesInput
from kvatlas.api.request import RequestBody, body_parser
from kvatlas.api.route import Route, SampleRequest
from kvatlas.api.stream import StreamFormat, error_event, named_event

_PATH = "/v1/messages"


class _MessagesBody(ChatBody):
    system: Any = None
    output_config: Any = None

    def inputs(self, data: bytes, max_inputs: int) -> list[Input]:
        return [self.to_render_input(_PATH, data, self._conversation())]

    def _conversation(self) -> MessagesInput | None:
        if not self.messages:
            return None
        config = self.output_config if isinstance(self.output_config, dict) else {}
        return MessagesInput(
            self.messages,
            tools=self.tools,
            variables=self.chat_template_kwargs or {},
            tool_choice=self.tool_choice,
            reasoning_effort=config.get("effort"),
            thinking=self.thinking,
            system=self.system,
        )


class _CountTokensBody(RequestBody):
    def inputs(self, data: bytes, max_inputs: int) -> list[Input]:
        return []  # The worker prefills nothing.


def _sample(text: str, image: str | None) -> dict[str, Any]:
    content: Any = text
    if image is not None:
        source = {"type": "base64", "media_type": "image/png", "data": image}
        content = [{"type": "image", "source": source}, chat.text_part(text)]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "temperature": 0}


def _sample_with_tools(text: str, image: str | None) -> dict[str, Any]:
    tool = {**chat.SAMPLE_TOOL, "input_schema": chat.SAMPLE_TOOL_SCHEMA}
    return {**_sample(text, None), "tools": [tool]}


ROUTE = Route(
    path=_PATH,
    kind="generate",
    is_chat=True,
    parser=body_parser(_MessagesBody),
    stream=StreamFormat(
        token_event=named_event(b"content_block_delta"),
        final_event=named_event(b"message_stop"),
        error_event=error_event(),
        names_events=True,
    ),
    one_token={"max_tokens": 1},
    samples=(
        SampleRequest("messages", _sample, takes_images=True),
        SampleRequest("messages that offer tools", _sample_with_tools, "tool_call"),
    ),
    sample_headers={"anthropic-version": "2023-06-01"},
)
COUNT_TOKENS_ROUTE = Route(
    path=_PATH + "/count_tokens", kind="utility", parser=body_parser(_CountTokensBody)
)
