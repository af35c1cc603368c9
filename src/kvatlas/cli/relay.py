"""`kvatlas relay`."""

from typing import Annotated

import typer

from kvatlas.cli.common import (
    CaFile,
    EngineName,
    Host,
    NoToken,
    Port,
    Token,
    WorkerKey,
    run_server,
    set_up_log,
)
from kvatlas.cli.config import Config
from kvatlas.clients.credentials import Credentials
from kvatlas.engines import POLLED_ENGINE
from kvatlas.feeds.endpoint import Endpoint, Side, base_url, check_url
from kvatlas.index.journal.journal import DEFAULT_EVENTS
from kvatlas.keys import SaltScheme
from kvatlas.web.admin_auth import AdminAuth


def relay(
    source: Annotated[
        str,
        typer.Option(
            metavar="ENDPOINT_OR_URL",
            help="The engine's event endpoint, or its URL, at which it is asked for that.",
        ),
    ],
    host: Host = "127.0.0.1",
    port: Port = 8091,
    replay: Annotated[
        str | None,
        typer.Option(metavar="ENDPOINT", help="The engine's replay endpoint, unless it says so."),
    ] = None,
    rank: Annotated[int, typer.Option(min=0, help="The data-parallel rank to follow.")] = 0,
    engine: Annotated[
        EngineName | None,
        typer.Option(case_sensitive=False, help="Its kind.  [default: ask it, or else vllm]"),
    ] = None,
    pod: Annotated[
        str | None, typer.Option(help="On a socket that we bind: take only this pod's topic.")
    ] = None,
    publish: Annotated[
        str | None,
        typer.Option(
            metavar="ENDPOINT", help="Pass the stream on here; * is the address of --host."
        ),
    ] = None,
    buffer_size: Annotated[
        int, typer.Option(min=1, help="Events to keep for replays.")
    ] = DEFAULT_EVENTS,
    salt_scheme: Annotated[
        SaltScheme, typer.Option(case_sensitive=False, help="As that of the indexers.")
    ] = SaltScheme.DEEPINFRA,
    token: Token = None,
    insecure_no_token: NoToken = False,
    worker_key: WorkerKey = None,
    ca_file: CaFile = None,
    config: Config = None,
) -> None:
    """Keep a journal of an unmodified engine's KV events, and serve /kv_recover from it."""
    from kvatlas.relay.app import (  # so that other commands load no HTTP client
        RelaySettings,
        running,
    )

    flag = "--source"
    try:
        is_url = source.strip().lower().startswith("http")
        url = base_url(check_url(source.strip())) if is_url else None
        followed = url or Endpoint.of_events(source, Side.BIND if pod else Side.CONNECT, pod)
        if pod and not (isinstance(followed, Endpoint) and followed.pod):
            raise ValueError("with --pod, it must be an endpoint to bind")
        if url and url.endswith("/kv_cache_events"):
            followed, engine = url.removesuffix("/kv_cache_events"), EngineName(POLLED_ENGINE.name)
        flag = "--replay"
        replayed = None if replay is None else Endpoint.parse(replay, Side.CONNECT)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=flag) from None
    settings = RelaySettings(
        source=followed,
        host=host,
        port=port,
        replay=replayed,
        rank=rank,
        engine=engine and engine.value,
        publish=publish,
        buffer_size=buffer_size,
        salt_scheme=salt_scheme,
        admin_auth=AdminAuth(token, insecure_no_token),
        credentials=Credentials(worker_key or token, ca_file),
    )
    set_up_log()
    run_server(running(settings))
