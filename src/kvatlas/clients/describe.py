"""Asking a server which engine it is, how many ranks it has, and where its KV events are."""

from typing import NamedTuple

from kvatlas.clients.engine import EngineClient, EngineError
from kvatlas.engines import DEFAULT_ENGINE, ENGINES
from kvatlas.engines.adapter import EngineAdapter, EngineInfo, ServerPages

_FURTHER_PAGE_SECONDS = 30.0
"""When vLLM is first asked for its configuration, it lists all its installed packages."""


class ServerDescription(NamedTuple):
    engine: EngineAdapter
    info: EngineInfo
    failure: EngineError | None
    """The error of a page that failed. `info` may then be incomplete, so ask again later.

    A page that the server does not have is no failure. A page that needs an API key is a failure,
    except for the metrics, which operators often restrict separately.
    """


async def describe_server(client: EngineClient, engine: EngineAdapter | None) -> ServerDescription:
    """Describe a server. If `engine` is None, each adapter is asked whether it recognizes it."""
    fetcher = _PageFetcher(client)
    if engine is not None:
        return await fetcher.describe(engine)
    # The default comes last, since other engines imitate its pages.
    others = [other for other in ENGINES.values() if other is not DEFAULT_ENGINE]
    engine = DEFAULT_ENGINE
    for candidate in (*others, DEFAULT_ENGINE):
        if candidate.recognizes(await fetcher.pages(candidate)):
            engine = candidate
            break
    # A page that failed may be the very one that would have shown another engine.
    guess = await fetcher.describe(engine)
    return guess._replace(failure=next(iter(fetcher.failures.values()), None))


class _PageFetcher:
    """Fetches each discovery page of one server at most once."""

    def __init__(self, client: EngineClient) -> None:
        self.failures: dict[str, EngineError] = {}
        self._client = client
        self._bodies: dict[str, bytes] = {}
        self._asked: set[str] = set()

    async def describe(self, engine: EngineAdapter) -> ServerDescription:
        pages = await self.pages(engine)
        further_paths = engine.further_paths(pages)
        for path in further_paths:
            await self._fetch(engine, path, _FURTHER_PAGE_SECONDS)
        info = engine.describe(pages)
        paths = (*engine.discovery_paths, *further_paths)
        failures = (self.failures[path] for path in paths if path in self.failures)
        return ServerDescription(engine, info, next(failures, None))

    async def pages(self, engine: EngineAdapter) -> ServerPages:
        for path in engine.discovery_paths:
            if path not in self._asked:
                self._asked.add(path)
                await self._fetch(engine, path)
        return ServerPages(self._client.base_url, self._bodies)

    async def _fetch(self, engine: EngineAdapter, path: str, seconds: float | None = None) -> None:
        former_path = engine.former_paths.get(path)
        try:
            body = await self._client.page(path, seconds)
            if body is None and former_path is not None:
                body = await self._client.page(former_path)
        except EngineError as error:
            restricted_metrics = error.status == 401 and path == engine.metrics.path
            if not restricted_metrics:
                self.failures[path] = error
        else:
            if body is not None:
                self._bodies[path] = body
