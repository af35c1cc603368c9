"""This package keeps a stream of event batches in order, and recovers batches that were lost."""
