"""Continuous batching over the cache. No tensors."""
