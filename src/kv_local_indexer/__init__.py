"""This package exports kvatlas's journal under the name of DeepInfra's wheel, which it replaces."""

from kvatlas import LocalIndexer, cache_salt_extra_hash

__all__ = ["LocalIndexer", "cache_salt_extra_hash"]
