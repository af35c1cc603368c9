"""This module registers the engines that connect to the socket of `--listen`, by their topics."""

import contextlib
from collections.abc import Iterator

from msgspec.structs import replace

from kvatlas._native import xxh3
from kvatlas.feeds.endpoint import Endpoint
from kvatlas.feeds.topic_demux import PodSubscription, TopicDemux
from kvatlas.indexer.registry import WorkerRegistry
from kvatlas.indexer.schema import Register, Unregister
from kvatlas.web.http import HttpError

MAX_PODS = 4096
MAX_MODELS_PER_POD = 4


@contextlib.contextmanager
def registering_pods(
    registry: WorkerRegistry, endpoint: Endpoint, template: Register
) -> Iterator[None]:
    """Bind the endpoint, and register each pod that publishes with a topic `kv@POD@MODEL`.

    `template` gives the fields that a topic does not. A pod is unregistered when its connection
    breaks. Raises OSError if the endpoint cannot be bound.
    """
    demux = TopicDemux.at(endpoint)

    def register_pod(pod: str, model: str) -> None:
        if (
            len(demux.subscriptions) >= MAX_PODS
            or len(demux.subscriptions.get(pod, ())) >= MAX_MODELS_PER_POD
        ):
            demux.warn(f"the limit is {MAX_PODS} pods, with {MAX_MODELS_PER_POD} models each")
            return
        if not pod or not model:
            return
        instance_id = xxh3(pod.encode(), 0) >> 11  # Many JSON parsers keep only 53 bits.
        request = replace(template, instance_id=instance_id, model_name=model, pod_name=pod)
        # If the routing group exists already, the pod must be registered with its block size.
        with contextlib.suppress(HttpError):
            group = registry.group(model, template.routing_group)
            request = replace(request, block_size=group.block_size)
        try:
            subscription = registry.register(request).subscription
        except HttpError as error:
            demux.warn(f"cannot follow the pod {pod!r}: {error.message}")
        else:
            assert isinstance(subscription, PodSubscription)
            unregistration = Unregister(instance_id, model, template.routing_group)
            subscription.on_break = lambda: registry.unregister(unregistration)

    demux.on_unknown_pod = register_pod
    try:
        yield
    finally:
        demux.on_unknown_pod = None
        demux.close_if_idle()
