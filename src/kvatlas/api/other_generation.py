"""The remaining routes that generate: batches, token ids, and other vendors' APIs.

Nothing is predicted for them. They are routed on their fingerprints and by load. A route without
samples has no canary, and is therefore closed to tenants.
"""

import re
from typing import Any

from kvatlas.api.request import parse_without_prompts
from kvatlas.api.route import Route, SampleRequest
from kvatlas.api.stream import CHOICE_CHUNKS, StreamFormat, error_event, named_event

_COHERE_EVENTS = StreamFormat(
    token_event=re.compile(rb'"type"\s*:\s*"(?:content|tool-call|tool-plan)-delta"'),
    final_event=re.compile(
        named_event(b"message-end").pattern + rb"|^data: ?\[DONE]", re.MULTILINE
    ),
    error_event=error_event(),
    names_events=False,
)
_OLLAMA_LINES = StreamFormat(
    token_event=re.compile(rb'"(?:content|response|thinking)"\s*:\s*"[^"]'),
    final_event=re.compile(rb'"done"\s*:\s*true'),
    error_event=re.compile(rb'^\{\s*"error"', re.MULTILINE),
    names_events=False,
    is_json_lines=True,
)


def _batch_sample(text: str, image: str | None) -> dict[str, Any]:
    return {"messages": [[{"role": "user", "content": text}]], "max_tokens": 1, "temperature": 0}


def _token_ids_sample(text: str, image: str | None) -> dict[str, Any]:
    """Use each letter's code as a token id, which every vocabulary has."""
    token_ids = list(text.replace(" ", "").encode())
    return {"token_ids": token_ids, "sampling_params": {"max_tokens": 1, "temperature": 0}}


def _scoring_sample(text: str, image: str | None) -> dict[str, Any]:
    return {"query": text, "items": ["Hello."], "label_token_ids": [1, 2]}


def _route(path: str, stream: StreamFormat | None = None, **fields: Any) -> Route:
    return Route(path=path, kind="generate", parser=parse_without_prompts, stream=stream, **fields)


ROUTES = (
    _route("/v1/chat/completions/batch", samples=(SampleRequest("chat batch", _batch_sample),)),
    _route("/generative_scoring", samples=(SampleRequest("/generative_scoring", _scoring_sample),)),
    # The audit tests this route, but a tenant could name other tenants' images and blocks in it.
    _route(
        "/inference/v1/generate",
        CHOICE_CHUNKS,
        samples=(SampleRequest("/inference/v1/generate", _token_ids_sample),),
        for_tenants=False,
        one_token={"sampling_params": {"max_tokens": 1, "min_tokens": 0}},
    ),
    _route("/v1/decisions"),
    _route("/v1/systemone"),
    _route("/cohere/v2/chat", _COHERE_EVENTS),
    _route("/invocations", CHOICE_CHUNKS),
    _route("/vertex_generate"),
    _route("/api/chat", _OLLAMA_LINES),
    _route("/api/generate", _OLLAMA_LINES),
)
