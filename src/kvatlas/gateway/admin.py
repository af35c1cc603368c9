"""The admin port: what the gateway knows, for its operator."""

from collections.abc import Callable
from typing import Any

from kvatlas.gateway.canaries import Canaries
from kvatlas.gateway.fleet import Fleet
from kvatlas.gateway.metrics import GatewayMetrics
from kvatlas.gateway.planner import Planner
from kvatlas.gateway.replicas import dump_sections
from kvatlas.gateway.worker import Worker
from kvatlas.index.dump import dump_pieces
from kvatlas.web.http import Answer, HttpError, Request, Response, find_route, json_response
from kvatlas.web.metrics import metrics_response
from kvatlas.web.recover import Dumper


class Admin:
    max_body_bytes = 64 << 10

    def __init__(
        self, fleet: Fleet, planner: Planner, metrics: GatewayMetrics, canaries: Canaries | None
    ) -> None:
        self._planner, self._canaries = planner, canaries
        dumper = Dumper()
        self._routes: dict[str, tuple[str, Callable[[Request], Answer]]] = {
            "/workers": ("GET", lambda _: json_response([*map(self._describe, fleet.workers)])),
            "/dump": (
                "GET",
                lambda request: dumper.dump(request, dump_pieces(dump_sections(fleet))),
            ),
            "/metrics": ("GET", lambda _: metrics_response(metrics.registry)),
            "/health": ("GET", lambda _: Response()),
        }

    def handle(self, request: Request) -> Answer:
        return find_route(self._routes, request)(request)

    def refuse(self, error: HttpError) -> Response:
        return json_response({"error": error.message}, error.status, error.headers)

    def _describe(self, worker: Worker) -> dict[str, Any]:
        requests, queued = self._planner.in_flight(worker)
        return {
            "url": worker.url,
            "up": worker.up,
            "problem": worker.problem,
            "models": [model.id for model in worker.models],
            "local_tokenizer": bool(worker.base and self._planner.tokenizer(worker.base).is_local),
            "requests_in_flight": requests,
            "queued_tokens": queued,
            **({"isolation": self._canaries.describe(worker)} if self._canaries else {}),
            "listeners": [
                {"endpoint": subscriber.address, **subscriber.describe(), "blocks": status.blocks}
                for subscriber, status in worker.streams().values()
            ],
        }
