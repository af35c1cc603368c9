"""Putting the gateway together, and running it."""

import contextlib
import logging
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from kvatlas.fleet.fleet import Fleet
from kvatlas.fleet.membership import Membership
from kvatlas.gateway.admin import AdminApp, needs_token
from kvatlas.gateway.canaries import Canaries
from kvatlas.gateway.coordination.coordinator import Coordinator
from kvatlas.gateway.coordination.fronts import Fronts
from kvatlas.gateway.coordination.quotas import QuotaKeeper
from kvatlas.gateway.coordination.waiting import WaitingRequests
from kvatlas.gateway.front import Front
from kvatlas.gateway.integrity import IntegrityChecks
from kvatlas.gateway.observability.history import History
from kvatlas.gateway.observability.logs import JsonLines, TraceWriter
from kvatlas.gateway.observability.metrics import GatewayMetrics
from kvatlas.gateway.observability.recorder import Recorder
from kvatlas.gateway.processes.supervisor import running_fronts
from kvatlas.gateway.replicas.dump import start_from_peers
from kvatlas.gateway.settings import DEFAULT_ADMIN_PORT, GatewaySettings, IntegrityMode
from kvatlas.index import Index
from kvatlas.routing.admission.admission import Admission
from kvatlas.routing.admission.limits import Limits
from kvatlas.routing.router import Router
from kvatlas.web.admin_auth import TokenProtectedApp, is_loopback
from kvatlas.web.loop_lag import LoopLag
from kvatlas.web.server import StartupError, address_of, bind, free_port, listening, url_of

if TYPE_CHECKING:
    from kvatlas.gateway.replicas.sync import ReplicaSync

_log = logging.getLogger(__name__)
_LARGEST_BODIES_IN_FLIGHT = 32
_LEAST_BYTES_IN_FLIGHT = 1 << 30


class GatewayUrls(NamedTuple):
    public: str
    admin: str
    picker: str | None
    """The picker's address, as `HOST:PORT`."""


@contextlib.asynccontextmanager
async def running(settings: GatewaySettings) -> AsyncIterator[GatewayUrls]:
    """Run a gateway. It listens once every worker has been asked, whether or not it answered."""
    settings.admin_auth.check(settings.admin_host, "the admin port")
    if settings.picker is not None:
        settings.picker.required_token(settings.admin_auth)
        port = await free_port(settings.picker.host, settings.picker.port)
        settings = replace(settings, picker=replace(settings.picker, port=port))
    if settings.worker_key and settings.tenants is None and not is_loopback(settings.host):
        _log.warning("the gateway has the workers' key, and asks clients for none; see --tenants")
    async with contextlib.AsyncExitStack() as stack:
        request_log, trace = await _open_logs(stack, settings)
        lag = LoopLag()
        stack.enter_context(lag.measuring())
        index = Index()
        limits = limits_of(settings)
        router = Router(index, settings.policy, limits, settings.transfer_rules)
        admission = Admission(limits, router)
        replica_sync = await _start_replica_sync(stack, settings, router)

        fleet = Fleet(settings.fleet, index, router)
        queue = admission.queue
        waiting = None if queue is None else WaitingRequests(admission, queue, router, fleet)
        fronts = Fronts(fleet)
        own_front = Front(settings) if settings.processes == 1 else None
        if own_front is not None:
            fronts.add(own_front.fleet)
            stack.push_async_callback(own_front.close)
        membership = Membership(fleet, settings.fleet)
        await stack.enter_async_context(fleet.watching())
        await stack.enter_async_context(membership.watching())
        await fleet.wait_until_polled(list(fleet.workers.values()))
        await start_from_peers(fleet, settings)

        canaries = await _start_tenancy(stack, settings, fleet)
        integrity = IntegrityChecks(fleet, settings.integrity_check)
        if settings.integrity_check is not IntegrityMode.OFF:
            await stack.enter_async_context(integrity.watching())
        metrics = GatewayMetrics(
            fleet, admission, fronts, settings.tenants, canaries, integrity, replica_sync
        )
        fleet.on_leave.append(lambda worker: metrics.drop_departed_workers())
        recorder = Recorder(History(settings.history), metrics, request_log, trace)
        quotas = QuotaKeeper(None if replica_sync is None else replica_sync.quotas)
        coordinator = Coordinator(
            fleet, fronts, admission, router, canaries, recorder, quotas, waiting
        )

        # The admin port opens first, so that it can still be watched while the public one drains.
        admin = AdminApp(settings, coordinator, membership, integrity, replica_sync)
        admin_url = await _open_admin_port(stack, settings, admin)
        if own_front is None:
            public_url = await stack.enter_async_context(running_fronts(settings, coordinator))
        else:
            sockets = await bind(settings.host, settings.port)
            public_url = url_of(settings.host, sockets[0], has_tls=bool(settings.certificate))
            await stack.enter_async_context(own_front.serving(coordinator, lag, sockets))
        admin.public_url = public_url
        picker = None
        if settings.picker is not None:
            picker = address_of(settings.picker.host, settings.picker.port)
            _log.info("the picker for Envoy listens on %s", picker)
        _log.info(
            "kvatlas serves %s/v1, with its dashboard and /metrics on %s", public_url, admin_url
        )
        try:
            yield GatewayUrls(public_url, admin_url, picker)
        finally:
            if in_flight := len(admission):
                seconds = settings.drain_seconds
                _log.info("stopping; %d requests get %g s to finish", in_flight, seconds)


