"""The ways into a server, and a request for each."""

import base64
import random
import string
import struct
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

Body = dict[str, Any]
_RANDOM = random.SystemRandom()
_TOOL = {"name": "look_up", "description": "Looks a word up."}
_SCHEMA = {"type": "object", "properties": {}}


class Caller(NamedTuple):
    model: str
    salt: str | None = None
    key: int = 0
    """Which of the API keys it sends."""
    image: str | None = None
    """A PNG in base64, before the text."""


class Entry(NamedTuple):
    name: str
    route: str
    fields: Callable[[str, str | None], Body]
    """From a text and an image. The text comes as early as it can."""
    stream: bool = False
    images: bool = False
    long: bool = False
    """Its input is longer than the model, so that it is split."""
    pictured: bool = False
    """Every request has one and the same image."""
    follows: bool = False
    """It continues a stored response."""

    @property
    def title(self) -> str:
        return self.name + ", streamed" * self.stream

    @property
    def pooled(self) -> bool:
        return self.route == "/v1/embeddings"

    def body(self, caller: Caller, text: str, previous: str | None = None) -> Body:
        body = {
            "model": caller.model,
            **self.fields(text, caller.image or (_SAME_IMAGE if self.pictured else None)),
        }
        if not self.pooled:
            body["max_output_tokens" if self.route == "/v1/responses" else "max_tokens"] = 1
            body["temperature"] = 0
        if self.stream:
            body["stream"] = True
        if self.stream and self.route.endswith("completions"):
            body["stream_options"] = {"include_usage": True}
        if previous is not None:
            body["previous_response_id"] = previous
        return body if caller.salt is None else {**body, "cache_salt": caller.salt}

    def opening(self, caller: Caller) -> Body:
        """The turn that a follow-up continues. Its answer is the same for every caller."""
        return {
            **self._replace(stream=False).body(caller._replace(image=None), "Hello."),
            "store": True,
        }


def random_text(letters: int) -> str:
    """Each letter takes a token at least."""
    return " ".join(_RANDOM.choices(string.ascii_letters, k=letters))


def random_image() -> str:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header, row = struct.pack(">IIBBBBB", 64, 64, 8, 2, 0, 0, 0), b"\0" + _RANDOM.randbytes(24) * 8
    chunks = chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(row * 64)), chunk(b"IEND", b"")
    return base64.b64encode(b"\x89PNG\r\n\x1a\n" + b"".join(chunks)).decode()


def _user(text: str, picture: Body | None = None, kind: str = "text") -> Body:
    return {"role": "user", "content": [picture, {"type": kind, "text": text}] if picture else text}


def _chat(text: str, image: str | None) -> Body:
    picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{image}"}}
    return {"messages": [_user(text, picture if image else None)]}


def _tool_call(text: str, _: str | None) -> Body:
    call = {
        "id": "call00001",
        "type": "function",
        "function": {"name": "look_up", "arguments": "{}"},
    }
    messages = [
        _user(text),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call00001", "content": "Nothing."},
    ]
    tools = [{"type": "function", "function": {**_TOOL, "parameters": _SCHEMA}}]
    return {"messages": messages, "tools": tools, "tool_choice": "none"}


def _response(text: str, image: str | None) -> Body:
    picture = {
        "type": "input_image",
        "image_url": f"data:image/png;base64,{image}",
        "detail": "auto",
    }
    return {"input": [_user(text, picture, "input_text")] if image else text, "store": False}


def _response_after_call(text: str, _: str | None) -> Body:
    call = {"type": "function_call", "call_id": "call00001", "name": "look_up", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "call00001", "output": "Nothing."}
    tools = [{"type": "function", **_TOOL, "parameters": _SCHEMA}]
    return {
        "input": [_user(text), call, result],
        "tools": tools,
        "tool_choice": "none",
        "store": False,
    }


def _message(text: str, image: str | None) -> Body:
    picture = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": image},
    }
    return {"messages": [_user(text, picture if image else None)]}


_SAME_IMAGE = random_image()
_GENERATING = [
    Entry("completions", "/v1/completions", lambda text, _: {"prompt": text}),
    Entry("chat", "/v1/chat/completions", _chat, images=True),
    Entry("chat with a tool call", "/v1/chat/completions", _tool_call),
    Entry("chat with an image", "/v1/chat/completions", _chat, pictured=True),
    Entry("responses", "/v1/responses", _response, images=True),
    Entry("responses with a tool call", "/v1/responses", _response_after_call),
    Entry("responses follow-up", "/v1/responses", _response, follows=True),
    Entry("messages", "/v1/messages", _message, images=True),
]
_EMBEDDINGS = Entry("embeddings", "/v1/embeddings", lambda text, _: {"input": text})
ENTRIES = [
    *(entry._replace(stream=stream) for entry in _GENERATING for stream in (False, True)),
    _EMBEDDINGS,
    _EMBEDDINGS._replace(name="long embeddings", long=True),
]
