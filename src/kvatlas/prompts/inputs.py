"""One prompt as a client sent it, before it is tokens."""

from collections.abc import Hashable
from typing import Any

from msgspec import Struct


class Text(Struct):
    text: str
    add_special_tokens: bool

    def shape(self) -> Hashable:
        return "text", self.add_special_tokens, self.text.isascii()

    def tokenize_body(self) -> dict[str, Any]:
        return {"prompt": self.text, "add_special_tokens": self.add_special_tokens}


class Chat(Struct):
    messages: list[dict[str, Any]]
    tools: list[Any] | None
    may_call_tools: bool
    """If not, an engine may leave them out of the prompt."""
    variables: dict[str, Any]
    """For the template."""
    add_special_tokens: bool
    add_generation_prompt: bool
    continue_final_message: bool
    template: str | None
    """The client's own, which only an engine may run."""

    def media(self) -> list[Any]:
        """The parts that are not text."""
        contents = (message.get("content") for message in self.messages)
        parts = (part for content in contents if isinstance(content, list) for part in content)
        return [part for part in parts if not is_text(part)]

    def shape(self) -> Hashable:
        """Chats of one shape take the same branches through a template, as near as we can tell."""
        messages = frozenset(
            (message["role"], type(message.get("content")), frozenset(message))
            for message in self.messages
        )
        switches = frozenset(
            (name, value if isinstance(value, bool) else None)
            for name, value in self.variables.items()
        )
        flags = (
            bool(self.tools),
            self.may_call_tools,
            self.add_special_tokens,
            self.add_generation_prompt,
        )
        # Hashed, since the names in it are the client's, and of any size.
        return "chat", hash((messages, self.messages[0]["role"], switches, flags))

    def tokenize_body(self) -> dict[str, Any]:
        body = {
            "messages": self.messages,
            "tools": self.tools,
            "chat_template": self.template,
            "chat_template_kwargs": self.variables or None,
            "add_special_tokens": self.add_special_tokens,
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
        }
        return {name: value for name, value in body.items() if value is not None}


class Opaque(Struct):
    """A prompt that only the engine's render route is sure to know."""

    route: str
    body: bytes
    chat: Chat | None
    """What it should amount to, if we can tell."""
    options: Any = None
    """What else shapes its media."""

    def shape(self) -> Hashable:
        return self.route, self.chat and (self.chat.shape(), min(len(self.chat.media()), 2))


def is_text(part: Any) -> bool:
    kind = part.get("type") if isinstance(part, dict) else None
    return isinstance(part, str) or kind in ("text", "refusal", "thinking")


Input = Text | Chat | Opaque | bytes
"""Bytes are token ids, as u32."""
