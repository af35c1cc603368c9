"""Which workers there are: by the flags, a watched file, DNS and the admin API together."""

import asyncio
import contextlib
import logging
import re
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from kvatlas.gateway.fleet import Fleet
from kvatlas.gateway.settings import GatewaySettings, WorkerSpec
from kvatlas.web.http import HttpError
from kvatlas.web.server import StartupError
from kvatlas.web.text import read_text

MAX_WORKERS = 1024
FLAGS, API = "--worker", "the admin API"

_log = logging.getLogger(__name__)
_COMMENT = re.compile(r"(^|\s)#.*")
_NO_SUCH_NAME = (socket.EAI_NONAME, socket.EAI_NODATA)
_Read = Callable[[], Awaitable[list[WorkerSpec]]]


class Membership:
    """A worker that several sources name has the options of the first."""

    def __init__(self, fleet: Fleet, settings: GatewaySettings) -> None:
        self.problems: dict[str, str] = {}
        """Of the sources that are empty, or cannot be read and stay as they were."""
        self._fleet, self._settings = fleet, settings
        self._readers: dict[str, _Read] = {}
        if settings.workers_file is not None:
            self._readers["--workers-file"] = partial(
                asyncio.to_thread, read_workers, settings.workers_file
            )
        for text in settings.workers_dns:
            self._readers[f"--workers-dns {WorkerSpec.parse(text).url}"] = partial(resolve, text)
        self._sources = {
            FLAGS: list(settings.workers),
            **{name: [] for name in self._readers},
            API: [],
        }

    @contextlib.asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """Raises StartupError for a file that is bad from the start."""
        self._set(FLAGS, self._sources[FLAGS])
        for name, read in self._readers.items():
            if (specs := await self._read(name, read)) is not None:
                self._set(name, specs)
            elif name == "--workers-file":
                raise StartupError(self.problems[name])
        tasks = [asyncio.create_task(self._watch(*reader)) for reader in self._readers.items()]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()

    def source_of(self, base_url: str) -> str | None:
        listed = self._sources.items()
        return next(
            (name for name, specs in listed if any(s.base_url == base_url for s in specs)), None
        )

    def add(self, spec: WorkerSpec) -> None:
        """Or change its options. Raises HttpError."""
        source = self._editable(spec.base_url) or API
        if len(self._fleet.workers) >= MAX_WORKERS:
            raise HttpError(409, f"a gateway can have at most {MAX_WORKERS} workers")
        self._set(
            source, [*(s for s in self._sources[source] if s.base_url != spec.base_url), spec]
        )

    def remove(self, base_url: str) -> None:
        """Raises HttpError."""
        if self._editable(base_url) is None:
            raise HttpError(404, f"there is no worker {base_url}")
        for source in FLAGS, API:
            self._set(source, [spec for spec in self._sources[source] if spec.base_url != base_url])

    def _editable(self, base_url: str) -> str | None:
        for name in self._readers:
            if any(spec.base_url == base_url for spec in self._sources[name]):
                raise HttpError(409, f"{base_url} comes from {name}; change it there")
        return self.source_of(base_url)

    def _set(self, source: str, specs: Sequence[WorkerSpec]) -> None:
        self._sources[source], merged = list(specs), dict[str, WorkerSpec]()
        for spec in (spec for listed in self._sources.values() for spec in listed):
            merged.setdefault(spec.base_url, spec)
        for worker in self._fleet.workers:
            if worker.base_url not in merged:
                _log.info("worker %s has left %s", worker.url, source)
        self._fleet.become([*merged.values()])

    async def _watch(self, name: str, read: _Read) -> None:
        """A change counts once it is read twice, since a file may be caught half written."""
        before = None
        while True:
            await asyncio.sleep(self._settings.poll_seconds / 2)
            specs = await self._read(name, read)
            if specs is not None and specs == before and specs != self._sources[name]:
                self._set(name, specs)
            before = specs

    async def _read(self, name: str, read: _Read) -> list[WorkerSpec] | None:
        try:
            if len(specs := await read()) > MAX_WORKERS:
                raise ValueError(f"{name} names over {MAX_WORKERS} workers")
        except ValueError as error:
            self._note(
                name, str(error), "keeping the workers as they were: " * bool(self._sources[name])
            )
            return None
        if specs:
            self.problems.pop(name, None)
        else:
            self._note(name, f"{name} names no worker")
        return specs

    def _note(self, name: str, problem: str, consequence: str = "") -> None:
        if self.problems.get(name) != problem:
            _log.warning("%s%s", consequence, problem)
        self.problems[name] = problem


def read_workers(path: Path) -> list[WorkerSpec]:
    """One on each line, as for --worker. Raises ValueError."""
    specs, where = dict[str, WorkerSpec](), str(path)
    try:
        for number, line in enumerate(read_text(path).split("\n"), 1):
            where = f"{path}, line {number}"
            if line := _COMMENT.sub("", line).strip():
                spec = WorkerSpec.parse(line)
                if specs.setdefault(spec.base_url, spec) != spec:
                    raise ValueError(f"{spec.url} is named twice, with other options")
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None
    return list(specs.values())


async def resolve(text: str) -> list[WorkerSpec]:
    """Each address takes the name's place, in the options too. Raises ValueError."""
    name = urlsplit(WorkerSpec.parse(text).url).hostname or ""
    try:
        found = await asyncio.to_thread(socket.getaddrinfo, name, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        if isinstance(error, socket.gaierror) and error.errno in _NO_SUCH_NAME:
            return []  # as for a headless service with no ready pod
        raise ValueError(f"cannot resolve {name}: {error}") from None
    # A pod with an address of each kind is still one worker.
    hosts = {str(one[4][0]) for one in found if one[0] == socket.AF_INET} or {
        f"[{one[4][0]}]" for one in found
    }
    place = re.compile(rf"(?<=://){re.escape(name)}(?![\w.-])", re.IGNORECASE)
    return [
        replace(WorkerSpec.parse(place.sub(host, text)), server_name=name) for host in sorted(hosts)
    ]
