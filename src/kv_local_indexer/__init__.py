"""kvatlas's journal, under the name of the wheel that it can replace."""

from kvatlas import LocalIndexer, cache_salt_extra_hash

__all__ = ["LocalIndexer", "cache_salt_extra_hash"]
