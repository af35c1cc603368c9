"""The part of an engine's adapter that concerns prompts."""

from msgspec import Struct


class PromptRules(Struct, frozen=True, kw_only=True, eq=False):
    """How one engine turns a request into a prompt, and how it can be asked for the tokens."""

    may_not_tokenize_chats: bool = False
    """Some versions take only plain text on `/tokenize`, and refuse a chat as a bad request."""
