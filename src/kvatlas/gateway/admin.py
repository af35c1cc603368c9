"""The admin port: what the gateway knows, for its operator."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl

import msgspec

from kvatlas.feeds.endpoint import base_url
from kvatlas.gateway.canaries import Canaries
from kvatlas.gateway.explaining.history import History
from kvatlas.gateway.fleet import Fleet
from kvatlas.gateway.membership import Membership
from kvatlas.gateway.metrics import GatewayMetrics
from kvatlas.gateway.planner import Planner
from kvatlas.gateway.replicas import dump_sections
from kvatlas.gateway.settings import GatewaySettings, WorkerSpec
from kvatlas.gateway.visitors import Door
from kvatlas.gateway.worker import Worker
from kvatlas.index.journal.dump import dump_pieces
from kvatlas.web.http import BOM, Answer, HttpError, Request, Response, find_route, json_response
from kvatlas.web.metrics import metrics_response
from kvatlas.web.recover import Dumper

if TYPE_CHECKING:
    from kvatlas.gateway.sharing import Sharing

MAX_LISTED = 1000

_PAGES = {
    "/": ("index.html", "text/html"),
    "/dashboard.js": ("dashboard.js", "text/javascript"),
    "/dashboard.css": ("dashboard.css", "text/css"),
}
_PAGE_HEADERS = [
    (
        "content-security-policy",
        "default-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'",
    ),
    ("x-content-type-options", "nosniff"),
    ("cache-control", "no-cache"),
]
_FILTERS = ("request_id", "tenant", "worker", "model", "cause", "status")


def is_private(path: str) -> bool:
    """The dashboard's own files hold no data, and it asks for the token."""
    return path != "/health" and path not in _PAGES


@dataclass
class Admin:
    settings: GatewaySettings
    fleet: Fleet
    membership: Membership
    planner: Planner
    door: Door
    history: History
    metrics: GatewayMetrics
    canaries: Canaries | None
    sharing: "Sharing | None"
    max_body_bytes: int = 64 << 10

    def __post_init__(self) -> None:
        dumper = Dumper()
        self._routes: dict[str, tuple[str, Callable[[Request], Answer]]] = {
            **dict.fromkeys(_PAGES, ("GET", _page)),
            "/overview": ("GET", self._overview),
            "/requests": ("GET", self._requests),
            "/workers": (
                "GET",
                lambda _: json_response([*map(self._describe, self.fleet.workers)]),
            ),
            "/dump": (
                "GET",
                lambda request: dumper.dump(request, dump_pieces(dump_sections(self.fleet))),
            ),
            "/metrics": ("GET", lambda _: metrics_response(self.metrics.registry)),
            "/health": ("GET", lambda _: Response()),
        }

    def handle(self, request: Request) -> Answer:
        if request.path == "/workers" and request.method == "POST":
            return self._add(request)
        if request.path == "/workers" and request.method == "DELETE":
            self.membership.remove(
                base_url(dict(parse_qsl(request.query)).get("url") or _spec(request).url)
            )
            return json_response({"status": "ok"})
        return find_route(self._routes, request)(request)

    def refuse(self, error: HttpError) -> Response:
        return json_response({"error": error.message}, error.status, error.headers)

    async def _add(self, request: Request) -> Response:
        """It answers once the worker has been asked, so that the caller learns how that went."""
        self.membership.add(spec := _spec(request))
        worker = next(worker for worker in self.fleet.workers if worker.spec == spec)
        await self.fleet.settled([worker])
        return json_response(self._describe(worker), 201)

    def _requests(self, request: Request) -> Response:
        wanted = dict(parse_qsl(request.query))
        limit = wanted.pop("limit", "100")
        if not (
            limit.isascii() and limit.isdigit() and len(limit) < 9 and 0 < int(limit) <= MAX_LISTED
        ):
            raise HttpError(400, f"limit must be from 1 to {MAX_LISTED}")
        if wanted.keys() - _FILTERS:
            raise HttpError(400, f"requests can be chosen by {', '.join(_FILTERS)} and limit")
        return json_response(self.history.latest(int(limit), wanted))

    def _overview(self, _: Request) -> Response:
        overview, sharing, tenants = self.history.overview(), self.sharing, self.door.tenants
        for tenant in overview["tenants"]:
            tenant["in_flight"] = self.door.in_flight[tenant["name"]]
        problems = [*self.membership.problems.values(), tenants and tenants.problem]
        if sharing is not None and sharing.problem:
            problems.append(f"no shared state: {sharing.problem}")
        return json_response(
            overview
            | {
                "policy": self.settings.policy,
                "replicas": 1 + (len(sharing.replicas) if sharing else 0),
                "problems": [*filter(None, problems)],
                "workers": [*map(self._describe, self.fleet.workers)],
            }
        )

    def _describe(self, worker: Worker) -> dict[str, Any]:
        requests, queued = self.planner.in_flight(worker)
        return {
            "url": worker.url,
            "source": self.membership.source_of(worker.base_url),
            "up": worker.up,
            "problem": worker.problem,
            "engine": worker.engine.name,
            "models": [model.id for model in worker.models],
            "local_tokenizer": bool(
                worker.base and self.planner.reader.tokenizer(worker.base).is_local
            ),
            "requests_in_flight": requests,
            "other_requests": self.planner.others_requests(worker),
            "queued_tokens": queued,
            **({"isolation": self.canaries.describe(worker)} if self.canaries else {}),
            "listeners": [
                {"endpoint": subscriber.address, **subscriber.describe(), "blocks": status.blocks}
                for subscriber, status in worker.streams().values()
            ],
        }


def _page(request: Request) -> Response:
    name, kind = _PAGES[request.path]
    body = (resources.files("kvatlas.gateway") / "dashboard" / name).read_bytes()
    return Response(200, body, [("content-type", f"{kind}; charset=utf-8"), *_PAGE_HEADERS])


def _spec(request: Request) -> WorkerSpec:
    try:
        options = msgspec.json.decode(request.body.removeprefix(BOM), type=dict[str, str])
        if "url" not in options:
            raise ValueError("there is no url")
        return WorkerSpec.parse(",".join([options.pop("url"), *map("=".join, options.items())]))
    except (ValueError, msgspec.DecodeError) as error:
        raise HttpError(
            400, f'expected {{"url": ...}} and options as for --worker: {error}'
        ) from None
