"""Putting the gateway together."""

import contextlib
import logging
from collections.abc import AsyncIterator
from typing import NamedTuple

from kvatlas.engines.session import new_session
from kvatlas.gateway.admin import Admin
from kvatlas.gateway.api import Api
from kvatlas.gateway.canaries import Canaries
from kvatlas.gateway.dispatch import Dispatcher
from kvatlas.gateway.fleet import Fleet
from kvatlas.gateway.metrics import GatewayMetrics
from kvatlas.gateway.planner import Planner
from kvatlas.gateway.replicas import start_from_peers
from kvatlas.gateway.settings import DEFAULT_ADMIN_PORT, Settings
from kvatlas.gateway.visitors import Door
from kvatlas.gateway.worker import Worker
from kvatlas.index import Index
from kvatlas.web.server import StartupError, listening

_log = logging.getLogger(__name__)


class Urls(NamedTuple):
    public: str
    admin: str


@contextlib.asynccontextmanager
async def running(settings: Settings) -> AsyncIterator[Urls]:
    """Run a gateway. It listens once every worker has been asked, whether or not it answered."""
    async with contextlib.AsyncExitStack() as stack:
        enter = stack.enter_async_context
        session, index = await enter(new_session()), Index()
        planner = Planner(settings, index)
        workers = [
            Worker(spec, session, index, planner.events_arrived) for spec in settings.workers
        ]
        fleet = Fleet(workers, planner.worker_joined, planner.read_load)
        await enter(fleet.watching(settings.poll_seconds))
        await start_from_peers(fleet, settings.peers)
        door, canaries = Door(settings.tenants), None
        if settings.tenants is not None:
            canaries = Canaries(session, allow_inconclusive=settings.allow_inconclusive)
            stack.push_async_callback(canaries.close)
            await enter(settings.tenants.watching())
        metrics = GatewayMetrics(fleet, planner, door, canaries)
        dispatcher = Dispatcher(fleet, planner, session, metrics, canaries)
        api = Api(fleet, door, dispatcher, metrics, settings.max_body_bytes)
        public = await enter(listening(api, settings.host, settings.port))

        admin, host, port = (
            Admin(fleet, planner, metrics, canaries),
            settings.admin_host,
            settings.admin_port,
        )
        try:
            private = await enter(
                listening(admin, host, DEFAULT_ADMIN_PORT if port is None else port)
            )
        except StartupError:
            if port is not None:
                raise
            private = await enter(listening(admin, host, 0))
        _log.info("kvatlas serves %s/v1, with /workers and /metrics on %s", public, private)
        yield Urls(public, private)
