"""Putting the gateway together."""

import contextlib
import logging
from collections.abc import AsyncIterator
from typing import NamedTuple

from kvatlas.gateway.admin import Admin, is_private
from kvatlas.gateway.api import Api
from kvatlas.gateway.canaries import Canaries
from kvatlas.gateway.dispatch import Dispatcher
from kvatlas.gateway.explaining.history import History
from kvatlas.gateway.explaining.logs import Lines, Trace
from kvatlas.gateway.fleet import Fleet
from kvatlas.gateway.membership import Membership
from kvatlas.gateway.metrics import GatewayMetrics
from kvatlas.gateway.planner import Planner
from kvatlas.gateway.records import Records
from kvatlas.gateway.replicas import start_from_peers
from kvatlas.gateway.settings import DEFAULT_ADMIN_PORT, GatewaySettings
from kvatlas.gateway.visitors import Door
from kvatlas.gateway.worker import Worker
from kvatlas.index import Index
from kvatlas.web.admin_auth import TokenProtectedApp, is_loopback
from kvatlas.web.server import StartupError, listening

_log = logging.getLogger(__name__)


class Urls(NamedTuple):
    public: str
    admin: str


@contextlib.asynccontextmanager
async def running(settings: GatewaySettings) -> AsyncIterator[Urls]:
    """Run a gateway. It listens once every worker has been asked, whether or not it answered."""
    settings.admin_auth.check(settings.admin_host, "the admin port")
    if settings.worker_key and settings.tenants is None and not is_loopback(settings.host):
        _log.warning("the gateway has the workers' key, and asks clients for none; see --tenants")
    async with contextlib.AsyncExitStack() as stack:
        enter, index = stack.enter_async_context, Index()
        planner, sharing = Planner(settings, index), None
        log = Lines(settings.request_log) if settings.request_log else None
        trace = Trace(settings.record_trace) if settings.record_trace else None
        for lines in filter(None, [log, trace.lines if trace else None]):
            await enter(lines.writing())
        if settings.shared_state is not None:
            from kvatlas.gateway.sharing import Sharing  # its client is slow to load

            sharing = Sharing(
                settings.shared_state, settings.ca_file, planner.ledger, planner.served_elsewhere
            )
            await enter(sharing.running())
        fleet = Fleet(lambda spec: Worker(spec, settings, index, planner.events_arrived), planner)
        await enter(fleet.watching(settings.poll_seconds))
        await enter((membership := Membership(fleet, settings)).watching())
        await fleet.settled(fleet.workers)
        await start_from_peers(fleet, settings)
        door, canaries = Door(settings), None
        if settings.tenants is not None:
            canaries = Canaries(allow_inconclusive=settings.allow_inconclusive)
            fleet.on_leave.append(canaries.forget)
            stack.push_async_callback(canaries.close)
            await enter(settings.tenants.watching())
        history, metrics = (
            History(settings.history),
            GatewayMetrics(fleet, planner, door, canaries, sharing),
        )
        fleet.on_leave += [planner.worker_left, lambda _: metrics.prune()]
        records = Records(history, metrics, log, trace)

        # The admin port opens first, so that it can still be watched while the other drains.
        admin = Admin(
            settings, fleet, membership, planner, door, history, metrics, canaries, sharing
        )
        private = await _open_admin(
            stack, TokenProtectedApp(admin, settings.admin_auth, is_private), settings
        )
        api = Api(
            fleet,
            door,
            Dispatcher(fleet, planner, records, canaries),
            records,
            settings.max_body_bytes,
        )
        public = await enter(
            listening(
                api,
                settings.host,
                settings.port,
                drain_seconds=settings.drain_seconds,
                stall_seconds=settings.client_timeout,
            )
        )
        _log.info("kvatlas serves %s/v1, with its dashboard and /metrics on %s", public, private)
        try:
            yield Urls(public, private)
        finally:
            if count := door.in_flight.total():
                _log.info("stopping; %d requests get %g s to finish", count, settings.drain_seconds)


async def _open_admin(
    stack: contextlib.AsyncExitStack, admin: TokenProtectedApp, settings: GatewaySettings
) -> str:
    host, port = settings.admin_host, settings.admin_port
    if port is None and settings.port != DEFAULT_ADMIN_PORT:
        with contextlib.suppress(StartupError):
            return await stack.enter_async_context(listening(admin, host, DEFAULT_ADMIN_PORT))
    return await stack.enter_async_context(listening(admin, host, port or 0))
