"""Talking to engines over HTTP."""
