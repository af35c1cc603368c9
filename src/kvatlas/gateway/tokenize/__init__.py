"""Turning a request into the tokens that a worker will see, locally or by asking a worker."""
