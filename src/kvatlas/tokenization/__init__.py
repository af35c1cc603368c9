"""Turns a request's text or chat into the tokens that an engine will see, without asking it."""
