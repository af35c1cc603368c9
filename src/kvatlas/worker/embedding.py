"""/v1/embeddings."""

import asyncio
import base64
import time

import numpy as np

from kvatlas.web.http import Request, Response, json_response
from kvatlas.worker.admission import admit, require_runnable
from kvatlas.worker.engine import Sequence
from kvatlas.worker.runner import Runner, failure
from kvatlas.worker.schema import Embedding, decode, invalid
from kvatlas.worker.served import Served


class Embedder:
    def __init__(self, served: Served, runner: Runner) -> None:
        self._served, self._runner = served, runner
        pooler, length = served.settings.pooler, served.max_model_len
        self._normalizes = pooler.normalize and pooler.use_activation
        if pooler.max_embed_len and (
            pooler.enable_chunked_processing or pooler.max_embed_len < length
        ):
            self._longest, self._why = pooler.max_embed_len, "that is this worker's max_embed_len"
        else:
            self._longest = length
            self._why = (
                f"this model's maximum context length is {length} tokens, and longer inputs need "
                "enable_chunked_processing and max_embed_len in --pooler-config"
            )

    async def answer(self, request: Request, request_id: str) -> Response:
        served, body = self._served, decode(request.body, Embedding)
        size, length = served.engine.network.config.hidden_size, served.max_model_len
        if body.dimensions not in (None, size):
            raise invalid(
                f"this model's embeddings have {size} dimensions, and cannot be shortened"
            )
        admitted = await admit(served, request.path, request.body, self._longest)
        for prompt in admitted.prompts:
            require_runnable(prompt, self._longest, self._why)
        self._runner.require_room(sum(-(-len(prompt) // length) for prompt in admitted.prompts))

        done: asyncio.Queue[Sequence] = asyncio.Queue()
        caching = served.settings.prefix_caching
        inputs = [
            [
                Sequence(
                    prompt=piece,
                    sampler=None,
                    lora=admitted.lora,
                    reuse=caching,
                    publish=caching,
                    on_progress=done.put_nowait,
                )
                for piece in prompt.pieces(length)
            ]
            for prompt in admitted.prompts
        ]
        sequences = [piece for pieces in inputs for piece in pieces]
        with self._runner.running(sequences):
            for _ in sequences:
                if (await done.get()).failed:
                    raise failure()

        stated = (body.use_activation, body.normalize, self._normalizes)
        data, normalizes = [], next(flag for flag in stated if flag is not None)
        for index, pieces in enumerate(inputs):
            vector = _pool(pieces, normalizes).astype("<f4")
            as_text = body.encoding_format == "base64"
            encoded = base64.b64encode(vector.tobytes()).decode() if as_text else vector.tolist()
            data.append({"index": index, "object": "embedding", "embedding": encoded})
        tokens = sum(map(len, admitted.prompts))
        answer = {
            "id": f"embd-{request_id}",
            "object": "list",
            "created": int(time.time()),
            "model": admitted.name,
            "data": data,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }
        return json_response(answer, 200, [("x-request-id", request_id)])


def _pool(pieces: list[Sequence], normalizes: bool) -> np.ndarray:
    def scaled(vectors: np.ndarray) -> np.ndarray:
        lengths = np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
        return vectors / lengths if normalizes else vectors

    vectors = scaled(np.array([piece.embedding for piece in pieces]))
    return scaled(np.average(vectors, 0, [len(piece.prompt) for piece in pieces]))
