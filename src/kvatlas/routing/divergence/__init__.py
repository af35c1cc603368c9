"""Where a prompt has diverged from the last request of its conversation, and what that has cost.

`history` keeps the fingerprints of recent requests and finds the candidates. `comparison` decides
whether two requests are of one conversation, and names the change. No text is kept. Every hash is
seeded by the request's scope, so nothing can match across scopes.
"""
