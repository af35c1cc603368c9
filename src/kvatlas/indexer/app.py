"""This module has the indexer's HTTP routes, and starts and stops the indexer."""

import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import TypeVar
from urllib.parse import parse_qsl

from kvatlas.clients.credentials import Credentials
from kvatlas.feeds.endpoint import Endpoint, Side
from kvatlas.index.journal.dump import dump_pieces
from kvatlas.indexer import schema
from kvatlas.indexer.access_log import AccessLog
from kvatlas.indexer.answers import dump_sections, workers_answer
from kvatlas.indexer.metrics import IndexerMetrics
from kvatlas.indexer.peers import start_from_peers
from kvatlas.indexer.pods import registering_pods
from kvatlas.indexer.registry import WorkerRegistry
from kvatlas.indexer.settings import IndexerSettings
from kvatlas.keys.dynamo import hash_chain
from kvatlas.web.admin_auth import TokenProtectedApp
from kvatlas.web.http import JSON, Answer, HttpError, Request, Response, find_route, json_response
from kvatlas.web.metrics import metrics_response
from kvatlas.web.recover import Dumper
from kvatlas.web.server import StartupError, listening

_log = logging.getLogger(__name__)
_OK = {"status": "ok"}
_TEXT = [("content-type", "text/plain; charset=utf-8")]
_Body = TypeVar("_Body", schema.Register, schema.Unregister, schema.QueryByHash)


class Indexer:
    """This is the HTTP application of `kvatlas index`."""

    max_body_bytes = schema.MAX_BODY_BYTES

    def __init__(
        self, registry: WorkerRegistry, peers: Sequence[str], access_log: AccessLog | None
    ) -> None:
        self._registry = registry
        self._access_log = access_log
        self._peers = dict.fromkeys(peers)
        self._metrics = IndexerMetrics(registry)
        self._dumper = Dumper()
        self._logged_model = "-"
        """The current request names this model. Handlers set it for the access log."""
        self._routes: dict[str, tuple[str, Callable[[Request], Answer]]] = {
            "/query": ("POST", self._query),
            "/query_by_hash": ("POST", self._query_by_hash),
            "/register": ("POST", self._register),
            "/unregister": ("POST", self._unregister),
            "/workers": ("GET", self._workers),
            "/dump": ("GET", self._dump),
            "/register_peer": ("POST", self._register_peer),
            "/deregister_peer": ("POST", self._deregister_peer),
            "/peers": ("GET", lambda _: json_response(list(self._peers))),
            "/reopen_logs": ("POST", self._reopen_logs),
            "/health": ("GET", lambda _: Response()),
            "/metrics": ("GET", lambda _: metrics_response(self._metrics.registry)),
        }

    def handle(self, request: Request) -> Answer:
        started = time.perf_counter()
        handler = None
        self._logged_model = "-"
        try:
            handler = find_route(self._routes, request)
            answer = handler(request)
        except HttpError as error:
            answer = self.refuse(error)
        status = answer.status if isinstance(answer, Response) else 200
        seconds = time.perf_counter() - started
        if handler is not None:
            self._metrics.observe(request.path, request.method, status, seconds)
        if self._access_log is not None:
            self._access_log.write(request, self._logged_model, status, seconds)
        return answer

    def refuse(self, error: HttpError) -> Response:
        """Return an error as Dynamo does: without a body, in plain text or in JSON."""
        if error.code in ("unknown_route", "method_not_allowed"):
            return Response(error.status, b"", error.headers)
        if error.code == "body_too_large":
            error = schema.RequestBodyError(413, f"Failed to buffer the request body: {error}")
        if isinstance(error, schema.RequestBodyError):
            return Response(error.status, error.message.encode(), _TEXT)
        return json_response({"error": error.message}, error.status)

    def _read(self, request: Request, shape: type[_Body]) -> _Body:
        body = schema.read(request, shape)
        self._logged_model = body.model_name
        return body

    def _query(self, request: Request) -> Response:
        query, prompt = schema.read_query(request, self._registry.takes_wide_tokens)
        self._logged_model = query.model_name
        group = self._registry.group(query.model_name, query.routing_group)
        return Response(200, group.answer(prompt), JSON)

    def _query_by_hash(self, request: Request) -> Response:
        query = self._read(request, schema.QueryByHash)
        hashes = query.hashes()
        group = self._registry.group(query.model_name, query.routing_group)
        return Response(200, group.answer(hash_chain(hashes, group.model)), JSON)

    def _register(self, request: Request) -> Response:
        self._registry.register(self._read(request, schema.Register))
        return json_response(_OK, 201)

    def _unregister(self, request: Request) -> Response:
        self._registry.unregister(self._read(request, schema.Unregister))
        return json_response(_OK)

    def _workers(self, request: Request) -> Response:
        wanted = dict(parse_qsl(request.query))
        model = wanted.get("model_name")
        name = wanted.get("routing_group")
        groups = [
            group
            for group in self._registry
            if model in (None, group.model) and name in (None, group.name)
        ]
        return json_response([instance for group in groups for instance in workers_answer(group)])

    def _dump(self, request: Request) -> Answer:
        return self._dumper.dump(request, dump_pieces(dump_sections(self._registry)))

    def _register_peer(self, request: Request) -> Response:
        self._peers[schema.read(request, schema.Peer).url] = None
        return json_response(_OK, 201)

    def _deregister_peer(self, request: Request) -> Response:
        url = schema.read(request, schema.Peer).url
        if url not in self._peers:
            raise HttpError(404, "peer not found")
        del self._peers[url]
        return json_response(_OK)

    def _reopen_logs(self, _: Request) -> Response:
        if self._access_log is not None:
            try:
                self._access_log.reopen()
            except OSError as error:
                raise HttpError(500, f"cannot reopen the access log: {error.strerror}") from None
        return json_response(_OK)


@contextlib.asynccontextmanager
async def running(settings: IndexerSettings) -> AsyncIterator[str]:
    """Run an indexer, and yield its URL. Raises StartupError if it cannot start."""
    settings.admin_auth.check(settings.host, "the index")
    async with contextlib.AsyncExitStack() as stack:
        access_log = _open_access_log(settings)
        if access_log is not None:
            stack.callback(access_log.close)
        credentials = Credentials(settings.admin_auth.token, settings.ca_file)
        registry = WorkerRegistry(settings.salt_scheme, credentials)
        stack.callback(registry.close)
        for worker in settings.workers:
            try:
                registry.register(worker)
            except HttpError as error:
                raise StartupError(f"worker {worker.instance_id}: {error.message}") from None
        if settings.pods is not None:
            try:
                endpoint = Endpoint.parse(settings.pods.endpoint, Side.BIND)
                stack.enter_context(registering_pods(registry, endpoint, settings.pods))
            except (OSError, ValueError) as error:
                raise StartupError(str(error)) from None
        if settings.peers:
            await start_from_peers(registry, settings.peers)
        indexer = Indexer(registry, settings.peers, access_log)
        app = TokenProtectedApp(indexer, settings.admin_auth)
        url = await stack.enter_async_context(listening(app, settings.host, settings.port))
        _log.info("kvatlas index is listening on %s", url)
        yield url


def _open_access_log(settings: IndexerSettings) -> AccessLog | None:
    path = settings.access_log
    if path is None:
        return None
    try:
        return AccessLog(path, settings.trace_id_header, local_time=settings.access_log_local_time)
    except OSError as error:
        raise StartupError(f"cannot open {path}: {error.strerror}") from None
