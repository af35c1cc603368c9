"""Whether the gateway's tokens agree with the workers', for each shape of request.

A worker's flags can change its prompts in ways that it does not report, and often only for some
requests, such as those with tools. So each shape of request is checked on its own.

Tokens have three sources: the gateway, a worker's `/tokenize` and a worker's render route. A
shape's first few requests, and a sample of the later ones, are tokenized both by the gateway and by
a worker. The token count in every answer is compared too. A source that is contradicted once is
distrusted for that shape, and the next source is used. If only a distrusted source is left, its
tokens are in doubt and nothing is predicted, until several counts in a row have agreed with them.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Literal

from kvatlas.engines.prompts.rules import ServerOptions

CONFIRMATIONS = 3
SAMPLE_EVERY = 64
RARER_SAMPLE_EVERY = 512
"""After this many requests of a shape, a worker checks only one request in this many."""
MAX_SHAPES = 1024

TokenSource = Literal["local", "tokenize", "render"]


@dataclass(slots=True)
class TokenizerAgreement:
    """What is known about the tokens of one shape of request."""

    table: "AgreementTable"
    uses: int = 0
    confirmations: int = 0
    """How often a worker has given the same tokens as the gateway, or has refused to give any."""
    distrusted: dict[TokenSource, int] = field(default_factory=dict)
    """The sources that were contradicted, each with the right counts that it needs to recover."""
    prefers_render: bool = False
    """`/tokenize` has refused a request of this shape that the render route took."""
    refusals: int = 0
    """How many requests in a row `/tokenize` has refused, whichever options were assumed."""
    has_local_tokens: bool = False
    """The gateway could tokenize the latest request of this shape itself."""
    wrong_guesses: int = 0
    """How often a count has spoken against the server options that were assumed."""
    alternatives: list[ServerOptions] | None = None
    """The options that give this shape different prompts. They are listed after a wrong guess."""

    @property
    def options(self) -> ServerOptions:
        """The server options to assume for the next request."""
        if self.alternatives is None:
            return self.table.options
        return self.alternatives[self.wrong_guesses % len(self.alternatives)]

    @property
    def is_sample(self) -> bool:
        """Whether the current request is one of those that are checked although all seems well."""
        interval = SAMPLE_EVERY if self.uses < RARER_SAMPLE_EVERY else RARER_SAMPLE_EVERY
        return self.uses % interval == 0

    @property
    def needs_worker(self) -> bool:
        """Whether a worker is to be asked even if the gateway has tokens of its own."""
        return self.confirmations < CONFIRMATIONS or self.is_sample or bool(self.distrusted)

    def after_disagreement(self) -> None:
        """Note that a worker's tokens, or the count in an answer, differ from the gateway's."""
        self.distrusted["local"] = CONFIRMATIONS
        self.table.warn(
            "its workers tokenize some requests differently than kvatlas does, so they will "
            "tokenize those. If they run with --chat-template or --tokenizer, give kvatlas the same"
        )

    def after_right_count(self, source: TokenSource, options: ServerOptions) -> None:
        """Note that an answer has confirmed the length of tokens that were in doubt."""
        if source not in self.distrusted or options != self.options:
            return
        has_new_options = self.alternatives and options != self.alternatives[0]
        if has_new_options and source != "render":
            self.table.options = options  # Other shapes need not find the same out again.
        self.distrusted[source] -= 1
        if self.distrusted[source] > 0:
            return
        del self.distrusted[source]
        self.confirmations = 0
        if has_new_options:
            self.distrusted.pop("local", None)  # The guess may have been its only fault.

    def after_wrong_count(
        self, source: TokenSource, options: ServerOptions, *, was_in_doubt: bool
    ) -> None:
        if source == "local" and not was_in_doubt:
            self.after_disagreement()
            return
        self.distrusted[source] = CONFIRMATIONS
        if source != "render" and options == self.options:
            self.wrong_guesses = 1 if self.alternatives is None else self.wrong_guesses + 1
        if was_in_doubt:
            self.table.warn(
                "for some requests its workers count other tokens than kvatlas can find out, so "
                "no hits are predicted for those"
            )

    def after_refusal(self) -> None:
        self.refusals += 1
        self.confirmations += 1  # The token counts in answers have to do.

    def assume(self, alternatives: list[ServerOptions], options: ServerOptions) -> None:
        """Take up other options, because `/tokenize` has refused the prompt of the earlier ones."""
        self.alternatives = alternatives
        self.wrong_guesses = alternatives.index(options)
        self.refusals = 0

    def after_only_local_tokens(self) -> None:
        """Note that no worker gave tokens. The gateway's own tokens take over any doubt."""
        if self.distrusted:
            self.distrusted = {"local": max(self.distrusted.values())}


class AgreementTable:
    """The agreements of one model. Clients choose the shapes, so the least used are dropped."""

    def __init__(self, warn: Callable[[str], None], options: ServerOptions) -> None:
        self.warn = warn
        self.options = options
        """The server options that are assumed for a shape until a count contradicts them."""
        self._by_shape: dict[Hashable, TokenizerAgreement] = {}

    def of_shape(self, shape: Hashable) -> TokenizerAgreement:
        agreements = self._by_shape
        if shape not in agreements:
            if len(agreements) >= MAX_SHAPES:
                del agreements[min(agreements, key=lambda known: agreements[known].uses)]
            agreements[shape] = TokenizerAgreement(self)
        return agreements[shape]

    def uses_local_tokens(self) -> bool | None:
        """Tell whether the gateway's own tokens serve any shape. Return None before any request."""
        if not self._by_shape:
            return None
        return any(one.has_local_tokens and not one.distrusted for one in self._by_shape.values())

    def clear(self) -> None:
        self._by_shape.clear()
