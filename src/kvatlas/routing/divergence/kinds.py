"""The kinds of divergence, with the remedy for each."""

from enum import StrEnum
from typing import NamedTuple


class DivergenceKind(StrEnum):
    CHANGED_START = "changed_start"
    CHANGED_TOOLS = "changed_tools"
    REORDERED_TOOLS = "reordered_tools"
    EDITED_MESSAGE = "edited_message"
    DROPPED_REASONING = "dropped_reasoning"
    COMPACTED_HISTORY = "compacted_history"
    TEMPLATE_REWRITE = "template_rewrite"


class Divergence(NamedTuple):
    kind: DivergenceKind
    part: str | None
    """The first part that differs, such as `messages[3]`. It is None if only the tokens do."""
    lost_tokens: int


REMEDIES = {
    DivergenceKind.CHANGED_START: "The system prompt or the first message has changed. Move what "
    "varies, such as the time, into the newest message.",
    DivergenceKind.CHANGED_TOOLS: "The tools have changed. Offer the same tools in every turn, and "
    "narrow the choice with tool_choice.",
    DivergenceKind.REORDERED_TOOLS: "The same tools came in another order. Sort the tools and the "
    "members of their schemas.",
    DivergenceKind.EDITED_MESSAGE: "An earlier message has changed. Send earlier messages exactly "
    "as before, and add what is new at the end.",
    DivergenceKind.DROPPED_REASONING: "Reasoning that was sent before has been dropped. Keep it in "
    "every turn, or never send it.",
    DivergenceKind.COMPACTED_HISTORY: "Earlier messages have been dropped or summarized. Compact "
    "seldom and by a lot, since each time the rest is computed again.",
    DivergenceKind.TEMPLATE_REWRITE: "The messages are as before, but the chat template has "
    "written them differently. Keep options such as the reasoning effort constant, and use a "
    "template that keeps old reasoning and prints no date.",
}
