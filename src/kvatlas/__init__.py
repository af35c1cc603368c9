"""kvatlas keeps an exact index of the prefix KV caches of an LLM serving fleet."""

from kvatlas.index import Index, LocalIndexer, Match, cache_salt_extra_hash
from kvatlas.scope import Adapter, Media, Prompt, Scope

__all__ = [
    "Adapter",
    "Index",
    "LocalIndexer",
    "Match",
    "Media",
    "Prompt",
    "Scope",
    "cache_salt_extra_hash",
]
