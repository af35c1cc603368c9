"""Publishing events over ZMQ, with replay, as vLLM does."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Literal

import zmq
import zmq.asyncio
from msgspec import Meta, Struct, structs

from kvatlas.events.model import Event
from kvatlas.events.vllm_encoder import encode_batch

_END = [b"", b"", b"\xff" * 8, b""]
_Count = Annotated[int, Meta(ge=0, lt=1 << 31)]


class EventsConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """vLLM's `--kv-events-config`, but on by default, at free ports."""

    enable_kv_cache_events: bool = True
    publisher: Literal["zmq", "null"] = "zmq"
    endpoint: str = "tcp://*:0"
    replay_endpoint: str | None = "tcp://*:0"
    buffer_steps: _Count = 10_000
    hwm: _Count = 100_000
    max_queue_size: _Count = 100_000
    topic: str = ""

    @property
    def enabled(self) -> bool:
        return self.enable_kv_cache_events and self.publisher == "zmq"


class Publisher:
    """Made by `publishing`. `config` has the endpoints as they were resolved."""

    def __init__(self, socket: "zmq.Socket[bytes]", config: EventsConfig) -> None:
        self.config = config
        self._socket, self._topic = socket, config.topic.encode()
        self._buffer: deque[tuple[bytes, bytes]] = deque(maxlen=config.buffer_steps)
        self._next = 0

    def publish(self, events: Sequence[Event]) -> list[bytes]:
        """Returns the message."""
        message = self._next.to_bytes(8), encode_batch(events, time.time())
        self._socket.send_multipart([self._topic, *message])
        self._buffer.append(message)
        self._next += 1
        return [self._topic, *message]

    async def serve_replays(self, socket: zmq.asyncio.Socket) -> None:
        while True:
            client, *frames = await socket.recv_multipart()
            if len(frames) == 2 and len(frames[1]) == 8:
                for seq, payload in [entry for entry in self._buffer if entry[0] >= frames[1]]:
                    await socket.send_multipart([client, b"", self._topic, seq, payload])
                await socket.send_multipart([client, *_END])


@contextlib.asynccontextmanager
async def publishing(config: EventsConfig, host: str) -> AsyncIterator[Publisher]:
    """`*` in an endpoint stands for `host`. Raises OSError if one cannot be opened."""
    context = zmq.Context()
    replay, tasks = None, []
    try:
        live = context.socket(zmq.PUB)
        live.sndhwm = config.hwm
        # As with vLLM, a definite host and port mean that the subscriber listens.
        binds = not config.endpoint.startswith("tcp://") or _is_open(config.endpoint)
        config = structs.replace(
            config, endpoint=open_socket(live, config.endpoint, host, binds=binds)
        )
        if config.replay_endpoint:
            replay = zmq.asyncio.Context.shadow(context.underlying).socket(zmq.ROUTER)
            replay.sndhwm = 2 * config.buffer_steps + 2
            address = open_socket(replay, config.replay_endpoint, host, binds=True)
            config = structs.replace(config, replay_endpoint=address)
        publisher = Publisher(live, config)
        if replay is not None:
            tasks.append(asyncio.create_task(publisher.serve_replays(replay)))
        yield publisher
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if replay is not None:
            replay.close(0)
        context.destroy(linger=200)


def _is_open(endpoint: str) -> bool:
    return "*" in endpoint or "::" in endpoint or endpoint.endswith(":0")


def open_socket(
    socket: "zmq.Socket[bytes] | zmq.asyncio.Socket", endpoint: str, host: str, *, binds: bool
) -> str:
    """Returns the address as it was resolved, or raises OSError."""
    host = "127.0.0.1" if host == "localhost" else f"[{host}]" if ":" in host else host
    address = endpoint.replace("tcp://*:", f"tcp://{host}:")
    socket.ipv6 = "[" in address
    try:
        if not binds:
            socket.connect(address)
            return address
        socket.bind(address)
    except zmq.ZMQError as error:
        raise OSError(
            f"cannot publish events at {address}: {zmq.strerror(error.errno or 0)}"
        ) from None
    return socket.getsockopt_string(zmq.LAST_ENDPOINT).replace("//0.0.0.0:", "//*:")
