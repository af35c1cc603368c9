"""This module defines the command `kvatlas relay`."""

from typing import Annotated

import typer

from kvatlas.cli.common import (
    CaFile,
    EngineName,
    Host,
    LogLevel,
    LogLevelName,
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

_POLLED_PATH = "/kv_cache_events"


def relay(
    source: Annotated[
        str,
        typer.Option(
            metavar="ENDPOINT_OR_URL",
            help="The engine's event endpoint, or a URL at which to ask the engine for it.",
        ),
    ],
    host: Host = "127.0.0.1",
    port: Port = 8091,
    replay: Annotated[
        str | None,
        typer.Option(
            metavar="ENDPOINT",
            help="The engine's replay endpoint. By default, an engine at a URL is asked for it.",
        ),
    ] = None,
    rank: Annotated[int, typer.Option(min=0, help="The data-parallel rank to follow.")] = 0,
    engine: Annotated[
        EngineName | None,
        typer.Option(
            case_sensitive=False,
            help="The kind of engine.  [default: ask the engine, or else vllm]",
        ),
    ] = None,
    pod: Annotated[
        str | None, typer.Option(help="Bind --source, and follow only the topic of this pod.")
    ] = None,
    publish: Annotated[
        str | None,
        typer.Option(
            metavar="ENDPOINT",
            help="Publish the repaired stream here. A * stands for the address of --host.",
        ),
    ] = None,
    buffer_size: Annotated[
        int, typer.Option(min=1, help="Keep this many events for replays.")
    ] = DEFAULT_EVENTS,
    salt_scheme: Annotated[
        SaltScheme,
        typer.Option(
            case_sensitive=False,
            help="How a salt enters the hashes. It must match the indexers' scheme.",
        ),
    ] = SaltScheme.DEEPINFRA,
    token: Token = None,
    insecure_no_token: NoToken = False,
    worker_key: WorkerKey = None,
    ca_file: CaFile = None,
    log_level: LogLevel = LogLevelName.INFO,
    config: Config = None,
) -> None:
    """Keep a journal of an unmodified engine's KV events, and serve /kv_recover from it."""
    # This import is local so that other commands do not load an HTTP client.
    from kvatlas.relay.app import RelaySettings, running

    try:
        parsed_source = _parse_source(source, pod)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--source") from None
    if isinstance(parsed_source, str) and parsed_source.endswith(_POLLED_PATH):
        parsed_source = parsed_source.removesuffix(_POLLED_PATH)
        engine = EngineName(POLLED_ENGINE.name)
    try:
        replay_endpoint = None if replay is None else Endpoint.parse(replay, Side.CONNECT)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--replay") from None
    settings = RelaySettings(
        source=parsed_source,
        host=host,
        port=port,
        replay=replay_endpoint,
        rank=rank,
        engine=engine.value if engine else None,
        publish=publish,
        buffer_size=buffer_size,
        salt_scheme=salt_scheme,
        admin_auth=AdminAuth(token, insecure_no_token),
        credentials=Credentials(worker_key or token, ca_file),
    )
    set_up_log(log_level)
    run_server(running(settings))


def _parse_source(source: str, pod: str | None) -> Endpoint | str:
    """Return `--source` as an event endpoint or as an engine's URL. Raises ValueError."""
    parsed: Endpoint | str
    if source.strip().lower().startswith("http"):
        parsed = base_url(check_url(source.strip()))
    else:
        parsed = Endpoint.of_events(source, Side.BIND if pod else Side.CONNECT, pod)
    if pod and not (isinstance(parsed, Endpoint) and parsed.pod):
        raise ValueError("with --pod, the source must be an endpoint to bind")
    return parsed
