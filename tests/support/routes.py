"""The routes that tests must cover, and an example request for each."""

from kvatlas.api import ROUTES

TEXT = "the quick brown fox " * 5
CHAT = {"messages": [{"role": "user", "content": TEXT}]}

EXAMPLES = {
    "/v1/completions": {"prompt": TEXT},
    "/v1/chat/completions": CHAT,
    "/v1/responses": {"input": TEXT},
    "/v1/messages": CHAT,
    "/v1/messages/count_tokens": CHAT,
    "/v1/embeddings": {"input": TEXT},
}
"""The smallest body with TEXT as its prompt, without `model`, for each route that reads a body."""

CACHE_ROUTES = {path: route for path, route in ROUTES.items() if route.uses_cache}


def example(path):
    """Return a route's example, or fail the test with the remedy."""
    assert path in EXAMPLES, f"add a body for {path} to EXAMPLES in tests/support/routes.py"
    return EXAMPLES[path]
