"""The sequences of requests that are known to trigger faults of prefix caches.

A wrong state or block shows most in the token right after it, so nearly every prompt is one token
longer than its hit. Prompts are only a few blocks long, since one wrong block fades among many.
"""

import math
from enum import StrEnum
from typing import NamedTuple

from kvatlas.probing.integrity.completer import ANSWER_TOKENS
from kvatlas.probing.integrity.layout import HitLayout

_SHORTEST_HIT = 64
"""This is also an edge of any smaller block, which a cache may not show to the outside."""
_SHORTEST_EXTENSION = 16
_GENERATED_TOKENS = 8


class Via(StrEnum):
    """The way that a request takes. All but the first are for a pair of workers."""

    SERVER = "server"
    """To the server under test, which in a pair is the one that receives blocks."""
    SOURCE = "source"
    """The request makes the other worker cache its prompt."""
    TRANSFER = "transfer"


class ShapeStep(NamedTuple):
    """One request. All the steps of a shape have one salt, and take their prompts from one text."""

    tokens: int
    least_hit: int = 0
    """If this is not 0, the request must hit so many tokens, and its answer is compared."""
    branches_at: int | None = None
    """From this token on, the prompt has another text."""
    continues: bool = False
    """The prompt is the last one, followed by the start of its answer."""
    answer_tokens: int = ANSWER_TOKENS
    via: Via = Via.SERVER


class Shape(NamedTuple):
    name: str
    steps: list[ShapeStep]
    is_optional: bool = False
    """A sound server need not give these hits."""
    evicts: bool = False
    """The device's cache is emptied after the first step."""

    @property
    def tokens(self) -> int:
        """The longest that a prompt and its answer become."""
        return max(step.tokens + step.answer_tokens for step in self.steps)

    @property
    def requests(self) -> int:
        """The requests of one trial, with a cold one for each prompt that is compared."""
        return len(self.steps) + len({step.tokens for step in self.steps if step.least_hit})


class Lengths(NamedTuple):
    """The lengths of the hits to try."""

    edge: int
    """The edge of a block, with two blocks before it if prompts may be so long."""
    inside: int
    """One unit beyond an edge, which is inside a block unless a block is one unit."""
    extended: int
    """A later position, in the same block if that has room."""

    @classmethod
    def of(cls, layout: HitLayout, added_tokens: int, longest_prompt: int) -> "Lengths":
        block, unit = layout
        first_edge = _round_up(added_tokens + _SHORTEST_HIT, block)
        edge = max(first_edge, 2 * block)
        if edge + 2 * unit + 2 * _SHORTEST_EXTENSION > longest_prompt:
            edge = first_edge
        inside = first_edge + unit if unit < max(block, _SHORTEST_HIT) else first_edge
        return cls(edge, inside, inside + _round_up(_SHORTEST_EXTENSION, unit))


def shapes_of_one_server(lengths: Lengths, layout: HitLayout) -> list[Shape]:
    edge, inside, extended = lengths
    on_edge = Shape("a hit on a block's edge", _repeat(edge))
    in_block = Shape("a hit inside a block", _repeat(inside))
    # A request that goes on from a shared block must not write into that block or its state.
    branch = [
        ShapeStep(inside + 1),
        ShapeStep(extended + 1, branches_at=inside),
        ShapeStep(inside + 1, inside),
    ]
    generation = [
        ShapeStep(extended - _GENERATED_TOKENS, answer_tokens=_GENERATED_TOKENS + 2),
        ShapeStep(extended + 1, extended, continues=True),
    ]
    generation_to_edge = [
        ShapeStep(edge - _GENERATED_TOKENS, answer_tokens=_GENERATED_TOKENS + 2),
        ShapeStep(edge + 1, edge, continues=True),
    ]
    shapes = [
        on_edge,
        Shape("prime, extend, resend", _extension(lengths), is_optional=True),
        Shape("prime, branch, resend", branch, is_optional=True),
        Shape("a hit on generated tokens", generation_to_edge, is_optional=True),
    ]
    if layout.match_unit < layout.block_size:
        shapes.insert(1, in_block)
        shapes.append(Shape("generated tokens inside a block", generation, is_optional=True))
    return shapes


def shapes_of_slower_tiers(lengths: Lengths) -> list[Shape]:
    return [
        Shape("prime, evict, resend", _repeat(lengths.edge), is_optional=True, evicts=True),
        Shape("prime, evict, extend, resend", _extension(lengths), is_optional=True, evicts=True),
    ]


def shapes_of_a_transfer(lengths: Lengths, block_size: int) -> list[Shape]:
    """Return the shapes for a pair. Each also tests what the receiver has kept of the transfer."""

    def moved(tokens: int) -> list[ShapeStep]:
        # The second request gives the source time to fill its host tier.
        sent = ShapeStep(tokens, via=Via.SOURCE, answer_tokens=1)
        return [sent, sent, ShapeStep(tokens, 1, via=Via.TRANSFER), ShapeStep(tokens, 1)]

    next_edge = _round_up(lengths.extended, block_size)
    return [
        Shape("a transfer of a whole prompt", moved(lengths.edge + 1)),
        Shape(
            "a transfer after a local hit", [ShapeStep(lengths.inside + 1), *moved(next_edge + 1)]
        ),
    ]


def _repeat(hit: int) -> list[ShapeStep]:
    return [ShapeStep(hit + 1), ShapeStep(hit + 1, hit)]


def _extension(lengths: Lengths) -> list[ShapeStep]:
    """The last request shows what the second has stored, which can be wrong by itself."""
    _, inside, extended = lengths
    return [ShapeStep(inside + 1), ShapeStep(extended + 1, 1), ShapeStep(extended + 1, extended)]


def _round_up(tokens: int, multiple: int) -> int:
    return math.ceil(tokens / multiple) * multiple
