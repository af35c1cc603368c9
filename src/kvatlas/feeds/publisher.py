"""`Publisher` sends KV events over ZMQ and replays recent batches, as vLLM does."""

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
from kvatlas.feeds.sockets import END_OF_REPLAY

_Count = Annotated[int, Meta(ge=0, lt=1 << 31)]


class EventsConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """This is vLLM's `--kv-events-config`, except that it is on by default and uses free ports."""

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
    """This numbers and sends batches of events. Use `publishing` to make a publisher."""

    def __init__(self, socket: "zmq.Socket[bytes]", config: EventsConfig) -> None:
        self.config = config
        """The endpoints in this configuration have their real hosts and ports."""
        self._socket = socket
        self._topic = config.topic.encode()
        self._buffer: deque[tuple[bytes, bytes]] = deque(maxlen=config.buffer_steps)
        self._next_seq = 0

    def publish(self, events: Sequence[Event]) -> list[bytes]:
        """Send the events as one batch, and return the frames of the message."""
        seq = self._next_seq.to_bytes(8)
        payload = encode_batch(events, time.time())
        frames = [self._topic, seq, payload]
        self._socket.send_multipart(frames)
        self._buffer.append((seq, payload))
        self._next_seq += 1
        return frames

    async def serve_replays(self, socket: zmq.asyncio.Socket) -> None:
        """Answer each request with the buffered batches from the requested number on."""
        while True:
            client, *frames = await socket.recv_multipart()
            if len(frames) == 2 and len(frames[1]) == 8:
                # The numbers are big-endian, so their bytes compare as the numbers do.
                wanted = [(seq, payload) for seq, payload in self._buffer if seq >= frames[1]]
                for seq, payload in wanted:
                    await socket.send_multipart([client, b"", self._topic, seq, payload])
                await socket.send_multipart([client, b"", b"", END_OF_REPLAY, b""])


@contextlib.asynccontextmanager
async def publishing(config: EventsConfig, host: str) -> AsyncIterator[Publisher]:
    """Open a publisher's sockets, and serve replays until the block ends.

    `*` in an endpoint stands for `host`. An endpoint that cannot be opened raises OSError.
    """
    context = zmq.Context()
    replay = None
    tasks = []
    try:
        live = context.socket(zmq.PUB)
        live.sndhwm = config.hwm
        # As with vLLM, a definite host and port mean that the subscriber listens.
        binds = not config.endpoint.startswith("tcp://") or _has_wildcard(config.endpoint)
        address = open_socket(live, config.endpoint, host, binds=binds)
        config = structs.replace(config, endpoint=address)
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


def _has_wildcard(endpoint: str) -> bool:
    return "*" in endpoint or "::" in endpoint or endpoint.endswith(":0")


def open_socket(
    socket: "zmq.Socket[bytes] | zmq.asyncio.Socket", endpoint: str, host: str, *, binds: bool
) -> str:
    """Bind or connect a socket, and return the resolved address. A failure raises OSError."""
    if host == "localhost":
        host = "127.0.0.1"
    elif ":" in host:
        host = f"[{host}]"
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
