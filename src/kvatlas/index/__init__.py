"""The index knows which worker holds which KV blocks, from the workers' own events.

Nothing in this package does I/O or reads a clock.

A message enters at `index.py`, and `worker_index.py` decodes it. `recovery/stream.py` puts its
batch in order, and `event_applier.py` applies the events to the blocks in `worker_blocks.py`.
A query also enters at `index.py`. `matcher.py` keeps the ranks in sets of one `rank_shape.py`, and
`predictor.py` has the native core find the hit that the engine would report for each rank of a set.
"""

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
