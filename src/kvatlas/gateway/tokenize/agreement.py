"""Whether the gateway's tokens agree with the workers', for each shape of request.

A worker's flags can change its chat template in ways that it does not report, and often only for
some requests, such as those with tools. So each shape of request is checked on its own. A shape's
first few requests, and a sample of the later ones, are also tokenized by a worker. One
disagreement, there or in the token count of an answer, hands the shape to the workers. If the
answers contradict the workers' own tokens too, nothing is predicted for that shape for as long as
they do.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

CONFIRMATIONS = 3
SAMPLE_EVERY = 64
MAX_SHAPES = 1024


@dataclass(slots=True)
class TokenizerAgreement:
    """What is known about the tokens of one shape of request."""

    warn: Callable[[str], None]
    uses: int = 0
    confirmations: int = 0
    """How often a worker has given the same tokens as the gateway."""
    local_is_wrong: bool = False
    """The gateway's tokens were wrong, so the workers tokenize this shape."""
    right_counts_needed: int = 0
    """So many answers must have the expected token count before the next prediction."""

    @property
    def is_in_doubt(self) -> bool:
        """Whether even the workers' tokens were contradicted by an answer."""
        return self.right_counts_needed > 0

    @property
    def is_sample(self) -> bool:
        """Whether the current request is one of those that are checked although all seems well."""
        return self.uses % SAMPLE_EVERY == 0

    @property
    def needs_confirmation(self) -> bool:
        return self.confirmations < CONFIRMATIONS or self.is_sample

    def after_disagreement(self) -> None:
        self.local_is_wrong = True
        self.warn(
            "its workers tokenize some requests differently than kvatlas does, so they will "
            "tokenize those. If they run with --chat-template or --tokenizer, give kvatlas the same"
        )

    def after_answer(self, *, was_local: bool, count_agrees: bool, over_predicted: bool) -> None:
        if count_agrees:
            self.right_counts_needed = max(0, self.right_counts_needed - 1)
        elif was_local:
            self.after_disagreement()
        elif over_predicted or self.is_in_doubt:
            self.right_counts_needed = CONFIRMATIONS
            self.warn(
                "for some requests its workers see other tokens than they have told kvatlas, "
                "so those are routed by load"
            )


class AgreementTable:
    """The agreements of one model. Clients choose the shapes, so the least used are dropped."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._by_shape: dict[Hashable, TokenizerAgreement] = {}

    def of_shape(self, shape: Hashable) -> TokenizerAgreement:
        agreements = self._by_shape
        if shape not in agreements:
            if len(agreements) >= MAX_SHAPES:
                del agreements[min(agreements, key=lambda known: agreements[known].uses)]
            agreements[shape] = TokenizerAgreement(self._warn)
        return agreements[shape]

    def clear(self) -> None:
        self._by_shape.clear()
