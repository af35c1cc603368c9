"""Serves the embeddings route."""

import asyncio
import base64
import math
import time

import numpy as np

from kvatlas.api import embeddings
from kvatlas.web.http import Request, Response, json_response
from kvatlas.worker.engine import EngineSequence
from kvatlas.worker.engine_loop import EngineLoop, model_failure
from kvatlas.worker.loader import LoadedModel
from kvatlas.worker.prompts import PreparedPrompts, check_length, prepare_prompts
from kvatlas.worker.schema import EmbeddingParams, bad_request, decode_params


class EmbeddingHandler:
    """Embeds a request's inputs. An input beyond the model's length is embedded in chunks."""

    def __init__(self, loaded: LoadedModel, engine_loop: EngineLoop) -> None:
        self._loaded = loaded
        self._engine_loop = engine_loop
        self._max_length, self._max_length_reason = _input_limit(loaded)

    async def handle(self, request: Request, request_id: str) -> Response:
        params = decode_params(request.body, EmbeddingParams)
        dimensions = self._loaded.engine.model.config.hidden_size
        if params.dimensions not in (None, dimensions):
            raise bad_request(
                f"this model's embeddings have {dimensions} dimensions, and cannot be shortened"
            )
        prepared = await prepare_prompts(
            self._loaded, embeddings.ROUTE, request.body, self._max_length
        )
        for prompt in prepared.prompts:
            check_length(prompt, self._max_length, self._max_length_reason)

        normalize = self._should_normalize(params)
        data = []
        for index, chunks in enumerate(await self._embed_chunks(prepared)):
            embedding = _encode(_pool(chunks, normalize), params)
            data.append({"index": index, "object": "embedding", "embedding": embedding})
        tokens = sum(map(len, prepared.prompts))
        body = {
            "id": f"embd-{request_id}",
            "object": "list",
            "created": int(time.time()),
            "model": prepared.model_name,
            "data": data,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }
        return json_response(body, 200, [("x-request-id", request_id)])

    async def _embed_chunks(self, prepared: PreparedPrompts) -> list[list[EngineSequence]]:
        """Run each chunk of each prompt as a sequence, and return the sequences by prompt."""
        chunk_length = self._loaded.max_model_len
        count = sum(math.ceil(len(prompt) / chunk_length) for prompt in prepared.prompts)
        self._engine_loop.check_capacity(count)
        finished: asyncio.Queue[EngineSequence] = asyncio.Queue()
        caching = self._loaded.settings.prefix_caching
        chunks_by_prompt = [
            [
                EngineSequence(
                    prompt=chunk,
                    sampler=None,
                    lora=prepared.lora,
                    reuse=caching,
                    publish=caching,
                    on_progress=finished.put_nowait,
                )
                for chunk in prompt.pieces(chunk_length)
            ]
            for prompt in prepared.prompts
        ]
        sequences = [chunk for chunks in chunks_by_prompt for chunk in chunks]
        with self._engine_loop.running(sequences):
            for _ in sequences:
                sequence = await finished.get()
                if sequence.failed:
                    raise model_failure()
        return chunks_by_prompt

    def _should_normalize(self, params: EmbeddingParams) -> bool:
        if params.use_activation is not None:
            return params.use_activation
        if params.normalize is not None:
            return params.normalize
        pooler = self._loaded.settings.pooler
        return pooler.normalize and pooler.use_activation


def _input_limit(loaded: LoadedModel) -> tuple[int, str]:
    """Return the most tokens that an input may have, and the reason for an error message."""
    pooler = loaded.settings.pooler
    limit = pooler.max_embed_len
    if limit and (pooler.enable_chunked_processing or limit < loaded.max_model_len):
        return limit, "that is this worker's max_embed_len"
    return loaded.max_model_len, (
        f"this model's maximum context length is {loaded.max_model_len} tokens, and longer inputs "
        "need enable_chunked_processing and max_embed_len in --pooler-config"
    )


def _pool(chunks: list[EngineSequence], normalize: bool) -> np.ndarray:
    """Average the embeddings of one input's chunks, weighted by their numbers of tokens."""
    vectors = np.array([chunk.embedding for chunk in chunks])
    if normalize:
        vectors = _unit_length(vectors)
    mean: np.ndarray = np.average(vectors, axis=0, weights=[len(chunk.prompt) for chunk in chunks])
    return _unit_length(mean) if normalize else mean


def _unit_length(vectors: np.ndarray) -> np.ndarray:
    lengths: np.ndarray = np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
    scaled: np.ndarray = vectors / lengths
    return scaled


def _encode(vector: np.ndarray, params: EmbeddingParams) -> str | list[float]:
    floats = vector.astype("<f4")
    if params.encoding_format == "base64":
        return base64.b64encode(floats.tobytes()).decode()
    values: list[float] = floats.tolist()
    return values
