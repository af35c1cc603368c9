"""Choosing a worker, and keeping account of the work in flight."""
