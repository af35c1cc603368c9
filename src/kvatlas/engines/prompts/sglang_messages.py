"""The chat that SGLang makes of a request to the Messages API."""

from itertools import groupby, takewhile
from typing import Any

from kvatlas.api.chat import image_part, text_part
from kvatlas.api.inputs import ChatInput, Message, MessagesInput
from kvatlas.engines.prompts.common import (
    blocks_of,
    object_schema,
    simplest_content,
    tool_use_call,
    without_nulls,
)
from kvatlas.engines.prompts.rules import ServerOptions
from kvatlas.engines.prompts.sglang_chat import new_chat

_SERVER_TOOL_PREFIXES = ("web_search_", "computer_", "bash_", "text_editor_")
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def convert_messages(request: MessagesInput, options: ServerOptions) -> ChatInput:
    """Convert the request. SGLang does not read `chat_template_kwargs` on this route."""
    variables: dict[str, Any] = {}
    has_parser = options.has_reasoning_parser
    if request.thinking is not None:
        thinks = request.thinking["type"] != "disabled"
        has_parser = has_parser or thinks  # Without a parser, SGLang refuses to think.
        if has_parser:
            # SGLang sets whichever of the two variables the template reads.
            variables["thinking"] = variables["enable_thinking"] = thinks
    effort = request.reasoning_effort
    if effort is not None:
        variables["reasoning_effort"] = "max" if effort == "xhigh" else effort
    tools = [
        _function_tool(tool)
        for tool in request.tools or ()
        if not (tool.get("type") or "").startswith(_SERVER_TOOL_PREFIXES)
    ]
    messages = _messages(request, options, has_parser=has_parser)
    return new_chat(messages, tools, _tool_choice(request.tool_choice), variables)


def _messages(request: MessagesInput, options: ServerOptions, *, has_parser: bool) -> list[Message]:
    turns = _without_cleared(request.messages)
    if isinstance(request.system, str):
        system = [request.system] if request.system.strip() else []
    else:
        system = _texts(request.system)
    if options.merges_system:
        leading = list(takewhile(lambda turn: turn["role"] == "system", turns))
        system += filter(None, map(_trimmed_text, leading))
        turns = turns[len(leading) :]
    messages: list[Message] = [{"role": "system", "content": "\n".join(system)}] if system else []
    for turn in turns:
        role = turn["role"]
        content = turn["content"]
        if role == "system" and options.merges_system:
            _append_system_note(messages, _trimmed_text(turn))
        elif isinstance(content, str):
            messages.append({"role": role, "content": content})
        else:
            thoughts = _thoughts(content) if role == "assistant" and has_parser else ""
            messages += _convert_blocks(role, content, thoughts, options)
    return messages


def _without_cleared(turns: list[Message]) -> list[Message]:
    """Drop the system messages that were only meant to last until the next user message."""
    last_user = max((n for n, turn in enumerate(turns) if turn["role"] == "user"), default=0)
    earlier = [turn for turn in turns[:last_user] if turn.get("clear_at") != "next_user_message"]
    return earlier + turns[last_user:]


def _texts(content: Any) -> list[str]:
    blocks = blocks_of(content)
    return [block["text"] for block in blocks if block["type"] == "text" and block.get("text")]


def _trimmed_text(turn: Message) -> str:
    return "\n".join(filter(None, map(str.strip, _texts(turn["content"]))))


def _append_system_note(messages: list[Message], text: str) -> None:
    """Put a later system message into the preceding user or tool message, or into a new one."""
    if not text:
        return
    note = f"<system>{text}</system>"
    if not messages or messages[-1]["role"] not in ("user", "tool"):
        messages.append({"role": "user", "content": note})
    elif isinstance(messages[-1]["content"], list):
        messages[-1]["content"].append(text_part(note))
    else:
        messages[-1]["content"] = "\n\n".join(filter(None, (messages[-1]["content"], note)))


def _thoughts(blocks: list[Message]) -> str:
    texts = (block["thinking"] for block in blocks if block["type"] == "thinking")
    return "\n".join(filter(None, texts))


def _convert_blocks(
    role: str, blocks: list[Message], thoughts: str, options: ServerOptions
) -> list[Message]:
    """Convert one turn. A user's tool results become messages of their own, in their place."""
    messages: list[Message] = []
    message: Message = {"role": role}
    parts = []
    if thoughts and options.template_reads_reasoning:
        message["reasoning_content"] = thoughts
    elif thoughts:
        parts.append(text_part(f"<think>{thoughts}\n</think>"))
    for block in blocks:
        match block["type"]:
            case "text":
                parts.append(text_part(block["text"]))
            case "image" | "search_result":
                parts += _parts(block)
            case "tool_use":
                message.setdefault("tool_calls", []).append(tool_use_call(block))
            case "tool_result" if role == "user":
                if parts:
                    messages.append({"role": role, "content": simplest_content(parts)})
                    parts = []
                messages += _convert_tool_result(block)
            case "tool_result":
                text = "\n".join(_texts(_result_parts(block)))
                parts.append(text_part(f"Tool result: {text}"))
            case "thinking" | "redacted_thinking" | "tool_reference":
                pass
            case other:
                raise ValueError(f"the block type {other} is not known")
    if parts:
        messages.append({**message, "content": simplest_content(parts)})
    elif "tool_calls" in message or role != "user":
        messages.append({**message, "content": ""})
    return messages


def _convert_tool_result(block: Message) -> list[Message]:
    """Make one message of each run of tool references, and one of each run of other parts."""
    runs = groupby(_result_parts(block), lambda part: part["type"] == "tool_reference")
    contents = [simplest_content(list(run)) for _, run in runs]
    call_id = block.get("tool_use_id") or block.get("id") or ""
    return [{"role": "tool", "tool_call_id": call_id, "content": one} for one in contents or [""]]


def _result_parts(block: Message) -> list[Message]:
    return [part for inner in blocks_of(block.get("content")) for part in _parts(inner)]


def _parts(block: Message) -> list[Message]:
    """Return the part that a block becomes, or nothing if the block is empty."""
    match block:
        case {"type": "text", "text": text} if text:
            return [text_part(text)]
        case {"type": "search_result"}:
            text = _search_result_text(block)
            return [text_part(text)] if text else []
        case {"type": "image", "source": {"type": "base64", "data": data} as source} if data:
            return [image_part(f"data:{source.get('media_type', 'image/png')};base64,{data}")]
        case {"type": "image", "source": {"url": url}} if url:
            return [image_part(url)]
        case {"type": "tool_reference"} if block.get("tool_name") or block.get("name"):
            return [{"type": "tool_reference", "name": block.get("tool_name") or block["name"]}]
    return []


def _search_result_text(block: Message) -> str:
    source = block.get("source")
    if isinstance(source, dict):
        source = source.get("url") or source.get("text")
    lines = {
        "Title": block.get("title"),
        "Source": source,
        "Content": "\n".join(_texts(block.get("content"))),
    }
    return "\n".join(f"{label}: {text}" for label, text in lines.items() if text)


def _function_tool(tool: Message) -> Message:
    function = {
        "name": tool["name"],
        "description": tool.get("description"),
        "parameters": object_schema(tool),
        "strict": tool.get("strict", False),
    }
    converted = {"type": "function", "function": without_nulls(function)}
    return without_nulls({**converted, "defer_loading": tool.get("defer_loading")})


def _tool_choice(choice: Message | None) -> Any:
    if choice is None:
        return None
    if choice["type"] == "tool":
        return {"type": "function", "function": {"name": choice["name"]}}
    return _TOOL_CHOICES[choice["type"]]
