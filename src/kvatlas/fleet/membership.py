"""Which workers belong to the fleet, according to flags, a file, DNS, Pods and the admin API."""

import asyncio
import contextlib
import logging
import operator
import re
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from kvatlas.feeds.endpoint import redact
from kvatlas.fleet.fleet import Fleet
from kvatlas.fleet.settings import FleetSettings, WorkerSpec
from kvatlas.warn_once import WarnOnce
from kvatlas.web.http import HttpError
from kvatlas.web.server import StartupError
from kvatlas.web.text import read_text

if TYPE_CHECKING:
    from kvatlas.fleet.kubernetes.pods import PodWorkers
    from kvatlas.fleet.kubernetes.watch import PodWatch

MAX_WORKERS = 1024

_NAMED_WORKERS = 3
_FROM_FLAGS = "--worker"
_FROM_FILE = "--workers-file"
_FROM_PODS = "Kubernetes"
_FROM_API = "the admin API"
_log = logging.getLogger(__name__)
_COMMENT = re.compile(r"(^|\s)#.*")
_NO_SUCH_NAME = (socket.EAI_NONAME, socket.EAI_NODATA)
_ReadSource = Callable[[], Awaitable[list[WorkerSpec]]]
_parse_spec = lru_cache(maxsize=2 * MAX_WORKERS)(WorkerSpec.parse)
"""The file and DNS are read every second, and nearly always name the same workers."""


class Membership:
    """Merges the sources of workers. A worker that several name has the options of the first."""

    def __init__(self, fleet: Fleet, settings: FleetSettings) -> None:
        self._fleet = fleet
        self._poll_seconds = settings.poll_seconds
        self._watched: dict[str, _ReadSource] = {}
        if settings.workers_file is not None:
            self._watched[_FROM_FILE] = partial(
                asyncio.to_thread, read_workers, settings.workers_file
            )
        for text in settings.workers_dns:
            self._watched[f"--workers-dns {WorkerSpec.parse(text).url}"] = partial(resolve, text)
        self._warnings = {source: WarnOnce(_log) for source in self._watched}
        self._pod_watch: PodWatch | None = None
        if settings.pods is not None:
            from kvatlas.fleet.kubernetes import watch  # It needs an extra.

            self._pod_watch = watch.PodWatch(settings.pods, self._pods_changed)
        self._specs: dict[str, list[WorkerSpec]] = {
            _FROM_FLAGS: list(settings.workers),
            **{source: [] for source in self._watched},
            _FROM_PODS: [],
            _FROM_API: [],
        }
        self._sources: dict[str, str] = {}
        """For each base URL, this has the first source that names it."""

    @property
    def problems(self) -> list[str]:
        """What is wrong with the sources that are empty or cannot be read."""
        problems = [one.problem for one in self._warnings.values() if one.problem is not None]
        return problems + (self._pod_watch.problems if self._pod_watch else [])

    @contextlib.asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """Follow the sources. Raise StartupError if the file or the pool is bad from the start."""
        self._set(_FROM_FLAGS, self._specs[_FROM_FLAGS])
        for source in self._watched:
            specs = await self._read(source)
            if specs is not None:
                self._set(source, specs)
            elif source == _FROM_FILE:
                raise StartupError(self._warnings[source].problem)
        tasks = [asyncio.create_task(self._watch(source)) for source in self._watched]
        try:
            async with self._pod_watch.watching() if self._pod_watch else contextlib.nullcontext():
                yield
        finally:
            for task in tasks:
                task.cancel()

    def source_of(self, base_url: str) -> str | None:
        return self._sources.get(base_url)

    def add(self, spec: WorkerSpec) -> None:
        """Add a worker, or change its options. Raise HttpError if that is not possible."""
        source = self._editable_source(spec.base_url) or _FROM_API
        if len(self._fleet.workers) >= MAX_WORKERS:
            raise HttpError(409, f"a gateway can have at most {MAX_WORKERS} workers")
        self._set(source, [*self._without(source, spec.base_url), spec])

    def remove(self, base_url: str) -> None:
        """Remove a worker. Raise HttpError if that is not possible."""
        if self._editable_source(base_url) is None:
            raise self.no_such_worker(base_url)
        for source in _FROM_FLAGS, _FROM_API:
            self._set(source, self._without(source, base_url))

    def no_such_worker(self, url: str) -> HttpError:
        """Return the 404 for a URL that is no worker's. It names the most similar known URLs."""
        url = redact(url[:200])
        known = list(self._fleet.workers)
        similar = sorted(known, key=lambda one: -sum(map(operator.eq, one, url)))
        named = ", ".join(similar[:_NAMED_WORKERS]) or "none"
        if len(known) > _NAMED_WORKERS:
            named += f" and {len(known) - _NAMED_WORKERS} more"
        return HttpError(404, f"there is no worker {url}; the gateway has {named}")

    def _names(self, source: str, base_url: str) -> bool:
        return any(spec.base_url == base_url for spec in self._specs[source])

    def _without(self, source: str, base_url: str) -> list[WorkerSpec]:
        return [spec for spec in self._specs[source] if spec.base_url != base_url]

    def _editable_source(self, base_url: str) -> str | None:
        """Return a worker's source. Raise HttpError if that source would undo an edit."""
        for source in (*self._watched, _FROM_PODS):
            if self._names(source, base_url):
                raise HttpError(409, f"{base_url} comes from {source}; change it there")
        return self.source_of(base_url)

    def _set(self, source: str, specs: Sequence[WorkerSpec]) -> None:
        self._specs[source] = list(specs)
        merged: dict[str, WorkerSpec] = {}
        self._sources = {}
        for name, listed in self._specs.items():
            for spec in listed:
                merged.setdefault(spec.base_url, spec)
                self._sources.setdefault(spec.base_url, name)
        for worker in self._fleet.workers.values():
            if worker.base_url not in merged:
                _log.info("worker %s has left %s", worker.url, source)
        self._fleet.set_workers(list(merged.values()))

    def _pods_changed(self, workers: "PodWorkers") -> None:
        if len(workers.specs) > MAX_WORKERS:
            raise ValueError(f"the Pods are over {MAX_WORKERS} workers")
        self._set(_FROM_PODS, workers.specs)
        for url in workers.terminating & self._fleet.workers.keys():
            self._fleet.workers[url].cordon(True)

    async def _watch(self, source: str) -> None:
        """Apply a change once it has been read twice, since a file may be caught half written."""
        previous = None
        while True:
            await asyncio.sleep(self._poll_seconds / 2)
            specs = await self._read(source)
            if specs is not None and specs == previous and specs != self._specs[source]:
                self._set(source, specs)
            previous = specs

    async def _read(self, source: str) -> list[WorkerSpec] | None:
        """Return a source's workers, or None if it cannot be read."""
        warning = self._warnings[source]
        try:
            specs = await self._watched[source]()
            if len(specs) > MAX_WORKERS:
                raise ValueError(f"{source} names over {MAX_WORKERS} workers")
        except ValueError as error:
            consequence = "keeping the workers as they were: " if self._specs[source] else ""
            warning.warn(f"{consequence}{error}")
            return None
        if specs:
            warning.reset()
        else:
            warning.warn(f"{source} names no worker")
        return specs


