"""What the gateway has sent to workers whose events do not tell it everything.

These are hints for routing. They expire, and never enter a prediction or a dump.
"""

from collections import deque
from dataclasses import dataclass, field

from kvatlas._native import Chain, Table
from kvatlas.routing.hints import HINT_BLOCKS, hint_chain
from kvatlas.scope import Prompt

LIFETIME_SECONDS = 900.0
MAX_BLOCKS = 1 << 18
"""For each worker, counting a prefix as often as it was sent."""


@dataclass(slots=True)
class _Sent:
    holder: int
    prompts: deque[tuple[float, bytes]] = field(default_factory=deque)
    """When each expires, and its keys."""
    blocks: int = 0


class Recollection:
    def __init__(self) -> None:
        self._table = Table()
        self._workers: dict[str, _Sent] = {}

    def tokens(self, prompt: Prompt, now: float) -> dict[str, int]:
        """How much of a prompt each worker has lately been sent."""
        for sent in self._workers.values():
            while sent.prompts and sent.prompts[0][0] <= now:
                self._drop_oldest(sent)
        if not (workers := {name: s for name, s in self._workers.items() if s.prompts}):
            return {}
        leading = self._table.leading(hint_chain(prompt))
        return {name: leading[s.holder] * HINT_BLOCKS.block_size for name, s in workers.items()}

    def served(self, worker: str, prompt: Prompt, cached: int | None, now: float) -> None:
        """`cached` is what the engine reported, if it did."""
        self.served_keys(worker, hint_chain(prompt).keys(), cached, now)

    def served_keys(self, worker: str, keys: bytes, cached: int | None, now: float) -> None:
        if worker not in self._workers:
            self._workers[worker] = _Sent(self._table.add_holder())
        sent, chain = self._workers[worker], Chain.from_keys(keys)
        if cached is not None:
            self._learn(sent, chain, keys, cached // HINT_BLOCKS.block_size)
        self._table.store(sent.holder, keys, None, chain, 0)
        sent.prompts.append((now + LIFETIME_SECONDS, keys))
        sent.blocks += len(chain) + 1
        while sent.blocks > MAX_BLOCKS:
            self._drop_oldest(sent)

    def forget(self, worker: str) -> None:
        if (sent := self._workers.pop(worker, None)) is not None:
            self._table.drop_holder(sent.holder)

    def _learn(self, sent: _Sent, chain: Chain, keys: bytes, cached: int) -> None:
        """An engine that has evicted most of a prompt has evicted what it used before that, too."""
        known = self._table.reach(sent.holder, chain, 0)
        if known < 16 or 2 * cached >= known:
            return
        shared = keys[: 8 * known]
        newest = max(n for n, (_, other) in enumerate(sent.prompts) if other.startswith(shared))
        if len(sent.prompts[newest][1]) <= len(shared) + 16:  # a hybrid may miss at a mere branch
            for _ in range(newest + 1):
                self._drop_oldest(sent)

    def _drop_oldest(self, sent: _Sent) -> None:
        _, keys = sent.prompts.popleft()
        self._table.remove(sent.holder, keys)
        sent.blocks -= len(keys) // 8 + 1
