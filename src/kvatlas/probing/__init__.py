"""Finding out from outside whether two callers share cache. The audit and the gateway use it."""
