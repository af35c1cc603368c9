"""The admin port: the dashboard, the metrics, request records, and editing the list of workers."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import resources
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl

import msgspec

from kvatlas.feeds.endpoint import base_url
from kvatlas.fleet.membership import Membership
from kvatlas.fleet.settings import WorkerSpec
from kvatlas.fleet.worker import Worker
from kvatlas.gateway.coordination.coordinator import Coordinator
from kvatlas.gateway.coordination.interface import TokenizerStatus
from kvatlas.gateway.integrity import IntegrityChecks
from kvatlas.gateway.observability.attention import notices, troubles_of
from kvatlas.gateway.observability.history import FILTERS
from kvatlas.gateway.observability.notes import notes_on
from kvatlas.gateway.replicas.dump import dump_sections
from kvatlas.gateway.settings import GatewaySettings
from kvatlas.index.journal.dump import dump_pieces
from kvatlas.routing.admission.fair_queue import FairQueue
from kvatlas.web.http import BOM, Answer, HttpError, Request, Response, find_route, json_response
from kvatlas.web.metrics import metrics_response
from kvatlas.web.recover import Dumper

if TYPE_CHECKING:  # The Redis client is slow to load.
    from kvatlas.gateway.replicas.sync import ReplicaSync

MAX_LISTED_REQUESTS = 1000

_DASHBOARD = resources.files("kvatlas.gateway") / "dashboard"
_CONTENT_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css"}
_DASHBOARD_FILES = {
    "/" + file.name.removesuffix("index.html"): (file.name, _CONTENT_TYPES[suffix])
    for file in _DASHBOARD.iterdir()
    if (suffix := file.name.rpartition(".")[2]) in _CONTENT_TYPES
}
_DASHBOARD_HEADERS = [
    (
        "content-security-policy",
        "default-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'",
    ),
    ("x-content-type-options", "nosniff"),
    ("cache-control", "no-cache"),
]
_OPEN_PATHS = frozenset(["/health", *_DASHBOARD_FILES])
_REQUEST_FILTERS = ("request_id", "tenant", "worker", "model", "cause", "status", *FILTERS)


class _CordonOrder(msgspec.Struct, forbid_unknown_fields=True):
    url: str
    cordoned: bool = True


def needs_token(path: str) -> bool:
    """Tell whether a path is private. The dashboard's files hold no data, and ask for the token."""
    return path not in _OPEN_PATHS


