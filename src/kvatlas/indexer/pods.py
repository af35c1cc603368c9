"""Registering the engines that connect to one socket, by their topics."""

import contextlib
from collections.abc import Iterator

from msgspec.structs import replace

from kvatlas._native import xxh3
from kvatlas.feeds.endpoint import Endpoint
from kvatlas.feeds.topic_demux import PodSubscription, TopicDemux
from kvatlas.indexer.registry import Registry
from kvatlas.indexer.schema import Register, Unregister
from kvatlas.web.http import HttpError

MAX_PODS, MAX_MODELS = 4096, 4


@contextlib.contextmanager
def admitting_pods(registry: Registry, endpoint: Endpoint, like: Register) -> Iterator[None]:
    """`like` gives all but their names. A pod leaves with its connection. Raises OSError."""
    board = TopicDemux.at(endpoint)

    def admit(pod: str, model: str) -> None:
        if len(board.lines) >= MAX_PODS or len(board.lines.get(pod, ())) >= MAX_MODELS:
            board.warn(f"there may be only {MAX_PODS} pods, with {MAX_MODELS} models each")
            return
        if not pod or not model:
            return
        number = xxh3(pod.encode(), 0) >> 11  # JSON's readers keep 53 bits
        request = replace(like, instance_id=number, model_name=model, pod_name=pod)
        with contextlib.suppress(HttpError):
            request = replace(
                request, block_size=registry.group(model, like.routing_group).block_size
            )
        try:
            line = registry.register(request).subscriber
        except HttpError as error:
            board.warn(f"cannot follow the pod {pod!r}: {error.message}")
        else:
            assert isinstance(line, PodSubscription)
            line.on_break = lambda: registry.unregister(
                Unregister(number, model, like.routing_group)
            )

    board.on_stranger = admit
    try:
        yield
    finally:
        board.on_stranger = None
        board.close_if_idle()
