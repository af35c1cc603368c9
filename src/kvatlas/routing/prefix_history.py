"""Which prefixes have been sent before, under which scope, and to which target.

The index knows only what is cached now. The router's `PrefixHistory` is a fixed table of keys,
which are taken at prefix lengths that are at most a quarter apart. A new key overwrites whichever
one has its place in the table. The history only explains misses, and never steers a request.
"""

from kvatlas._native import SampledPrefixes
from kvatlas.scope import Prompt

_U64 = (1 << 64) - 1


def sample_prefixes(prompt: Prompt) -> SampledPrefixes:
    """Return the keys under which the history records a prompt and looks it up."""
    media = [(item.offset, hash(item) & _U64) for item in prompt.media]
    return SampledPrefixes(bytes(prompt), hash(prompt.scope) & _U64, media)
