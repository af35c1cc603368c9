"""`kvatlas index`, with the flags of Dynamo's standalone indexer."""

import re
from pathlib import Path
from typing import Annotated

import typer

from kvatlas.cli.common import (
    CaFile,
    EngineName,
    Host,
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
_WORKER = re.compile(r"([0-9]{1,20})(?::([0-9]{1,9}))?\s*=(.+)")


def index(
    host: Host = IndexerSettings.host,
    port: Port = IndexerSettings.port,
    workers: Annotated[
        str,
        typer.Option(
            metavar="ID[:RANK]=ENDPOINT,...",
            help="Workers to follow from the start, such as 1=tcp://10.0.0.5:5557.",
            show_default=False,
        ),
    ] = "",
    listen: Annotated[
        str | None,
        typer.Option(
            metavar="ENDPOINT",
            help="Bind this, and follow every engine that connects with a topic kv@POD@MODEL.",
        ),
    ] = None,
    engine: Annotated[
        EngineName, typer.Option(case_sensitive=False, help="Of --workers and --listen.")
    ] = _DEFAULT_ENGINE_NAME,
    block_size: Annotated[int | None, typer.Option(min=1, help="Of --workers, in tokens.")] = None,
    model_name: Annotated[str, typer.Option(help="Of --workers.")] = "default",
    routing_group: Annotated[str, typer.Option(help="Of --workers.")] = DEFAULT_GROUP,
    salt_scheme: Annotated[
        SaltScheme,
        typer.Option(case_sensitive=False, help="How a salt enters /query_by_hash and /dump."),
    ] = IndexerSettings.salt_scheme,
    peers: Annotated[
        str,
        typer.Option(
            metavar="URL,...",
            help="Other indexers, whose workers and blocks are copied at the start.",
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
        str, typer.Option(help="The header to log as trace_id.")
    ] = IndexerSettings.trace_id_header,
    threads: Annotated[
        int, typer.Option(min=1, help="Accepted as Dynamo's flag; the index uses one thread.")
    ] = 1,
    token: Token = None,
    insecure_no_token: NoToken = False,
    ca_file: CaFile = None,
    config: Config = None,
) -> None:
    """Serve the index over HTTP, with the API of Dynamo's standalone indexer."""
    from kvatlas.indexer.app import running  # so that other commands load no HTTP client

    initial, named = [], None if engine is _DEFAULT_ENGINE_NAME else engine.value
    for entry in split_commas(workers):
        if not (parts := _WORKER.fullmatch(entry)) or int(parts[1]) >> 64:
            message = f"expected ID[:RANK]=ENDPOINT with whole numbers, not {entry!r}"
            raise typer.BadParameter(message, param_hint="--workers")
        if block_size is None:
            raise typer.BadParameter("it needs --block-size too", param_hint="--workers")
        rank = int(parts[2] or 0)
        initial.append(
            Register(
                int(parts[1]), parts[3], model_name, block_size, rank, routing_group, engine=named
            )
        )
    pods = None
    if listen is not None:
        bound = f"bind:{listen.strip().removeprefix('bind:')}"
        pods = Register(0, bound, "", block_size or 16, None, routing_group, engine=named)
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
    set_up_log()
    run_server(running(settings))
