"""The command `kvatlas serve`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from kvatlas.cli import serve_kubernetes as kubernetes
from kvatlas.cli import serve_ports as ports
from kvatlas.cli.common import (
    DEFAULT_MODEL,
    CaFile,
    ChatTemplates,
    Host,
    LogLevel,
    LogLevelName,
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
    tokenizer_sources,
    worker_specs,
)
from kvatlas.cli.config import Config
from kvatlas.gateway.settings import CorsSettings, GatewaySettings, IntegrityMode
from kvatlas.routing.policies import POLICIES
from kvatlas.routing.transfers.rules import TransferMode, TransferRules
from kvatlas.tenants.file import TenantFile
from kvatlas.web.admin_auth import AdminAuth


class Inconclusive(StrEnum):
    REFUSE = "refuse"
    ALLOW = "allow"


def _seconds(meaning: str, least: float = 0.01) -> Any:
    def check(value: float) -> float:
        if not least <= value <= 1e6:  # NaN fails this test too.
            raise typer.BadParameter(f"it must be from {least} to 1000000 seconds")
        return value

    return typer.Option(metavar="SECONDS", callback=check, help=meaning)


def _cors_list(what: str) -> Any:
    return typer.Option(
        metavar="LIST", help=f"The {what} that browsers may use, with commas or as a JSON list."
    )


def _read_list(text: str, flag: str) -> list[str]:
    if not text.strip().startswith("["):
        return text.replace(",", " ").split()
    try:
        return msgspec.json.decode(text, type=list[str])
    except msgspec.DecodeError as error:
        raise typer.BadParameter(
            f"it is no JSON list of strings: {error}", param_hint=flag
        ) from None


def _read_aliases(texts: list[str] | None) -> dict[str, str]:
    aliases: dict[str, str] = {}
    for text in texts or ():
        name, _, model = (part.strip() for part in text.partition("="))
        if not name or not model:
            message = f"expected NAME=MODEL, not {text!r}"
            raise typer.BadParameter(message, param_hint="--model-alias")
        if "," in name or "=" in model.partition(",")[2]:
            message = f"{text!r} has several aliases; repeat the flag for each"
            raise typer.BadParameter(message, param_hint="--model-alias")
        if aliases.setdefault(name, model) != model:
            raise typer.BadParameter(f"{name!r} is given twice", param_hint="--model-alias")
    return aliases


def serve(
    worker: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL[,OPTION=VALUE]...",
            help="A vLLM, SGLang or TensorRT-LLM server; repeat it for each. It is asked for its "
            "KV events, unless events=, replay=, recover=, engine= or pod= tell; "
            "key= is its API key. role= is prefill, decode or both, and peer=HOST:PORT is where "
            "others pull its blocks from. Without any, kvatlas starts workers of its own.",
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME_OR_FOLDER",
            help=f"The model of kvatlas's own workers; tiny and tiny-hybrid need no download.  "
            f"[default: {DEFAULT_MODEL}]",
        ),
    ] = None,
    local_workers: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=64,
            help="The number of its own workers; 0 waits for the admin API.  [default: 2]",
        ),
    ] = None,
    workers_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A watched file with a worker on each line."),
    ] = None,
    workers_dns: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL[,OPTION=VALUE]...",
            help="A worker at each address of this host, as of a headless service.",
        ),
    ] = None,
    inference_pool: kubernetes.InferencePool = None,
    pod_selector: kubernetes.PodSelector = None,
    pod_port: kubernetes.PodPorts = None,
    pod_options: kubernetes.PodOptions = "",
    namespace: kubernetes.Namespace = None,
    kubeconfig: kubernetes.Kubeconfig = None,
    host: Host = "127.0.0.1",
    port: Port = 8080,
    tls_cert: ports.TlsCert = None,
    tls_key: ports.TlsKey = None,
    picker_port: ports.PickerPort = None,
    picker_host: ports.PickerHost = None,
    picker_tls_cert: ports.PickerTlsCert = None,
    picker_tls_key: ports.PickerTlsKey = None,
    picker_client_ca: ports.PickerClientCa = None,
    picker_fallbacks: ports.PickerFallbacks = 0,
    insecure_picker: ports.InsecurePicker = False,
    admin_host: Annotated[
        str, typer.Option(help="The address for the dashboard, /workers and /metrics.")
    ] = "127.0.0.1",
    admin_port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="The admin port.  [default: 9180, or else a free one]"),
    ] = None,
    processes: Annotated[
        int,
        typer.Option(
            min=1,
            max=64,
            help="How many processes share the public port. Above 1, one more chooses the workers.",
        ),
    ] = GatewaySettings.processes,
    policy: Annotated[
        str, typer.Option(metavar="NAME", help=f"One of {', '.join(POLICIES)}.")
    ] = GatewaySettings.policy,
    remote_prefill: Annotated[
        TransferMode | None,
        typer.Option(
            case_sensitive=False,
            help="When a prefill worker computes the prompt: if that is quicker, whenever it is "
            "safe, or never. If given, it also sets kvatlas's own workers up for that.  "
            "[default: auto]",
        ),
    ] = None,
    pull: Annotated[
        TransferMode | None,
        typer.Option(
            case_sensitive=False,
            help="When a worker fetches a prefix from a peer: if that is quicker, whenever it is "
            "safe, or never. If given, it also sets kvatlas's own workers up for that.  "
            "[default: auto]",
        ),
    ] = None,
    model_alias: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=MODEL",
            help="Serve MODEL when a client asks for NAME, in which * stands for any characters; "
            "repeat it for each.",
        ),
    ] = None,
    allowed_origins: Annotated[str, _cors_list("origins")] = "*",
    allowed_methods: Annotated[str, _cors_list("methods")] = "*",
    allowed_headers: Annotated[str, _cors_list("headers")] = "*",
    allow_credentials: Annotated[
        bool, typer.Option("--allow-credentials", help="Let browsers send their credentials.")
    ] = False,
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
            help="Valkey or Redis, through which replicas share their quotas and work in flight.",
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
    integrity_check: Annotated[
        IntegrityMode,
        typer.Option(
            case_sensitive=False,
            help="Test that a worker's cache hits do not change its answers, whenever it joins or "
            "restarts. With exclude, a worker that fails gets no requests.",
        ),
    ] = IntegrityMode.OFF,
    max_body_bytes: Annotated[
        int, typer.Option(min=1, help="Refuse larger requests.")
    ] = GatewaySettings.max_body_bytes,
    max_in_flight: Annotated[
        int, typer.Option(min=1, help="Answer 429 beyond so many requests in flight.")
    ] = GatewaySettings.max_in_flight,
    max_worker_requests: Annotated[
        int,
        typer.Option(
            min=1,
            help="The limit on each worker's requests. Without a queue, those of other senders "
            "count too.",
        ),
    ] = GatewaySettings.max_worker_requests,
    queue_seconds: Annotated[
        float,
        _seconds(
            "How long a request may wait in the gateway for a worker with room, by priority and "
            "fair share. With 0, requests go to the workers at once.",
            0,
        ),
    ] = GatewaySettings.queue_seconds,
    worker_timeout: Annotated[
        float, _seconds("How long a worker may be silent, before or within an answer.")
    ] = GatewaySettings.worker_timeout,
    client_timeout: Annotated[
        float, _seconds("How long a client may stop sending or reading.")
    ] = GatewaySettings.client_timeout,
    drain_seconds: Annotated[
        float, _seconds("How long answers in progress may take after SIGTERM.", 0)
    ] = GatewaySettings.drain_seconds,
    history: Annotated[
        int, typer.Option(min=0, max=10**6, help="Requests to keep for `kvatlas explain`.")
    ] = GatewaySettings.history,
    request_log: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Append each request's record as JSON; - is standard output."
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
    log_level: LogLevel = LogLevelName.INFO,
    config: Config = None,
) -> None:
    """Route OpenAI-style requests to the workers that have their prefix cached."""
    # This is imported here, so that other commands do not load Jinja and tokenizers.
    from kvatlas.gateway.app import running

    workers = worker_specs(worker, "--worker")
    dns_workers = worker_specs(workers_dns, "--workers-dns")
    policy = policy.strip().lower()
    if policy not in POLICIES:
        raise typer.BadParameter(f"choose one of {', '.join(POLICIES)}", param_hint="--policy")
    picker = ports.picker_settings(
        picker_host or host,
        picker_port,
        ports.certificate_files("--picker-tls", picker_tls_cert, picker_tls_key, picker_client_ca),
        picker_fallbacks,
        insecure_picker,
    )
    pods = kubernetes.pod_source(
        inference_pool,
        pod_selector,
        pod_port,
        pod_options,
        namespace,
        kubeconfig,
        must_fail_closed=picker is not None and tenants is not None,
    )
    has_named_workers = bool(workers or dns_workers or workers_file or pods)
    if has_named_workers and (model is not None or local_workers):
        message = "--model and --local-workers are for the workers that start when none is named"
        raise typer.BadParameter(message, param_hint="--worker")

    set_up_log(log_level)
    try:
        tenant_file = None if tenants is None else TenantFile(tenants)
    except ValueError as error:
        raise typer.BadParameter(
            f"{error}; `kvatlas tenants add` makes such a file", param_hint="--tenants"
        ) from None
    template_paths = by_model(chat_template)
    settings = GatewaySettings(
        workers,
        host=host,
        port=port,
        admin_host=admin_host,
        admin_port=admin_port,
        max_body_bytes=max_body_bytes,
        processes=processes,
        model_aliases=_read_aliases(model_alias),
        cors=CorsSettings(
            _read_list(allowed_origins, "--allowed-origins"),
            _read_list(allowed_methods, "--allowed-methods"),
            _read_list(allowed_headers, "--allowed-headers"),
            allow_credentials,
        ),
        peers=peer_urls(peers),
        tokenizers=tokenizer_sources(tokenizer),
        chat_templates={name: read_template(path) for name, path in template_paths.items()},
        tenants=tenant_file,
        allow_inconclusive=inconclusive is Inconclusive.ALLOW,
        integrity_check=integrity_check,
        workers_file=workers_file,
        workers_dns=workers_dns or (),
        pods=pods,
        certificate=ports.certificate_files("--tls", tls_cert, tls_key),
        picker=picker,
        policy=policy,
        transfer_rules=TransferRules(
            remote_prefill or TransferMode.AUTO, pull or TransferMode.AUTO
        ),
        shared_state=shared_state or None,
        admin_auth=AdminAuth(token, insecure_no_token),
        worker_key=worker_key,
        ca_file=ca_file,
        max_in_flight=max_in_flight,
        max_worker_requests=max_worker_requests,
        queue_seconds=queue_seconds,
        worker_timeout=worker_timeout,
        client_timeout=client_timeout,
        drain_seconds=drain_seconds,
        history=history,
        request_log=request_log and request_log.expanduser(),
        record_trace=record_trace and record_trace.expanduser(),
    )
    if has_named_workers or local_workers == 0:
        run_server(running(settings))
        return

    from kvatlas.cli.local_workers import fetch_model, running_with_local_workers, transfer_flags

    model = model or DEFAULT_MODEL
    try:
        flags, checkpoint = fetch_model(model)
    except ValueError as error:
        fail(error)
    template = template_paths.get(model) or template_paths.get("")
    if template:
        flags.append(f"--chat-template={template}")
    count = local_workers or 2
    handoffs = count > 1 and remote_prefill not in (None, TransferMode.NEVER)
    pulls = pull not in (None, TransferMode.NEVER)
    worker_flags = [
        flags + transfer_flags(number, handoffs=handoffs, pulls=pulls) for number in range(count)
    ]
    run_server(running_with_local_workers(settings, model, worker_flags, checkpoint))
