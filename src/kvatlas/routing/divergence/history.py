"""The fingerprints of each recent conversation's last request.

Every request passes through here, so a new conversation and an ordinary follow-up take only
lookups in two dictionaries. Parts are compared only if another request has the same anchor: one of
its last two parts, its first request, or its session.
"""

from collections import OrderedDict

from msgspec import Struct

from kvatlas._native import xxh3
from kvatlas.api.fingerprints import Conversation
from kvatlas.routing.divergence.comparison import Comparison
from kvatlas.routing.divergence.kinds import Divergence, DivergenceKind
from kvatlas.scope import Prompt

MAX_REQUESTS = 20_000
MAX_PARTS = 1_000_000
"""Beyond either limit, the oldest requests are forgotten. A part takes 40 bytes."""

_MAX_CANDIDATES = 8
_OPENING_OF_ANSWER = 16
"""A template ends a prompt with at most so many tokens, which the next prompt need not have."""
_TOKEN_BYTES = 4


class _Request(Struct, gc=False):
    conversation: Conversation
    tokens: int
    tokens_hash: int | None
    """The hash of the tokens that a follow-up should start with, if the tokens are known."""
    opening: int
    """The number of parts that the conversation's first request had."""
    anchors: tuple[int, ...]
    copies: int = 1
    """How often the request was sent without being followed up. Conversations may start alike."""


class ConversationHistory:
    def __init__(self) -> None:
        self._by_key: OrderedDict[int, _Request] = OrderedDict()
        """The requests by the key of all their parts, with the oldest first."""
        self._by_anchor: dict[int, _Request] = {}
        self._parts = 0

    def add(
        self,
        conversation: Conversation,
        prompt: Prompt | None,
        tokens: int,
        known_tokens: int | None,
    ) -> Divergence | None:
        """Remember a served request, and return how it has diverged from the last, if it has.

        `tokens` is the prompt's length, and `known_tokens` are the leading ones that are not new to
        the gateway, if that could be told.
        """
        if not conversation.hashes:
            return None
        keys = memoryview(conversation.keys).cast("Q")
        hashes = conversation.part_hashes
        opening = len(keys)
        divergence = None
        extended = next(filter(None, map(self._by_key.get, keys[::-1])), None)
        changed = self._most_similar(conversation, [*keys, *hashes], extended)
        if changed is not None:
            earlier, comparison = changed
            kind = comparison.kind
            if known_tokens is None:
                equal_bytes = sum(map(conversation.part_bytes, range(comparison.shared)))
                known_tokens = tokens * equal_bytes // conversation.text_bytes
            lost = max(min(earlier.tokens, tokens) - known_tokens, 0)
            divergence = Divergence(kind, comparison.part_name, lost)
            if kind is not DivergenceKind.COMPACTED_HISTORY:
                opening = min(earlier.opening, opening)
        elif extended is not None:
            opening = extended.opening
            divergence = _template_rewrite(extended, prompt, tokens, known_tokens)
            if extended.conversation.part_count < len(keys):
                self._use_up_copy(extended)

        anchors = [hashes[-1], keys[opening - 1]]
        if len(hashes) > 2:
            anchors.append(hashes[-2])
        if conversation.is_named and conversation.session is not None:
            anchors.append(conversation.session)
        tokens_hash = None if prompt is None else _hash_of_start(prompt, tokens)
        self._store(keys[-1], _Request(conversation, tokens, tokens_hash, opening, tuple(anchors)))
        return divergence

    def _most_similar(
        self, conversation: Conversation, anchors: list[int], extended: _Request | None
    ) -> tuple[_Request, Comparison] | None:
        """Return the request that this one diverges from, unless it has more of one it extends."""
        if conversation.session is not None:
            anchors.append(conversation.session)
        candidates = {id(one): one for one in filter(None, map(self._by_anchor.get, anchors))}
        candidates.pop(id(extended), None)
        best = None
        extended_parts = None if extended is None else extended.conversation.part_count
        least_overlap = (extended_parts or 0) + 1
        for earlier in list(candidates.values())[-_MAX_CANDIDATES:]:
            if earlier.conversation.part_count >= least_overlap:
                comparison = Comparison.of(earlier.conversation, conversation, earlier.opening)
                if comparison.shared == extended_parts:
                    continue  # Two conversations opened alike, and each got its own answer.
                if comparison.overlap >= least_overlap and comparison.is_divergence:
                    best = earlier, comparison
                    least_overlap = comparison.overlap
        return best

    def _store(self, key: int, request: _Request) -> None:
        if key in self._by_key:
            request.copies += self._by_key[key].copies
            self._forget(key)
        self._by_key[key] = request
        self._parts += request.conversation.part_count
        for anchor in request.anchors:
            self._by_anchor[anchor] = request
        while len(self._by_key) > MAX_REQUESTS or self._parts > MAX_PARTS:
            self._forget(next(iter(self._by_key)))

    def _use_up_copy(self, request: _Request) -> None:
        request.copies -= 1
        if not request.copies:
            self._forget(memoryview(request.conversation.keys).cast("Q")[-1])

    def _forget(self, key: int) -> None:
        request = self._by_key.pop(key)
        self._parts -= request.conversation.part_count
        for anchor in request.anchors:
            if self._by_anchor.get(anchor) is request:
                del self._by_anchor[anchor]


def _template_rewrite(
    earlier: _Request, prompt: Prompt | None, tokens: int, known_tokens: int | None
) -> Divergence | None:
    """Return the divergence of a follow-up whose tokens do not start with the earlier ones."""
    if prompt is None or earlier.tokens_hash is None or known_tokens is None:
        return None
    lost = min(earlier.tokens, tokens) - known_tokens
    if lost <= _OPENING_OF_ANSWER or _hash_of_start(prompt, earlier.tokens) == earlier.tokens_hash:
        return None
    return Divergence(DivergenceKind.TEMPLATE_REWRITE, None, lost)


def _hash_of_start(prompt: Prompt, earlier_tokens: int) -> int:
    length = max(earlier_tokens - _OPENING_OF_ANSWER, 0)
    return xxh3(bytes(prompt)[: length * _TOKEN_BYTES], 0)
