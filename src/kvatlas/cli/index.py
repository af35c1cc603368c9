"""This module defines `kvatlas index`, which takes the flags of Dynamo's standalone indexer."""

import re
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from kvatlas.cli.common import (
    CaFile,
    EngineName,
    Host,
    LogLevel,
    LogLevelName,
    NoToken,
    Port,
    Token,
    peer_urls,
    run_server,
    set_up_log,
    split_commas,
)
from kvatlas.cli.config import Config
from kvatlas.engines import DEFAULT_ENGINE
from kvatlas.indexer.schema import DEFAULT_GROUP, Register
from kvatlas.indexer.settings import IndexerSettings
from kvatlas.keys import SaltScheme
from kvatlas.web.admin_auth import AdminAuth

_DEFAULT_ENGINE_NAME = EngineName(DEFAULT_ENGINE.name)
_POD_BLOCK_SIZE = 16
"""`--listen` registers pods with this size by default. Their events override it."""
_WORKER = re.compile(r"([0-9]{1,20})(?::([0-9]{1,9}))?\s*=(.+)")


def index(
    host: Host = IndexerSettings.host,
    port: Port = IndexerSettings.port,
    workers: Annotated[
        str,
        typer.Option(
            metavar="ID[:RANK]=ENDPOINT,...",
            help="Follow these workers from the start, such as 1=tcp://10.0.0.5:5557.",
            show_default=False,
        ),
    ] = "",
    listen: Annotated[
        str | None,
        typer.Option(
            metavar="ENDPOINT",
            help="Bind this endpoint, and follow each engine whose topic is kv@POD@MODEL.",
        ),
    ] = None,
    engine: Annotated[
        EngineName,
        typer.Option(case_sensitive=False, help="The engine that --workers and --listen follow."),
    ] = _DEFAULT_ENGINE_NAME,
    block_size: Annotated[
        int | None, typer.Option(min=1, help="The block size of --workers and --listen, in tokens.")
    ] = None,
    model_name: Annotated[str, typer.Option(help="The model that --workers serve.")] = "default",
    routing_group: Annotated[
        str, typer.Option(help="The routing group of --workers and --listen.")
    ] = DEFAULT_GROUP,
    salt_scheme: Annotated[
        SaltScheme,
        typer.Option(
            case_sensitive=False, help="How a salt enters the hashes of /query_by_hash and /dump."
        ),
    ] = IndexerSettings.salt_scheme,
    peers: Annotated[
        str,
        typer.Option(
            metavar="URL,...",
            help="Copy the workers and blocks of these indexers at the start.",
            show_default=False,
        ),
    ] = "",
    access_log: Annotated[
        Path | None, typer.Option(help="Append a line of JSON per request to this file.")
    ] = None,
    access_log_local_time: Annotated[
        bool, typer.Option("--access-log-local-time", help="Log local time instead of UTC.")
    ] = False,
    trace_id_header: Annotated[
        str, typer.Option(help="Log this request header as trace_id.")
    ] = IndexerSettings.trace_id_header,
    threads: Annotated[
        int,
        typer.Option(
            min=1, help="Dynamo's flag is accepted and ignored. The index uses one thread."
        ),
    ] = 1,
    token: Token = None,
    insecure_no_token: NoToken = False,
    ca_file: CaFile = None,
    log_level: LogLevel = LogLevelName.INFO,
    config: Config = None,
) -> None:
    """Serve the index over HTTP, with the API of Dynamo's standalone indexer."""
    # This import is local so that other commands do not load an HTTP client.
    from kvatlas.indexer.app import running

    # Each worker and pod is registered as a copy of this, with its own id and endpoint.
    template = Register(
        instance_id=0,
        endpoint="",
        model_name=model_name,
        block_size=block_size or _POD_BLOCK_SIZE,
        routing_group=routing_group,
        engine=None if engine is _DEFAULT_ENGINE_NAME else engine.value,
    )
    initial = [_parse_worker(entry, template) for entry in split_commas(workers)]
    if initial and block_size is None:
        raise typer.BadParameter("give --block-size as well", param_hint="--workers")
    pods = None
    if listen is not None:
        pods = replace(template, endpoint=f"bind:{listen.strip().removeprefix('bind:')}")
    settings = IndexerSettings(
        host=host,
        port=port,
        salt_scheme=salt_scheme,
        workers=initial,
        pods=pods,
        peers=peer_urls(peers),
        access_log=access_log,
        access_log_local_time=access_log_local_time,
        trace_id_header=trace_id_header,
        admin_auth=AdminAuth(token, insecure_no_token),
        ca_file=ca_file,
    )
    set_up_log(log_level)
    run_server(running(settings))


def _parse_worker(entry: str, template: Register) -> Register:
    """Return the registration for one entry of `--workers`."""
    parts = _WORKER.fullmatch(entry)
    if parts is None or int(parts[1]) >= 1 << 64:
        message = f"expected ID[:RANK]=ENDPOINT with whole numbers, not {entry!r}"
        raise typer.BadParameter(message, param_hint="--workers")
    instance_id, rank, endpoint = parts.groups()
    return replace(
        template, instance_id=int(instance_id), dp_rank=int(rank or 0), endpoint=endpoint
    )
