"""This package does continuous batching on top of the prefix cache, without any tensors."""
