"""OpenAI's chat completions route."""

from typing import Any

from kvatlas.api.inputs import ChatInput, Input, Message, RenderInput
from kvatlas.api.loose_types import loose_bool, loose_int
from kvatlas.api.request import RequestBody, body_parser
from kvatlas.api.route import Route, SampleRequest
from kvatlas.api.stream import CHOICE_CHUNKS

SAMPLE_TOOL = {"name": "look_up", "description": "Looks a word up."}
SAMPLE_TOOL_SCHEMA = {"type": "object", "properties": {}}
SAMPLE_CALL_ID = "call00001"

_PATH = "/v1/chat/completions"
_CONTENT_TYPES = (str, list, type(None))


class ChatBody(RequestBody):
    """The fields that go into a chat template."""

    messages: list[Message] | None = None
    tools: list[Any] | None = None
    tool_choice: Any = None
    documents: Any = None
    reasoning_effort: Any = None
    reasoning: Any = None
    thinking: Any = None
    input_ids: Any = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: Any = None
    continue_final_message: Any = None
    mm_processor_kwargs: Any = None
    media_io_kwargs: Any = None

    def to_chat(self, *, generates: bool) -> ChatInput:
        """Return the request's chat, or raise ValueError."""
        if not self.messages:
            raise ValueError("messages must be a list with at least one message")
        for message in self.messages:
            has_content = isinstance(message.get("content"), _CONTENT_TYPES)
            if not has_content or not isinstance(message.get("role"), str):
                raise ValueError("each message needs a role, and text or a list as its content")
        variables = dict(self.chat_template_kwargs or {})
        if generates:
            self._prepare_for_generation(self.messages, variables)
        add_prompt = loose_bool(self.add_generation_prompt, "add_generation_prompt")
        continues = loose_bool(self.continue_final_message, "continue_final_message")
        return ChatInput(
            self.messages,
            tools=self.tools,
            may_call_tools=self.tool_choice != "none",
            variables=variables,
            add_special_tokens=bool(loose_bool(self.add_special_tokens, "add_special_tokens")),
            add_generation_prompt=generates if add_prompt is None else add_prompt,
            continue_final_message=bool(continues),
            template=self.chat_template,
            tool_choice=self.tool_choice,
            given_variables=self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
            reasoning=self.reasoning,
            thinking=self.thinking,
            input_ids=self.input_ids,
        )

    def to_render_input(self, path: str, data: bytes, chat: ChatInput | None) -> RenderInput:
        media_options = [
            self.mm_processor_kwargs,
            self.media_io_kwargs,
            self.truncate_prompt_tokens,
            self.truncation_side,
        ]
        return RenderInput(path, data, chat, media_options)

    def _prepare_for_generation(self, messages: list[Message], variables: dict[str, Any]) -> None:
        """Make the changes that vLLM's chat route makes and its `/tokenize` route does not."""
        for message in messages:
            if "reasoning_content" in message and message.get("reasoning") is None:
                message["reasoning"] = message["reasoning_content"]
        if self.documents is not None:
            variables["documents"] = self.documents
        if self.reasoning_effort is not None:
            variables.update(effort_variables(self.reasoning_effort, variables))


class _ChatCompletionBody(ChatBody):
    echo: Any = None
    top_logprobs: Any = 0

    def inputs(self, data: bytes, max_inputs: int) -> list[Input]:
        chat = self.to_chat(generates=True)
        chat.path = _PATH
        chat.body = data
        return [self.to_render_input(_PATH, data, chat) if chat.media() else chat]

    def wants_prompt_logprobs(self) -> bool:
        echoes = loose_bool(self.echo, "echo")
        if echoes and loose_int(self.top_logprobs, "top_logprobs") is not None:
            return True
        return super().wants_prompt_logprobs()


def text_part(text: str) -> Message:
    return {"type": "text", "text": text}


def image_part(url: str) -> Message:
    return {"type": "image_url", "image_url": {"url": url}}


def tool_call(call_id: str, name: str, arguments: str) -> Message:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def effort_variables(effort: Any, given: dict[str, Any] | None) -> dict[str, Any]:
    """Return the template variables that vLLM makes of a reasoning effort and the given ones."""
    if effort is None:
        return dict(given or {})
    return {"enable_thinking": effort != "none", **(given or {}), "reasoning_effort": effort}


def _sample(text: str, image: str | None) -> dict[str, Any]:
    content: Any = text
    if image is not None:
        content = [image_part(f"data:image/png;base64,{image}"), text_part(text)]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "temperature": 0}


def _sample_with_tools(text: str, image: str | None) -> dict[str, Any]:
    tool = {"type": "function", "function": {**SAMPLE_TOOL, "parameters": SAMPLE_TOOL_SCHEMA}}
    return {**_sample(text, None), "tools": [tool]}


def _sample_with_tool_call(text: str, image: str | None) -> dict[str, Any]:
    """Forbid further calls, so that a vLLM without a tool parser takes this request too."""
    body = _sample_with_tools(text, None)
    call = tool_call(SAMPLE_CALL_ID, SAMPLE_TOOL["name"], "{}")
    body["messages"] += [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": SAMPLE_CALL_ID, "content": "Nothing."},
    ]
    return {**body, "tool_choice": "none"}


ROUTE = Route(
    path=_PATH,
    kind="generate",
    is_chat=True,
    parser=body_parser(_ChatCompletionBody),
    stream=CHOICE_CHUNKS,
    one_token={"max_tokens": 1, "max_completion_tokens": 1, "min_tokens": None},
    samples=(
        SampleRequest("chat", _sample, takes_images=True),
        SampleRequest("chat with a tool call", _sample_with_tool_call, "tool_call"),
        SampleRequest("chat that offers tools", _sample_with_tools, "tool_call"),
        SampleRequest("chat with an image", _sample, "image"),
    ),
)
