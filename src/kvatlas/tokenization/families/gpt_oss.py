"""Renders the chats of gpt-oss in the Harmony format, as vLLM's chat route does.

Two packages install the module `openai_harmony`. OpenAI's own downloads its vocabulary at first
use, in a call that cannot be given a time limit. Its fork oss-harmony, which vLLM uses, contains
the vocabulary. Only the fork is ever called, so nothing here waits for the network.
"""

import datetime
import importlib.metadata
import json
import re
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from kvatlas._native import pack_tokens
from kvatlas.api.inputs import ChatInput
from kvatlas.tokenization.bounded_cache import BoundedCache
from kvatlas.tokenization.codec import ChatEncoder
from kvatlas.tokenization.problems import INSTALL_EXTRA, MissingLibraryError, require_library
from kvatlas.tokenization.token_cache import MAX_BYTES

ARCHITECTURE = "GptOssForCausalLM"
MISMATCH_ADVICE = (
    "give kvatlas the engine's time zone, since each prompt states the date; if the engine uses "
    "the model's Jinja template instead of Harmony, give kvatlas that with --chat-template"
)

_INSTRUCTION_ROLES = ("system", "developer")
_ENTRY_BYTES = 512
"""The memory that a cached message takes apart from its text and its tokens."""

_MAX_MESSAGE_LENGTH = 128 << 10
_MAX_WORD_LENGTH = 1024
_LETTER = r"[^\s\d!-/:-@\[-`{-~\u3001\u3002\uff0c]"
_LONG_WORD = re.compile(
    rf"(?<!{_LETTER}){_LETTER}{{{_MAX_WORD_LENGTH}}}|(?<![\W_])[\W_]{{{_MAX_WORD_LENGTH}}}"
)
"""Matches a long run of letters, or of white space and punctuation, which may be one word."""
_JSON_ESCAPE = re.compile(r"\\(?:u....|.)")


class _Message(NamedTuple):
    """A Harmony message. One message of a chat may become several."""

    role: str
    texts: tuple[str, ...] = ()
    channel: str | None = None
    function: str | None = None
    """The function that the assistant calls, or whose result a tool returns."""
    tools: str | None = None
    """The tools that a developer message declares, as JSON."""


def load_chat_encoder(encode_with_template: ChatEncoder) -> ChatEncoder:
    """Return an encoder that uses Harmony for a chat as vLLM's chat route reads it.

    Any other chat gets the model's Jinja template, which is what SGLang uses.
    """
    require_library("openai_harmony", "oss-harmony")
    if any(importlib.metadata.distributions(name="openai-harmony")):
        raise MissingLibraryError(
            "this model needs oss-harmony, and openai-harmony is installed under the same module",
            f"run `pip uninstall openai-harmony oss-harmony`, and then {INSTALL_EXTRA}",
        )
    harmony = _HarmonyEncoder()

    def encode_chat(chat: ChatInput, cache_namespace: Hashable) -> bytes:
        is_read_as_vllm_does = chat.to_template is None
        encode = harmony.encode if is_read_as_vllm_does else encode_with_template
        return encode(chat, cache_namespace)

    return encode_chat


class _HarmonyEncoder:
    """Encodes each message on its own, and caches its tokens for the conversation's next turn."""

    def __init__(self) -> None:
        import openai_harmony  # type: ignore[import-untyped]

        self._harmony: Any = openai_harmony
        self._encoding = self._harmony.load_harmony_encoding("HarmonyGptOss")
        self._generation_prompt = self._encode_markup("<|start|>assistant")
        self._cache: BoundedCache[tuple[_Message, bytes]] = BoundedCache(MAX_BYTES, _size)

    def encode(self, chat: ChatInput, cache_namespace: Hashable) -> bytes:
        if chat.media():
            raise ValueError("only text is supported")
        parts = [self._encode_system_message(chat)]
        for message in _without_old_reasoning(list(_convert(chat))):
            cached = self._cache.get((cache_namespace, message))
            if cached is None:
                cached = message, self._encode_message(message)
                if cache_namespace is not None:
                    self._cache.put((cache_namespace, message), cached)
            parts.append(cached[1])
        parts.append(self._generation_prompt)
        return b"".join(parts)

    def _encode_system_message(self, chat: ChatInput) -> bytes:
        harmony = self._harmony
        today = datetime.date.today().isoformat()
        content = harmony.SystemContent.new().with_conversation_start_date(today)
        effort = chat.variables.get("reasoning_effort")
        if effort is not None:
            content = content.with_reasoning_effort(harmony.ReasoningEffort(effort.capitalize()))
        message = harmony.Message.from_role_and_content("system", content)
        options = harmony.RenderOptions(conversation_has_function_tools=bool(chat.tools))
        return pack_tokens(self._encoding.render(message, options))

    def _encode_message(self, message: _Message) -> bytes:
        _refuse_if_slow(message)
        harmony = self._harmony
        if message.role == "developer":
            rendered = harmony.Message.from_role_and_content("developer", self._declare(message))
        elif message.role == "tool":
            author = harmony.Author.new("tool", f"functions.{message.function}")
            rendered = harmony.Message.from_author_and_content(author, message.texts[0])
            rendered = rendered.with_recipient("assistant")
        elif message.function is not None:
            return self._encode_tool_call(message)
        else:
            contents = [harmony.TextContent(text=text) for text in message.texts]
            rendered = harmony.Message.from_role_and_contents(message.role, contents)
        if message.channel is not None:
            rendered = rendered.with_channel(message.channel)
        return pack_tokens(self._encoding.render(rendered))

    def _declare(self, message: _Message) -> Any:
        """Return the content of a developer message, which is its instructions and tools."""
        content = self._harmony.DeveloperContent.new()
        if message.texts:
            content = content.with_instructions(message.texts[0])
        if message.tools is not None:
            describe = self._harmony.ToolDescription.new
            functions = [tool["function"] for tool in json.loads(message.tools)]
            tools = [
                describe(one["name"], one.get("description") or "", one.get("parameters"))
                for one in functions
            ]
            content = content.with_function_tools(tools)
        return content

    def _encode_tool_call(self, message: _Message) -> bytes:
        """Encode a call with its recipient before the channel, where the model expects it.

        The library now puts the recipient after the channel, and vLLM moves it back.
        """
        header = f"<|start|>assistant to=functions.{message.function}<|channel|>commentary json"
        arguments = self._encoding.encode(message.texts[0], disallowed_special=())
        start = self._encode_markup(f"{header}<|message|>")
        return start + pack_tokens(arguments) + self._encode_markup("<|call|>")

    def _encode_markup(self, text: str) -> bytes:
        return pack_tokens(self._encoding.encode(text, allowed_special="all"))


