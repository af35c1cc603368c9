"""`kvatlas serve`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from kvatlas.cli.common import (
    DEFAULT_MODEL,
    CaFile,
    ChatTemplates,
    Host,
    NoToken,
    Port,
    Token,
    Tokenizers,
    WorkerKey,
    by_model,
    fail,
    peer_urls,
    read_template,
    run_server,
    set_up_log,
    worker_specs,
)
from kvatlas.cli.config import Config
from kvatlas.gateway.settings import GatewaySettings
from kvatlas.routing.policies import POLICIES
from kvatlas.tenants.file import TenantFile
from kvatlas.web.admin_auth import AdminAuth


class Inconclusive(StrEnum):
    REFUSE = "refuse"
    ALLOW = "allow"


def _seconds(meaning: str, least: float = 0.01) -> Any:
    def check(value: float) -> float:
        if not least <= value <= 1e6:  # which NaN fails too
            raise typer.BadParameter(f"it must be from {least} to 1000000 seconds")
        return value

    return typer.Option(metavar="SECONDS", callback=check, help=meaning)


def serve(
    worker: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL[,OPTION=VALUE]...",
            help="A vLLM, SGLang or TensorRT-LLM server; repeat it for each. It is asked for its "
            "KV events, unless events=, replay=, recover=, engine= or pod= tell; "
            "key= is its API key. Without any, kvatlas starts workers of its own.",
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME_OR_FOLDER",
            help=f"For those; tiny and tiny-hybrid need no download.  [default: {DEFAULT_MODEL}]",
        ),
    ] = None,
    local_workers: Annotated[
        int | None,
        typer.Option(min=0, max=64, help="How many; 0 waits for the admin API.  [default: 2]"),
    ] = None,
    workers_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="One such worker on each line. It is watched."),
    ] = None,
    workers_dns: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL[,OPTION=VALUE]...",
            help="A worker at each address of this host, as of a headless service.",
        ),
    ] = None,
    host: Host = "127.0.0.1",
    port: Port = 8080,
    admin_host: Annotated[
        str, typer.Option(help="The address for the dashboard, /workers and /metrics.")
    ] = "127.0.0.1",
    admin_port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="Their port.  [default: 9180, or else a free one]"),
    ] = None,
    policy: Annotated[
        str, typer.Option(metavar="NAME", help=f"One of {', '.join(POLICIES)}.")
    ] = GatewaySettings.policy,
    tokenizer: Tokenizers = None,
    chat_template: ChatTemplates = None,
    peers: Annotated[
        str,
        typer.Option(
            metavar="URL,...",
            help="The admin ports of other replicas, whose blocks are copied at the start.",
            show_default=False,
        ),
    ] = "",
    shared_state: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="Valkey or Redis, through which replicas share their work in flight.",
        ),
    ] = None,
    tenants: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Require API keys, and keep their caches apart; see `kvatlas tenants`.",
        ),
    ] = None,
    inconclusive: Annotated[
        Inconclusive,
        typer.Option(
            case_sensitive=False,
            help="What tenants get where a worker's isolation can be neither shown nor refuted.",
        ),
    ] = Inconclusive.REFUSE,
    max_body_bytes: Annotated[
        int, typer.Option(min=1, help="Refuse larger requests.")
    ] = GatewaySettings.max_body_bytes,
    max_in_flight: Annotated[
        int, typer.Option(min=1, help="Answer 429 beyond so many requests.")
    ] = GatewaySettings.max_in_flight,
    max_worker_requests: Annotated[
        int, typer.Option(min=1, help="The same for each worker, whoever sent them.")
    ] = GatewaySettings.max_worker_requests,
    worker_timeout: Annotated[
        float, _seconds("For a worker's silence, before or within an answer.")
    ] = GatewaySettings.worker_timeout,
    client_timeout: Annotated[
        float, _seconds("For a client that stops sending or reading.")
    ] = GatewaySettings.client_timeout,
    drain_seconds: Annotated[
        float, _seconds("For answers in progress, after SIGTERM.", 0)
    ] = GatewaySettings.drain_seconds,
    history: Annotated[
        int, typer.Option(min=0, max=10**6, help="Requests to keep for `kvatlas explain`.")
    ] = GatewaySettings.history,
    request_log: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Append each one's explanation as JSON; - is standard output."
        ),
    ] = None,
    record_trace: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the traffic's shape, for `kvatlas simulate`."),
    ] = None,
    token: Token = None,
    insecure_no_token: NoToken = False,
    worker_key: WorkerKey = None,
    ca_file: CaFile = None,
    config: Config = None,
) -> None:
    """Route OpenAI-style requests to the workers that have their prefix cached."""
    # Imported here, so that other commands do not load Jinja and tokenizers.
    from kvatlas.gateway.app import running

    workers, found = worker_specs(worker, "--worker"), worker_specs(workers_dns, "--workers-dns")
    if (policy := policy.strip().lower()) not in POLICIES:
        raise typer.BadParameter(f"choose one of {', '.join(POLICIES)}", param_hint="--policy")
    named = bool(workers or found or workers_file)
    if named and (model is not None or local_workers):
        message = "--model and --local-workers are for the workers that start when none is named"
        raise typer.BadParameter(message, param_hint="--worker")

    set_up_log()
    try:
        watched = None if tenants is None else TenantFile(tenants)
    except ValueError as error:
        raise typer.BadParameter(
            f"{error}; `kvatlas tenants add` makes such a file", param_hint="--tenants"
        ) from None
    paths = by_model(chat_template)
    settings = GatewaySettings(
        workers,
        host=host,
        port=port,
        admin_host=admin_host,
        admin_port=admin_port,
        max_body_bytes=max_body_bytes,
        peers=peer_urls(peers),
        tokenizers=by_model(tokenizer),
        chat_templates={name: read_template(path) for name, path in paths.items()},
        tenants=watched,
        allow_inconclusive=inconclusive is Inconclusive.ALLOW,
        workers_file=workers_file,
        workers_dns=workers_dns or (),
        policy=policy,
        shared_state=shared_state or None,
        admin_auth=AdminAuth(token, insecure_no_token),
        worker_key=worker_key,
        ca_file=ca_file,
        max_in_flight=max_in_flight,
        max_worker_requests=max_worker_requests,
        worker_timeout=worker_timeout,
        client_timeout=client_timeout,
        drain_seconds=drain_seconds,
        history=history,
        request_log=request_log and request_log.expanduser(),
        record_trace=record_trace and record_trace.expanduser(),
    )
    if named or local_workers == 0:
        run_server(running(settings))
        return

    from kvatlas.cli.local_workers import fetch_model, running_with_local_workers

    model = model or DEFAULT_MODEL
    try:
        flags, checkpoint = fetch_model(model)
    except ValueError as error:
        fail(error)
    if template := paths.get(model) or paths.get(""):
        flags.append(f"--chat-template={template}")
    run_server(running_with_local_workers(settings, model, local_workers or 2, flags, checkpoint))
