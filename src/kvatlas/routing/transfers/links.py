"""How long transfers take, how busy each target's link is, and which targets' transfers fail."""

from collections import Counter, deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvatlas.routing.in_flight import InFlightPrefixes
from kvatlas.routing.ledger import Floats

SAMPLE_LIFETIME_SECONDS = 300.0
"""Old measurements expire, so that a link that was once slow gets another try."""
FIRST_PAUSE_SECONDS = 5.0
LONGEST_PAUSE_SECONDS = 600.0

_FEW_TOKENS = 256
_MAX_SAMPLES = 48
_FEWEST_SAMPLES = 4
"""The first transfers between two workers include their handshake, so a few prove nothing."""


class TransferTime(NamedTuple):
    """The seconds that a transfer takes on a free link."""

    fixed: float
    per_token: float


class TransferSpeed:
    """Learns the time of one kind of transfer in one model pool.

    Queues and handshakes make some samples far too long, so the line through them is fitted by
    medians, with the method of Theil and Sen.
    """

    def __init__(self) -> None:
        self._samples: deque[tuple[float, int, float]] = deque(maxlen=_MAX_SAMPLES)
        """Each sample has its time, its tokens and its seconds. The oldest comes first."""
        self._fitted: TransferTime | None = None
        self.under_way: dict[BookedTransfer, None] = {}
        """The transfers that will give the next samples, the oldest first."""

    def learn(self, tokens: int, seconds: float, now: float) -> None:
        self._samples.append((now, tokens, max(seconds, 0.0)))
        self._fitted = None

    def estimate(self, now: float) -> TransferTime | None:
        """Return the fitted time, or None while there are too few recent samples."""
        while self._samples and now - self._samples[0][0] > SAMPLE_LIFETIME_SECONDS:
            self._samples.popleft()
            self._fitted = None
        if self._fitted is None and len(self._samples) >= _FEWEST_SAMPLES:
            self._fitted = self._fit()
        return self._fitted

    def least_per_token(self, now: float) -> float:
        """Return the seconds that each token of the oldest transfer under way has taken so far.

        On a very slow link, this ends the trials long before the first sample is complete.
        """
        oldest = next(iter(self.under_way), None)
        if oldest is None or oldest.began_at is None:
            return 0.0
        return (now - oldest.began_at) / max(oldest.tokens, _FEW_TOKENS)

    def _fit(self) -> TransferTime:
        _, tokens, seconds = np.array(self._samples).T
        more_tokens = tokens[:, None] - tokens
        # Only samples whose sizes differ by half or more say anything about the slope.
        differ = more_tokens > tokens / 2
        if differ.any():
            slopes = (seconds[:, None] - seconds)[differ] / more_tokens[differ]
        else:
            slopes = seconds / np.maximum(tokens, 1)
        per_token = max(float(np.median(slopes)), 0.0)
        return TransferTime(max(float(np.median(seconds - per_token * tokens)), 0.0), per_token)


@dataclass(slots=True, eq=False)
class BookedTransfer:
    """One transfer, from the decision until the receiver has its first token."""

    sender: int
    receiver: int
    """The sender and the receiver are slots of the ledger."""
    tokens: int
    speed: TransferSpeed
    seconds: float
    """The time that the transfer is expected to occupy both links."""
    prefill_rate: float
    """The pool's prefill rate, or 0 if it has not been measured."""
    began_at: float | None = None
    """When the transfer started, plus the receiver's prefills before that first token.

    It is None if the time until the first token would say little about the link.
    """


class Links:
    """The state of each target's link, by the target's slot in the ledger."""

    def __init__(self) -> None:
        self.awaited = InFlightPrefixes()
        """The prompts that are on their way to each decoder.

        A later handoff need not move them again, but a local prefill could not count on them.
        """
        self._sends_until: Floats = np.zeros(0)
        self._receives_until: Floats = np.zeros(0)
        self._paused_until: Floats = np.zeros(0)
        self._last_sent: dict[int, float] = {}
        self._last_received: dict[int, float] = {}
        self._failures = Counter[int]()

    def reset(self, slot: int) -> None:
        """Forget all about a slot's link, since a new process has taken the slot."""
        if slot >= len(self._paused_until):
            room = (0, 2 * slot + 1 - len(self._paused_until))
            for _ in range(room[1]):
                self.awaited.add_slot()
            self._sends_until = np.pad(self._sends_until, room)
            self._receives_until = np.pad(self._receives_until, room)
            self._paused_until = np.pad(self._paused_until, room)
        self._sends_until[slot] = self._receives_until[slot] = self._paused_until[slot] = -np.inf
        for known in self._last_sent, self._last_received, self._failures:
            known.pop(slot, None)

    def sending_wait(self, slots: NDArray[np.int64], at: Floats | float) -> Floats:
        """Return how long a transfer that is ready at some time would wait for each sender."""
        return np.maximum(self._sends_until[slots] - at, 0.0)

    def receiving_wait(self, slots: NDArray[np.int64], at: float) -> Floats:
        return np.maximum(self._receives_until[slots] - at, 0.0)

    def is_paused(self, slots: NDArray[np.int64], now: float) -> NDArray[np.bool_]:
        return self._paused_until[slots] > now

    def book(self, transfer: BookedTransfer, ready_at: float) -> None:
        """Occupy the sender's link from the time at which the blocks will be ready."""
        start = max(self._sends_until[transfer.sender], ready_at)
        self._sends_until[transfer.sender] = start + transfer.seconds

    def start(self, transfer: BookedTransfer, backlog: float, now: float) -> None:
        """Occupy the link of a receiver that has this much prefill work, and is told to fetch."""
        if not backlog:
            transfer.began_at = now
        elif transfer.prefill_rate and backlog <= _FEW_TOKENS + transfer.tokens / 4:
            transfer.began_at = now + backlog / transfer.prefill_rate
        if transfer.began_at is not None:
            transfer.speed.under_way[transfer] = None
        start = max(self._receives_until[transfer.receiver], now)
        self._receives_until[transfer.receiver] = start + transfer.seconds

    def arrived(self, transfer: BookedTransfer, now: float) -> None:
        """Learn from a transfer whose receiver has got as far as its first token."""
        # A transfer that had to wait for a link began when the one before it ended.
        link_free_at = max(
            self._last_sent.get(transfer.sender, -np.inf),
            self._last_received.get(transfer.receiver, -np.inf),
        )
        if transfer.began_at is not None:
            transfer.speed.under_way.pop(transfer, None)
            transfer.speed.learn(transfer.tokens, now - max(transfer.began_at, link_free_at), now)
        self._last_sent[transfer.sender] = self._last_received[transfer.receiver] = now

    def succeeded(self, transfer: BookedTransfer) -> None:
        for slot in transfer.sender, transfer.receiver:
            self._failures.pop(slot, None)

    def failed(self, transfer: BookedTransfer, now: float) -> None:
        """Count a failure against both ends, since either may be at fault.

        From its second failure in a row, a target gets no transfers for a time that doubles.
        """
        for slot in transfer.sender, transfer.receiver:
            if self._paused_until[slot] > now:
                continue  # Transfers that were under way together count once.
            self._failures[slot] += 1
            if self._failures[slot] > 1:
                pause = FIRST_PAUSE_SECONDS * 2 ** min(self._failures[slot] - 2, 16)
                self._paused_until[slot] = now + min(pause, LONGEST_PAUSE_SECONDS)
