"""The chat that vLLM makes of a request to the Responses API."""

from typing import Any

from kvatlas.api.chat import effort_variables, image_part, text_part, tool_call
from kvatlas.api.inputs import ChatInput, Message, ResponsesInput
from kvatlas.engines.prompts.common import CUSTOM_TOOL_SCHEMA, custom_tool_call, without_nulls
from kvatlas.engines.prompts.rules import ServerOptions, TemplateArguments, TemplateTraits
from kvatlas.engines.prompts.vllm_chat import convert_chat, template_arguments

_FUNCTION_FIELDS = ("name", "description", "parameters", "strict", "defer_loading")
_UNFINISHED = ("in_progress", "incomplete")


def convert_responses(request: ResponsesInput, options: ServerOptions) -> ChatInput:
    messages = [{"role": "system", "content": request.system}] if request.system else []
    for item in request.messages:
        _add_item(messages, item)
    last = request.messages[-1]
    is_text = last.get("type", "message") in ("message", "reasoning")
    continues = is_text and last.get("status") in _UNFINISHED
    functions = [function for tool in request.tools or () for function in _functions(tool)]
    has_calls = any("tool_calls" in message for message in messages)
    chat = ChatInput(
        messages,
        tools=[_function_tool(function) for function in functions] if request.tools else None,
        may_call_tools=request.tool_choice != "none",
        variables=effort_variables((request.reasoning or {}).get("effort"), request.variables),
        add_generation_prompt=not continues,
        continue_final_message=continues,
        to_template=_template_arguments,
        tokenize_differs=has_calls and options.prints_whole_calls,
    )
    return convert_chat(chat, options)


def _template_arguments(chat: ChatInput, traits: TemplateTraits) -> TemplateArguments:
    """On this route alone, vLLM does not validate the chat that it has made."""
    return template_arguments(chat, traits, is_validated=False)


def _add_item(messages: list[Message], item: Message) -> None:
    match item.get("type"):
        case "function_call":
            name = _flat_name(item.get("namespace"), item["name"])
            call = tool_call(item["call_id"], name, item["arguments"])
            _assistant_turn(messages).setdefault("tool_calls", []).append(call)
        case "custom_tool_call":
            _assistant_turn(messages).setdefault("tool_calls", []).append(custom_tool_call(item))
        case "function_call_output" | "custom_tool_call_output":
            content = _content(item["output"])
            messages.append({"role": "tool", "content": content, "tool_call_id": item["call_id"]})
        case "reasoning":
            parts = item.get("content") or item["summary"]
            text = parts[0]["text"] if parts else ""
            _assistant_turn(messages, lacking="reasoning")["reasoning"] = text
        case _ if item["role"] == "assistant":
            content = item["content"]
            text = content if isinstance(content, str) else content[0]["text"]
            _assistant_turn(messages, lacking="content")["content"] = text
        case _:
            message = {"role": item["role"], "content": _content(item.get("content"))}
            extras = {field: item.get(field) for field in ("name", "tools")}
            messages.append(message | without_nulls(extras))


def _assistant_turn(messages: list[Message], lacking: str | None = None) -> Message:
    """Return the last message if it is the assistant's and lacks that field, or else add one."""
    if not messages or messages[-1]["role"] != "assistant" or lacking in messages[-1]:
        messages.append({"role": "assistant"})
    return messages[-1]


def _content(content: Any) -> Any:
    if isinstance(content, str):
        return content
    return [
        image_part(part["image_url"]) if part["type"] == "input_image" else text_part(part["text"])
        for part in content or ()
    ]


def _functions(tool: Message) -> list[Message]:
    """Return the functions that a tool stands for. Built-in tools stand for none."""
    match tool["type"]:
        case "function":
            return [tool]
        case "custom":
            described = {"name": tool["name"], "description": tool.get("description")}
            return [{**described, "parameters": CUSTOM_TOOL_SCHEMA}]
        case "namespace":
            members = (member for member in tool["tools"] if member["type"] == "function")
            return [{**one, "name": _flat_name(tool["name"], one["name"])} for one in members]
    return []


def _function_tool(function: Message) -> Message:
    fields = {name: function.get(name) for name in _FUNCTION_FIELDS}
    return {"type": "function", "function": without_nulls(fields)}


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name
