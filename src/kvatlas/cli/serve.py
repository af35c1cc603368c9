"""`kvatlas serve`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from kvatlas.cli.common import (
    DEFAULT_MODEL,
    Host,
    Port,
    fail,
    peer_urls,
    read_template,
    run_server,
    set_up_log,
)


class Inconclusive(StrEnum):
    REFUSE = "refuse"
    ALLOW = "allow"


def serve(
    worker: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL[,OPTION=VALUE]...",
            help="A vLLM, SGLang or TensorRT-LLM server; repeat it for each. It is asked for its "
            "KV events, unless events=, replay=, recover=, engine= or pod= tell. "
            "Without any, kvatlas starts workers of its own.",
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
        int | None, typer.Option(min=1, max=64, help="How many of them.  [default: 2]")
    ] = None,
    host: Host = "127.0.0.1",
    port: Port = 8080,
    admin_host: Annotated[
        str, typer.Option(help="The address for /workers and /metrics.")
    ] = "127.0.0.1",
    admin_port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="Their port.  [default: 9180, or else a free one]"),
    ] = None,
    tokenizer: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[MODEL=]NAME_OR_FOLDER",
            help="Where to load a tokenizer from, if not from where the worker loaded its model.",
        ),
    ] = None,
    chat_template: Annotated[
        list[str] | None,
        typer.Option(metavar="[MODEL=]FILE", help="The file that the workers got with this flag."),
    ] = None,
    peers: Annotated[
        str,
        typer.Option(
            metavar="URL,...",
            help="The admin ports of other replicas, whose blocks are copied at the start.",
            show_default=False,
        ),
    ] = "",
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
    max_body_bytes: Annotated[int, typer.Option(min=1, help="Refuse larger requests.")] = 64 << 20,
) -> None:
    """Route OpenAI-style requests to the workers that have their prefix cached."""
    # Imported here, so that other commands do not load Jinja and tokenizers.
    from kvatlas.gateway.app import running
    from kvatlas.gateway.settings import Settings, WorkerSpec
    from kvatlas.tenants.file import Watched

    try:
        workers = [WorkerSpec.parse(text) for text in worker or ()]
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--worker") from None
    if workers and (model is not None or local_workers is not None):
        message = "--model and --local-workers are for the workers that start when none is named"
        raise typer.BadParameter(message, param_hint="--worker")
    urls = [spec.base_url for spec in workers]
    if twice := next((url for url in urls if urls.count(url) > 1), None):
        raise typer.BadParameter(f"{twice} is named twice", param_hint="--worker")

    set_up_log()
    try:
        watched = None if tenants is None else Watched(tenants)
    except ValueError as error:
        raise typer.BadParameter(
            f"{error}; `kvatlas tenants add` makes such a file", param_hint="--tenants"
        ) from None
    paths = _by_model(chat_template)
    settings = Settings(
        workers,
        host=host,
        port=port,
        admin_host=admin_host,
        admin_port=admin_port,
        max_body_bytes=max_body_bytes,
        peers=peer_urls(peers),
        tokenizers=_by_model(tokenizer),
        chat_templates={name: read_template(path) for name, path in paths.items()},
        tenants=watched,
        allow_inconclusive=inconclusive is Inconclusive.ALLOW,
    )
    if workers:
        run_server(running(settings))
        return

    from kvatlas.cli.trial import prepare, trial

    model = model or DEFAULT_MODEL
    try:
        flags, checkpoint = prepare(model)
    except ValueError as error:
        fail(error)
    if template := paths.get(model) or paths.get(""):
        flags.append(f"--chat-template={template}")
    run_server(trial(settings, model, local_workers or 2, flags, checkpoint))


def _by_model(values: list[str] | None) -> dict[str, str]:
    """The empty name stands for every model."""
    found = {}
    for value in values or ():
        model, separator, rest = value.partition("=")
        named = separator and not Path(value).exists()
        found[model if named else ""] = rest if named else value
    return found
