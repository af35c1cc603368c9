"""The routes of the inference API: how each one's requests and answers are read.

Nothing here does I/O. `ROUTES` is the only list of routes, and the gateway, its canaries, the audit
and the tests all read it. docs/extending.md shows how to add one.
"""

from kvatlas.api import (
    audio,
    chat,
    completions,
    embeddings,
    messages,
    other_generation,
    pooling,
    responses,
    sglang_native,
    utilities,
)
from kvatlas.api.route import Route

ROUTES: dict[str, Route] = {
    route.path: route
    for route in (
        completions.ROUTE,
        chat.ROUTE,
        responses.ROUTE,
        responses.RETRIEVE_ROUTE,
        responses.CANCEL_ROUTE,
        messages.ROUTE,
        messages.COUNT_TOKENS_ROUTE,
        embeddings.ROUTE,
        *pooling.ROUTES,
        *sglang_native.ROUTES,
        *other_generation.ROUTES,
        *audio.ROUTES,
        *utilities.ROUTES,
    )
}
