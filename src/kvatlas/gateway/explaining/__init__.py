"""Why each request hit what it did."""