def limits_of(settings: GatewaySettings) -> Limits:
    body_bytes = max(_LARGEST_BODIES_IN_FLIGHT * settings.max_body_bytes, _LEAST_BYTES_IN_FLIGHT)
    return Limits(
        settings.max_in_flight, body_bytes, settings.max_worker_requests, settings.queue_seconds
    )


async def _open_logs(
    stack: contextlib.AsyncExitStack, settings: GatewaySettings
) -> tuple[JsonLines | None, TraceWriter | None]:
    request_log = trace = None
    if settings.request_log is not None:
        request_log = JsonLines(settings.request_log)
        await stack.enter_async_context(request_log.writing())
    if settings.record_trace is not None:
        trace = TraceWriter(settings.record_trace)
        await stack.enter_async_context(trace.lines.writing())
    return request_log, trace


async def _start_replica_sync(
    stack: contextlib.AsyncExitStack, settings: GatewaySettings, router: Router
) -> "ReplicaSync | None":
    if settings.shared_state is None:
        return None
    from kvatlas.gateway.replicas.sync import ReplicaSync  # The Redis client is slow to load.

    replica_sync = ReplicaSync(settings.shared_state, settings.ca_file, router)
    await stack.enter_async_context(replica_sync.running())
    return replica_sync


async def _start_tenancy(
    stack: contextlib.AsyncExitStack, settings: GatewaySettings, fleet: Fleet
) -> Canaries | None:
    """With tenants, watch their file and return the canaries that guard the workers."""
    if settings.tenants is None:
        return None
    canaries = Canaries(fleet, allow_inconclusive=settings.allow_inconclusive)
    fleet.on_leave.append(canaries.forget)
    stack.push_async_callback(canaries.close)
    await stack.enter_async_context(settings.tenants.watching())
    return canaries


async def _open_admin_port(
    stack: contextlib.AsyncExitStack, settings: GatewaySettings, admin: AdminApp
) -> str:
    app = TokenProtectedApp(admin, settings.admin_auth, needs_token)
    host = settings.admin_host
    if settings.admin_port is None and settings.port != DEFAULT_ADMIN_PORT:
        with contextlib.suppress(StartupError):
            return await stack.enter_async_context(listening(app, host, DEFAULT_ADMIN_PORT))
    return await stack.enter_async_context(listening(app, host, settings.admin_port or 0))
