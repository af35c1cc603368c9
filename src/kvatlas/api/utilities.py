"""The routes that neither run the model nor touch its cache, such as tokenizing.

Routes that control an engine, or that describe one worker, are left out on purpose, and so are
closed on the public port. docs/routes.md lists them.
"""

from kvatlas.api.request import parse_without_prompts
from kvatlas.api.route import Route

_FOR_EVERYONE = (
    "/tokenize",
    "/detokenize",
    "/v1/tokenize",
    "/v1/detokenize",
    "/v1/responses/input_tokens",
    "/parse_function_call",
    "/separate_reasoning",
)
# These answers would repeat a tenant's derived salt, or show the worker's file paths.
_NOT_FOR_TENANTS = (
    "/v1/completions/render",
    "/v1/chat/completions/render",
    "/v1/responses/render",
    "/v1/messages/render",
    "/cohere/v2/chat/render",
    "/v1/completions/derender",
    "/v1/chat/completions/derender",
    "/api/show",
)

ROUTES = (
    *(Route(path=path, kind="utility", parser=parse_without_prompts) for path in _FOR_EVERYONE),
    *(
        Route(path=path, kind="utility", parser=parse_without_prompts, for_tenants=False)
        for path in _NOT_FOR_TENANTS
    ),
    Route(path="/version", method="GET", kind="utility"),
    Route(path="/tokenizer_info", method="GET", kind="utility", for_tenants=False),
    Route(path="/api/tags", method="GET", kind="utility", for_tenants=False),
)
