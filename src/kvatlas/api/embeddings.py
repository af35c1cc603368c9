"""OpenAI's embeddings route. vLLM also takes a chat there, in place of `input`."""

from typing import Any

from msgspec import Raw

from kvatlas.api.chat import ChatBody
from kvatlas.api.completions import NULL, read_prompts
from kvatlas.api.inputs import ONLY_TEXT, Input
from kvatlas.api.request import body_parser
from kvatlas.api.route import Route, SampleRequest


class _EmbeddingBody(ChatBody):
    input: Raw = NULL

    def inputs(self, data: bytes, max_inputs: int) -> list[Input]:
        if self.messages is None:
            return read_prompts(self, "input", self.input, max_inputs)
        chat = self.to_chat(generates=False)
        if chat.media():
            raise ValueError(ONLY_TEXT)
        return [chat]


def _sample(text: str, image: str | None) -> dict[str, Any]:
    return {"input": text}


def as_chat(text: str) -> dict[str, Any]:
    """Return a sample's fields as a chat, for which vLLM's pooling routes have other code."""
    return {"messages": [{"role": "user", "content": text}]}


ROUTE = Route(
    path="/v1/embeddings",
    kind="pool",
    parser=body_parser(_EmbeddingBody),
    samples=(
        SampleRequest("embeddings", _sample),
        SampleRequest("long embeddings", _sample, "long_input"),
        SampleRequest("embeddings of a chat", lambda text, image: as_chat(text)),
    ),
)
