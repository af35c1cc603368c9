"""Following an InferencePool and its Pods on the API server.

Each is listed, and then watched from the list's version. After any fault, including 410 Gone, it is
listed again, so no deletion is missed. The workers stay as they were until a list has succeeded.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any

from lightkube import ApiError, AsyncClient, KubeConfig
from lightkube.generic_resource import create_namespaced_resource
from lightkube.resources.core_v1 import Pod

from kvatlas.fleet.kubernetes.pods import PodFacts, PodWorkers, workers_of
from kvatlas.fleet.settings import PodSource
from kvatlas.warn_once import WarnOnce
from kvatlas.web.server import StartupError

RELIST_SECONDS = 120.0
"""A watch whose connection has silently died is given up after at most this long."""

_RETRY_SECONDS = 1.0
_FIRST_LIST_SECONDS = 10.0
_PAGE_SIZE = 100
_GONE = 410
_log = logging.getLogger(__name__)
_InferencePool = create_namespaced_resource(
    "inference.networking.k8s.io", "v1", "InferencePool", "inferencepools"
)


class PodWatch:
    """Calls `on_change` with all workers whenever they have changed."""

    def __init__(self, source: PodSource, on_change: Callable[[PodWorkers], None]) -> None:
        self._source = source
        self._on_change = on_change
        self._warnings = {name: WarnOnce(_log) for name in ("pool", "pods", "content")}
        self._workers = PodWorkers([])
        self._selection: tuple[Mapping[str, str], Sequence[int]] | None = None
        self._pods_task: asyncio.Task[None] | None = None
        self._has_looked = asyncio.Event()
        self._refusal: str | None = None

    @property
    def problems(self) -> list[str]:
        return [one.problem for one in self._warnings.values() if one.problem is not None]

    @contextlib.asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """Raise StartupError if there is no configuration, or if the pool must not be served."""
        source = self._source
        try:
            await self._new_client().close()
        except Exception as error:
            message = f"cannot read the Kubernetes configuration: {_describe(error)}"
            raise StartupError(f"{message}; outside a cluster, pass --kubeconfig") from None
        pool_task = None
        if source.pool is None:
            self._select(source.labels, source.ports)
        else:
            query = {"fields": {"metadata.name": source.pool}}
            following = self._follow("pool", _InferencePool, query, dict, self._pool_changed)
            pool_task = asyncio.create_task(following)
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_looked.wait(), _FIRST_LIST_SECONDS)
            if self._refusal is not None:
                raise StartupError(self._refusal)
            yield
        finally:
            tasks = [task for task in (pool_task, self._pods_task) if task is not None]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _pool_changed(self, pools: list[dict[str, Any]]) -> None:
        name = f"the InferencePool {self._source.pool}"
        self._refusal = None
        if not pools:
            self._select_nothing(f"{name} does not exist")
            return
        spec = pools[0]["spec"]
        fails_open = spec.get("endpointPickerRef", {}).get("failureMode") == "FailOpen"
        if fails_open and self._source.must_fail_closed:
            self._refusal = (
                f"{name} says FailOpen, so requests would reach workers without a key check or a "
                "salt whenever the picker is down; set its failureMode to FailClose"
            )
            self._select_nothing(self._refusal)
            return
        ports = [port["number"] for port in spec["targetPorts"]]
        self._select(spec["selector"]["matchLabels"], ports)

    def _select(self, labels: Mapping[str, str], ports: Sequence[int]) -> None:
        if self._selection == (labels, ports):
            return
        self._stop_following_pods()
        self._selection = labels, ports

        def pods_changed(pods: list[PodFacts]) -> None:
            workers = workers_of(pods, ports, self._source.options)
            wanted = ",".join(map("=".join, labels.items()))
            self._publish(workers, None if workers.specs else f"no Pod with {wanted} is ready")

        following = self._follow("pods", Pod, {"labels": dict(labels)}, PodFacts.of, pods_changed)
        self._pods_task = asyncio.create_task(following)

    def _select_nothing(self, problem: str) -> None:
        self._stop_following_pods()
        self._publish(PodWorkers([]), problem)

    def _stop_following_pods(self) -> None:
        self._selection = None
        self._warnings["pods"].reset()
        if self._pods_task is not None:
            self._pods_task.cancel()

    def _publish(self, workers: PodWorkers, problem: str | None) -> None:
        self._has_looked.set()
        if problem is None:
            self._warnings["content"].reset()
        else:
            self._warnings["content"].warn(problem)
        if workers != self._workers:
            self._on_change(workers)
            self._workers = workers

    async def _follow(
        self,
        what: str,
        resource: Any,
        query: dict[str, Any],
        summarize: Callable[[Any], Any],
        on_change: Callable[[list[Any]], None],
    ) -> None:
        """Call `on_change` with the summary of each object, leaving out those that have none."""
        while True:
            try:
                # A new client reads the configuration again, which may hold a new token.
                client = self._new_client()
                try:
                    async for summaries in _changes(client, resource, query, summarize):
                        self._warnings[what].reset()
                        on_change(summaries)
                finally:
                    await client.close()
            except Exception as error:
                self._has_looked.set()
                problem = f"cannot follow the {what} in Kubernetes: {_describe(error)}"
                self._warnings[what].warn(f"keeping the workers as they were: {problem}")
                await asyncio.sleep(_RETRY_SECONDS)

    def _new_client(self) -> AsyncClient:
        path = self._source.kubeconfig
        config = KubeConfig.from_env() if path is None else KubeConfig.from_file(path)
        return AsyncClient(config, namespace=self._source.namespace)


async def _changes(
    client: AsyncClient, resource: Any, query: dict[str, Any], summarize: Callable[[Any], Any]
) -> AsyncIterator[list[Any]]:
    """Yield the summaries of all objects after each change. End when they must be listed anew."""
    deadline = asyncio.get_running_loop().time() + RELIST_SECONDS
    listing = client.list(resource, chunk_size=_PAGE_SIZE, **query)
    summaries = {one.metadata.uid: summarize(one) async for one in listing}
    yield list(filter(None, summaries.values()))
    events: Any = client.watch(resource, resource_version=listing.resourceVersion, **query)
    async with contextlib.aclosing(events):
        while True:
            try:
                async with asyncio.timeout_at(deadline):
                    kind, changed = await anext(events)
            except TimeoutError:
                return
            except ApiError as error:
                if error.status.code != _GONE:
                    raise
                await asyncio.sleep(_RETRY_SECONDS / 10)
                return
            summary = None if kind == "DELETED" else summarize(changed)
            if summary != summaries.get(changed.metadata.uid):
                summaries[changed.metadata.uid] = summary
                yield list(filter(None, summaries.values()))


def _describe(error: Exception) -> str:
    """Return an error's first line, since a YAML error goes on to quote the file and its token."""
    return str(error).partition("\n")[0] or type(error).__name__
