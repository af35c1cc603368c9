"""What is kept of a request. It has no prompt, salt or key."""

from enum import StrEnum

from msgspec import Struct


class Cause(StrEnum):
    NEW_PROMPT = "new_prompt"
    EVICTED = "evicted"
    OTHER_SCOPE = "other_scope"
    LOST_STATE = "lost_state"
    TRADED_FOR_LOAD = "traded_for_load"
    STALE_VIEW = "stale_view"
    TOKENIZER_MISMATCH = "tokenizer_mismatch"
    NOT_REPORTED = "not_reported"
    UNPREDICTABLE = "unpredictable"


MEANINGS = {
    Cause.NEW_PROMPT: "This gateway has not sent these tokens before.",
    Cause.EVICTED: "A worker had them, and has made room for others.",
    Cause.OTHER_SCOPE: "They were sent before, but with another salt, adapter, model or image.",
    Cause.LOST_STATE: "Their worker has restarted, been cleared or gone; "
    "or it has a hybrid's attention blocks without the state to resume from.",
    Cause.TRADED_FOR_LOAD: "Another worker had more of them, and was too busy.",
    Cause.STALE_VIEW: "The index and the worker disagreed; its events may be late or lost.",
    Cause.TOKENIZER_MISMATCH: "The engine saw other tokens than the gateway.",
    Cause.NOT_REPORTED: "The answer did not say; vLLM needs --enable-prompt-tokens-details.",
    Cause.UNPREDICTABLE: "The request has no single prompt that the index could look up.",
}


class Standing(Struct, gc=False):
    """One worker at the moment of the choice. The lowest cost won."""

    worker: str
    cost: float | None
    """None if it was full, or had just said that it was busy."""
    cached_tokens: int
    likely_tokens: int
    """What routing credited: less for slower tiers, more for prompts in flight or remembered."""
    requests: int
    queued_tokens: int
    view: str

    def rank(self) -> tuple[bool, float]:
        return self.cost is None, self.cost or 0


class Attempt(Struct, gc=False):
    worker: str
    outcome: str


class Story(Struct):
    request_id: str
    time: float
    route: str
    tenant: str | None
    model: str | None = None
    status: int = 499
    """That one stands for a client that left."""
    error: str | None = None
    """The code of the gateway's own error, which may have ended a stream."""
    worker: str | None = None
    prompt_tokens: int | None = None
    best_tokens: int = 0
    predicted_tokens: int = 0
    cached_tokens: int | None = None
    output_tokens: int | None = None
    cause: Cause | None = None
    """None if nothing more could have been cached, or if the request failed."""
    missed_tokens: dict[Cause, int] = {}
    first_token_seconds: float | None = None
    seconds: float = 0.0
    failed_attempts: list[Attempt] = []
    scores: list[Standing] = []