def _refuse_if_slow(message: _Message) -> None:
    """Leave a message to the workers if the library could stall the event loop with it.

    The library holds the GIL, and its time for one word grows with the square of the word's length.
    """
    tools = _JSON_ESCAPE.sub(" ", message.tools or "")
    text = "".join((*message.texts, message.function or "", tools))
    if len(text) > _MAX_MESSAGE_LENGTH or _LONG_WORD.search(text):
        raise ValueError("a message, or a word in it, is too long")


def _convert(chat: ChatInput) -> Iterator[_Message]:
    """Yield the messages that follow Harmony's system message."""
    messages = chat.messages
    instructions = None
    if messages[0]["role"] in _INSTRUCTION_ROLES:
        instructions = _joined_text(messages[0])
        messages = messages[1:]
    if instructions or chat.tools:
        texts = () if instructions is None else (instructions,)
        tools = json.dumps(chat.tools, ensure_ascii=False) if chat.tools else None
        yield _Message("developer", texts, tools=tools)
    calls = (call for message in messages for call in message.get("tool_calls") or ())
    functions_by_call = {call["id"]: call["function"]["name"] for call in calls}
    for sent in messages:
        if sent["role"] == "assistant":
            yield from _convert_assistant(sent)
        elif sent["role"] == "tool":
            function = functions_by_call.get(sent.get("tool_call_id"), "")
            yield _Message("tool", (_joined_text(sent) or "",), "commentary", function)
        elif sent["role"] in _INSTRUCTION_ROLES:
            instructions = _joined_text(sent)
            if instructions is not None:
                yield _Message("developer", (instructions,))
        else:
            yield _Message(sent["role"], _texts(sent))


def _convert_assistant(sent: dict[str, Any]) -> Iterator[_Message]:
    calls = sent.get("tool_calls") or ()
    preamble = _joined_text(sent) if calls else None
    if preamble:
        yield _Message("assistant", (preamble,), "commentary")
    if sent.get("reasoning"):
        yield _Message("assistant", (sent["reasoning"],), "analysis")
    for call in calls:
        arguments = call["function"].get("arguments") or ""
        yield _Message("assistant", (arguments,), "commentary", call["function"]["name"])
    answer = _texts(sent)
    if answer[0] and not calls:
        yield _Message("assistant", answer, "final")


def _without_old_reasoning(messages: list[_Message]) -> list[_Message]:
    """Drop the reasoning that comes before the assistant's last final answer."""
    finals = (index for index, message in enumerate(messages) if message.channel == "final")
    last_final = max(finals, default=0)
    earlier = [message for message in messages[:last_final] if message.channel != "analysis"]
    return earlier + messages[last_final:]


def _texts(sent: dict[str, Any]) -> tuple[str, ...]:
    """Return the text of each part of a message's content. There is always at least one."""
    content = sent.get("content") or ""
    if isinstance(content, str):
        return (content,)
    return tuple(part.get("text", "") for part in content)


def _joined_text(sent: dict[str, Any]) -> str | None:
    """Return a message's content as one text, or None if the message has no content."""
    return None if sent.get("content") in (None, []) else "".join(_texts(sent))


def _size(cached: tuple[_Message, bytes]) -> int:
    message, tokens = cached
    texts = (*message.texts, message.function or "", message.tools or "")
    text_bytes = sum(len(text) * (1 if text.isascii() else 4) for text in texts)
    return _ENTRY_BYTES + text_bytes + len(tokens)