def read_workers(path: Path) -> list[WorkerSpec]:
    """Read a file with one worker on each line, as for `--worker`, or raise ValueError."""
    specs: dict[str, WorkerSpec] = {}
    location = str(path)
    try:
        for number, line in enumerate(read_text(path).split("\n"), 1):
            location = f"{path}, line {number}"
            if text := _COMMENT.sub("", line).strip():
                spec = _parse_spec(text)
                if specs.setdefault(spec.base_url, spec) != spec:
                    raise ValueError(f"{spec.url} is named twice, with other options")
    except ValueError as error:
        raise ValueError(f"{location}: {error}") from None
    return list(specs.values())


async def resolve(text: str) -> list[WorkerSpec]:
    """Return a worker for each address of the host in `text`. Raise ValueError if DNS fails.

    The address takes the host name's place in the options too.
    """
    name = urlsplit(WorkerSpec.parse(text).url).hostname or ""
    try:
        found = await asyncio.to_thread(socket.getaddrinfo, name, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        if isinstance(error, socket.gaierror) and error.errno in _NO_SUCH_NAME:
            _check_that_sockets_open(name)
            return []  # A headless service without a ready pod has no name.
        raise ValueError(f"cannot resolve {name}: {error}") from None
    # A pod with both an IPv4 and an IPv6 address is still one worker.
    ipv4 = {str(address[0]) for family, *_, address in found if family == socket.AF_INET}
    hosts = ipv4 or {f"[{address[0]}]" for *_, address in found}
    host_name = re.compile(rf"(?<=://){re.escape(name)}(?![\w.-])", re.IGNORECASE)
    specs = (_parse_spec(host_name.sub(host, text)) for host in sorted(hosts))
    return [replace(spec, server_name=name) for spec in specs]


def _check_that_sockets_open(name: str) -> None:
    """Raise ValueError without file descriptors, since the resolver may then say "no such name"."""
    try:
        socket.socket().close()
    except OSError as error:
        raise ValueError(f"cannot resolve {name}: {error}") from None
