"""The routes that tests must cover, and an example request for each."""

from kvatlas.api import ROUTES
from tests.support import recorded

TEXT = "the quick brown fox " * 5
CHAT = {"messages": [{"role": "user", "content": TEXT}]}


def _for_each(paths, body):
    return dict.fromkeys(paths, body)


EXAMPLES = {
    "/v1/completions": {"prompt": TEXT},
    "/v1/chat/completions": CHAT,
    "/v1/responses": {"input": TEXT},
    "/v1/messages": CHAT,
    "/v1/messages/count_tokens": CHAT,
    "/v1/embeddings": {"input": TEXT},
    "/generate": {"text": TEXT},
    "/encode": {"text": TEXT},
    **_for_each(["/rerank", "/v1/rerank", "/v2/rerank"], {"query": TEXT, "documents": ["a"]}),
    **_for_each(["/score", "/v1/score"], {"text_1": TEXT, "text_2": "a"}),
    **_for_each(["/classify", "/v1/classify", "/pooling", "/v1/decisions"], {"input": TEXT}),
    "/v2/embed": {"texts": [TEXT]},
    "/v1/chat/completions/batch": {"messages": [CHAT["messages"]]},
    "/generative_scoring": {"query": TEXT, "items": ["a"], "label_token_ids": [1]},
    "/inference/v1/generate": {"token_ids": list(TEXT.encode()), "sampling_params": {}},
    "/v1/systemone": {"state": TEXT},
    "/vertex_generate": {"instances": [{"text": TEXT}]},
    **_for_each(["/cohere/v2/chat", "/api/chat", "/invocations"], CHAT),
    **_for_each(["/api/generate", "/tokenize", "/v1/tokenize"], {"prompt": TEXT}),
    **_for_each(["/detokenize", "/v1/detokenize"], {"tokens": [1]}),
    **_for_each(["/parse_function_call", "/separate_reasoning"], {"text": TEXT}),
    **_for_each(["/v1/responses/input_tokens", "/v1/responses/render"], {"input": TEXT}),
    "/v1/completions/render": {"prompt": TEXT},
    **_for_each(["/v1/chat/completions/render", "/v1/messages/render"], CHAT),
    "/cohere/v2/chat/render": CHAT,
    **_for_each(["/v1/completions/derender", "/v1/chat/completions/derender", "/api/show"], {}),
}
"""The smallest body with TEXT as its prompt, without `model`, for each route that reads JSON."""

CACHE_ROUTES = {path: ROUTES[path] for path in (*recorded.GENERATING_ROUTES, recorded.EMBEDDINGS)}
"""The routes that use the cache and that the stand-in engines replay.

tests/gateway/test_all_routes.py covers all the others.
"""


def example(path):
    """Return a route's example, or fail the test with the remedy."""
    assert path in EXAMPLES, f"add a body for {path} to EXAMPLES in tests/support/routes.py"
    return EXAMPLES[path]