@dataclass
class AdminApp:
    settings: GatewaySettings
    coordinator: Coordinator
    membership: Membership
    integrity: IntegrityChecks
    replica_sync: "ReplicaSync | None"
    max_body_bytes: int = 64 << 10
    public_url: str | None = None
    """It is set once the public port listens."""

    def __post_init__(self) -> None:
        self._fleet = self.coordinator.fleet
        self._dumper = Dumper()
        registry = self.coordinator.recorder.metrics.registry
        self._routes: dict[str, dict[str, Callable[[Request], Answer]]] = {
            **{
                path: {"GET": partial(_dashboard_file, *file)}
                for path, file in _DASHBOARD_FILES.items()
            },
            "/overview": {"GET": self._overview},
            "/requests": {"GET": self._list_requests},
            "/workers": {
                "GET": lambda request: json_response(self._describe_workers()),
                "POST": self._add_worker,
                "DELETE": self._remove_worker,
            },
            "/workers/cordon": {"POST": self._cordon},
            "/dump": {"GET": self._dump},
            "/metrics": {"GET": lambda request: metrics_response(registry)},
            "/health": {"GET": lambda request: Response()},
        }

    def handle(self, request: Request) -> Answer:
        return find_route(self._routes, request)(request)

    def refuse(self, error: HttpError) -> Response:
        return json_response({"error": error.message}, error.status, error.headers)

    async def _add_worker(self, request: Request) -> Response:
        """Answer once the worker has been polled, so that the caller learns how that went."""
        spec = _read_spec(request)
        self.membership.add(spec)
        worker = self._fleet.workers[spec.url]
        await self._fleet.wait_until_polled([worker])
        return json_response(self._describe(worker), 201)

    def _remove_worker(self, request: Request) -> Response:
        url = dict(parse_qsl(request.query)).get("url") or _read_spec(request).url
        self.membership.remove(base_url(url))
        return json_response({"status": "ok"})

    def _cordon(self, request: Request) -> Response:
        try:
            order = msgspec.json.decode(request.body.removeprefix(BOM), type=_CordonOrder)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            message = f'expected {{"url": ...}}, and "cordoned": false to undo it: {error}'
            raise HttpError(400, message) from None
        url = base_url(order.url.strip())
        for worker in self._fleet.workers.values():
            if worker.base_url == url:
                worker.cordon(order.cordoned)
                return json_response(self._describe(worker))
        raise self.membership.no_such_worker(url)

    def _dump(self, request: Request) -> Answer:
        return self._dumper.dump(request, dump_pieces(dump_sections(self._fleet)))

    def _list_requests(self, request: Request) -> Response:
        wanted = dict(parse_qsl(request.query))
        limit = wanted.pop("limit", "100")
        if not re.fullmatch("[0-9]{1,8}", limit) or not 0 < int(limit) <= MAX_LISTED_REQUESTS:
            raise HttpError(400, f"limit must be from 1 to {MAX_LISTED_REQUESTS}")
        if wanted.keys() - _REQUEST_FILTERS:
            raise HttpError(
                400, f"requests can be chosen by {', '.join(_REQUEST_FILTERS)} and limit"
            )
        records = self.coordinator.recorder.history.latest(int(limit), wanted)
        return json_response(
            [msgspec.structs.asdict(one) | {"notes": notes_on(one)} for one in records]
        )

    def _overview(self, request: Request) -> Response:
        overview = self.coordinator.recorder.history.overview()
        admission = self.coordinator.admission
        in_flight = admission.tenants_in_flight()
        finished = {tenant["name"]: tenant for tenant in overview["tenants"]}
        overview["tenants"] = [
            {
                "name": name,
                "requests": 0,
                **finished.get(name, {}),
                "in_flight": in_flight.get(name, 0),
            }
            for name in {**finished, **in_flight}
        ]
        waiting = FairQueue() if admission.queue is None else admission.queue.waiting
        overview["queue"] = {
            "requests": sum(waiting.by_priority.values()),
            "tokens": round(waiting.tokens),
        }
        overview["public_url"] = self.public_url
        overview["needs_key"] = self.settings.tenants is not None
        sync = self.replica_sync
        overview["policy"] = self.settings.policy
        overview["replicas"] = 1 if sync is None else 1 + len(sync.replicas)
        overview["problems"] = self._problems()
        overview["workers"] = [
            one | {"troubles": troubles_of(one)} for one in self._describe_workers()
        ]
        overview["notices"] = [notice._asdict() for notice in notices(overview)]
        return json_response(overview)

    def _problems(self) -> list[str]:
        problems = self.membership.problems
        for worker in self._fleet.workers.values():
            if worker.is_up and worker.transfer_problem is not None:
                problems.append(f"worker {worker.url}: {worker.transfer_problem}")
        tenants = self.settings.tenants
        if tenants is not None and tenants.problem is not None:
            problems.append(tenants.problem)
        if self.replica_sync is not None and self.replica_sync.problem is not None:
            problems.append(f"no shared state: {self.replica_sync.problem}")
        return problems

    def _describe_workers(self) -> list[dict[str, Any]]:
        tokenizers = self.coordinator.fronts.tokenizer_status()
        return [self._describe(worker, tokenizers) for worker in self._fleet.workers.values()]

    def _describe(
        self, worker: Worker, tokenizers: TokenizerStatus | None = None
    ) -> dict[str, Any]:
        tokenizers = tokenizers or self.coordinator.fronts.tokenizer_status()
        load = self._fleet.load_of(worker)
        transfers = worker.transfers
        description: dict[str, Any] = {
            "url": worker.url,
            "source": self.membership.source_of(worker.base_url),
            "up": worker.is_up,
            "answers_polls": worker.answers_polls,
            "serves_alone": worker.abilities.serves_alone,
            "cordoned": worker.is_cordoned,
            "problem": worker.problem,
            "engine": worker.engine.name,
            "role": transfers.role,
            "peer": None if transfers.peer is None else str(transfers.peer),
            "transfer_problem": worker.transfer_problem,
            "models": [model.id for model in worker.models],
            "local_tokenizer": (worker.base_model, worker.engine.name) in tokenizers.local_models,
            "requests_in_flight": load.requests,
            "other_requests": load.external_requests,
            "load_report_age_seconds": load.report_age_seconds,
            "queued_tokens": load.queued_tokens,
            "integrity": [one._asdict() for one in self.integrity.verdicts(worker)],
            "listeners": [
                {"endpoint": one.address, **one.describe(), "blocks": one.worker.status().blocks}
                for one in worker.subscriptions
            ],
        }
        if self.coordinator.canaries is not None:
            description["isolation"] = self.coordinator.canaries.describe(worker)
        return description


def _dashboard_file(name: str, content_type: str, request: Request) -> Response:
    body = (_DASHBOARD / name).read_bytes()
    headers = [("content-type", f"{content_type}; charset=utf-8"), *_DASHBOARD_HEADERS]
    return Response(200, body, headers)


def _read_spec(request: Request) -> WorkerSpec:
    try:
        options = msgspec.json.decode(request.body.removeprefix(BOM), type=dict[str, str])
        if "url" not in options:
            raise ValueError("there is no url")
        url = options.pop("url")
        return WorkerSpec.parse(",".join([url, *map("=".join, options.items())]))
    except (ValueError, msgspec.DecodeError) as error:
        message = f'expected {{"url": ...}} and options as for --worker: {error}'
        raise HttpError(400, message) from None
