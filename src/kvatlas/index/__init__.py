"""Which worker holds which blocks, from the workers' own events."""

from kvatlas.index.answers import Counts, Hit, Match, Status, View
from kvatlas.index.index import Index
from kvatlas.index.journal.local_indexer import LocalIndexer, cache_salt_extra_hash

__all__ = [
    "Counts",
    "Hit",
    "Index",
    "LocalIndexer",
    "Match",
    "Status",
    "View",
    "cache_salt_extra_hash",
]
