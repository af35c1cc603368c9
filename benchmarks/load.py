"""A client that sends many chats at once with little CPU time, and checks each answer."""

import asyncio
import json
import random
from collections import Counter
from collections.abc import Iterable, Iterator
from pydoc_data.topics import topics

from benchmarks.server import WrongAnswerError
from kvatlas.clients.credentials import ANONYMOUS
from kvatlas.clients.upstream import ConnectionPool, UpstreamConnection

_LINES = [line.strip() for text in topics.values() for line in text.splitlines() if line.strip()]
_PATH = "/v1/chat/completions"
_JSON = {"content-type": "application/json"}
_TIMEOUT_SECONDS = 120


def prose(rng: random.Random, size: int) -> str:
    """Return `size` characters from Python's documentation, with a unique start."""
    text = f"{rng.random()} "
    while len(text) < size:
        text += " ".join(rng.choices(_LINES, k=max(size // 500, 1))) + "\n"
    return text[:size]


def chat_body(text: str, chunks: int, system: str | None = None) -> bytes:
    """Return a streamed chat that a mock worker answers with so many chunks."""
    messages = [{"role": "user", "content": text}]
    if system is not None:
        messages.insert(0, {"role": "system", "content": system})
    body = {"model": "m", "messages": messages, "stream": True, "max_tokens": chunks}
    return json.dumps(body).encode()


class Client:
    """Sends chats to one router, and keeps its connections open between them."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._pool = ConnectionPool(url, ANONYMOUS, _TIMEOUT_SECONDS)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.close()

    async def send(self, body: bytes) -> int:
        """Return the status, which must be 429, or else 200 with the whole answer."""
        with await self._pool.send("POST", _PATH, _JSON, body) as response:
            answer = await response.read()
            status = response.status
        max_tokens = int(body[body.rindex(b" ") : -1])  # It is the last field of the body.
        is_whole = answer.count(b" word") == max_tokens and b"[DONE]" in answer
        if status != 429 and not (status == 200 and is_whole):
            raise WrongAnswerError(f"{self._url} answered {status}: {answer[-300:]!r}")
        return status

    async def open_stream(self, body: bytes) -> UpstreamConnection:
        """Return a response once its first token has come. The caller closes it."""
        response = await self._pool.send("POST", _PATH, _JSON, body)
        if response.status != 200 or b" word" not in await response.read_some():
            raise WrongAnswerError(f"{self._url} answered {response.status}, and sent no token")
        return response

    async def send_all(self, bodies: Iterable[bytes], connections: int) -> Counter[int]:
        """Send the bodies, so many at a time, and count the statuses."""
        statuses = Counter[int]()

        async def send_in_turn(shared: Iterator[bytes]) -> None:
            for body in shared:
                status = await self.send(body)
                statuses[status] += 1

        shared = iter(bodies)
        await asyncio.gather(*(send_in_turn(shared) for _ in range(connections)))
        return statuses
