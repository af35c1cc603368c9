"""The pooling routes besides OpenAI's embeddings: rerank, score, classify and their relatives.

How these requests become prompts depends on the model's head, and their answers report no hits. So
nothing is predicted, and they are routed on their fingerprints and by load.
"""

from collections.abc import Callable
from typing import Any

from kvatlas.api.embeddings import as_chat
from kvatlas.api.request import parse_without_prompts
from kvatlas.api.route import Route, SampleRequest

_SHORT_TEXT = "Hello."

_Fields = Callable[[str], dict[str, Any]]


def _route(path: str, **samples: _Fields) -> Route:
    """Describe a route. Each keyword is the part of a request that a sample puts its text in."""

    def sample(part: str, fields: _Fields) -> SampleRequest:
        name = f"{path}, {part}" if len(samples) > 1 else path
        return SampleRequest(name, lambda text, image: fields(text))

    return Route(
        path=path,
        kind="pool",
        parser=parse_without_prompts,
        samples=tuple(sample(part, fields) for part, fields in samples.items()),
    )


def _rerank(path: str) -> Route:
    # A bi-encoder embeds the query and the documents apart, so either could lose its salt.
    return _route(
        path,
        query=lambda text: {"query": text, "documents": [_SHORT_TEXT]},
        document=lambda text: {"query": _SHORT_TEXT, "documents": [text]},
    )


def _score(path: str) -> Route:
    return _route(
        path,
        query=lambda text: {"text_1": text, "text_2": _SHORT_TEXT},
        document=lambda text: {"text_1": _SHORT_TEXT, "text_2": text},
    )


ROUTES = (
    *map(_rerank, ("/rerank", "/v1/rerank", "/v2/rerank")),
    *map(_score, ("/score", "/v1/score")),
    *(
        _route(path, input=lambda text: {"input": text}, messages=as_chat)
        for path in ("/classify", "/v1/classify", "/pooling")
    ),
    _route("/v2/embed", input=lambda text: {"texts": [text]}),
)
