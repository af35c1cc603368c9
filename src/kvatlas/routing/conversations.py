"""Keeping a conversation with its cache when its tokens are not known.

The router remembers which target has served which fingerprints of a request's parts, and which
session. These are hints for routing. They expire, are made under a scope, and never enter a
prediction. Every request is remembered, since a conversation's next turn may have a new shape.
"""

from collections import OrderedDict

import numpy as np

from kvatlas.api.fingerprints import Conversation
from kvatlas.routing.approximate import LIFETIME_SECONDS, ApproximateIndex
from kvatlas.routing.ledger import Floats
from kvatlas.routing.pool_targets import PoolTargets
from kvatlas.routing.types import Target, TokenizedRequest

MAX_SESSIONS = 100_000
SESSION_CREDIT = 0.5
"""The share of a prompt that is taken to be cached on the target that last served its session.

If no other target has seen more of the request's parts, the share is one of the parts that are
left, so that a long common prefix does not hide the session. Otherwise it is a share of the whole,
and fingerprints that match more win, since many conversations may share one session key.
"""

_BATCH = 256


class ConversationIndex:
    def __init__(self) -> None:
        self._parts = ApproximateIndex()
        self._unindexed: list[tuple[int, bytes, float]] = []
        """Most requests are never looked up, and indexing them in batches costs less."""
        self._sessions: OrderedDict[int, tuple[Target, float]] = OrderedDict()

    def add(self, conversation: Conversation, target: Target, slot: int, now: float) -> None:
        """Remember that a target has computed a request."""
        if conversation.keys:
            self._unindexed.append((slot, conversation.keys, now))
            if len(self._unindexed) >= _BATCH:
                self._index_batch()
        if conversation.session is not None:
            self._sessions[conversation.session] = (target, now + LIFETIME_SECONDS)
            self._sessions.move_to_end(conversation.session)
            if len(self._sessions) > MAX_SESSIONS:
                self._sessions.popitem(last=False)

    def cached_tokens(
        self, request: TokenizedRequest, pool: PoolTargets, now: float
    ) -> Floats | None:
        """Estimate the tokens that each target has, from the share of the text that it has seen."""
        conversation = request.conversation
        if conversation is None:
            return None
        self._index_batch()
        self._parts.expire_if_due(now)
        tokens = np.zeros(len(pool.slots))
        parts = self._parts.leading_keys(conversation.keys, pool.slots)
        if parts is not None:
            ends = np.concatenate([[0.0], np.frombuffer(conversation.ends, np.uint64)])
            # The last token is left out, so that a longer match is never clipped to a shorter one.
            tokens = np.floor(ends[parts] / ends[-1] * max(request.tokens - 1, 0))
        position = self._position_of_session(conversation.session, pool, now)
        if position is not None:
            seen = tokens[position]
            common = seen if seen == tokens.max() else 0
            tokens[position] = max(seen, common + int(SESSION_CREDIT * (request.tokens - common)))
        return tokens

    def forget(self, slot: int) -> None:
        self._index_batch()
        self._parts.forget(slot)

    def _position_of_session(
        self, session: int | None, pool: PoolTargets, now: float
    ) -> int | None:
        if session is None or session not in self._sessions:
            return None
        target, expires_at = self._sessions[session]
        position = pool.position_of(target.name)
        if position is None or now >= expires_at:
            return None
        return position if pool.board.targets[position].epoch == target.epoch else None

    def _index_batch(self) -> None:
        for slot, keys, served_at in self._unindexed:
            self._parts.add(slot, keys, None, served_at)
        self._unindexed.clear()
