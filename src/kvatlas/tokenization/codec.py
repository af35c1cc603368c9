"""The two halves of a local tokenizer, which each family of models provides in its own way."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from kvatlas.api.inputs import ChatInput
from kvatlas.tokenization.token_cache import AddedToken


class TextCodec(NamedTuple):
    """Converts between text and token ids."""

    encode: Callable[[str, bool], bytes]
    """Returns a text's tokens as u32, with or without the special tokens that the model adds."""
    decode: Callable[[Sequence[int], bool], str]
    """Returns the text of some tokens, and skips the special ones if it is told to."""
    quick_bytes: int
    """The size of a request that is tokenized in a millisecond or two."""
    added_tokens: Sequence[AddedToken] = ()
    """The tokens at which the codec splits a text, before it encodes each piece on its own."""


ChatEncoder = Callable[[ChatInput, Hashable], bytes]
"""Returns a chat's tokens as u32, or raises any exception if only the engine can make them.

The second argument is the namespace in which the tokens of earlier turns are cached, or None.
"""
