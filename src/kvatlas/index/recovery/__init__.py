"""Keeping a stream of event batches in order, and recovering the batches that were lost."""
