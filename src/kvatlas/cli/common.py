"""What the commands that run a server share."""

import logging
import os
import re
from contextlib import AbstractAsyncContextManager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from kvatlas.clients.credentials import Credentials
from kvatlas.engines import ENGINES
from kvatlas.feeds.endpoint import check_url
from kvatlas.fleet.settings import WorkerSpec
from kvatlas.web.server import StartupError, run_until_signalled

if TYPE_CHECKING:
    from kvatlas.tokenization.template import ChatTemplate

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="The port; 0 takes a free one.")]


def _secret(context: typer.Context, option: typer.CallbackParam, text: str | None) -> str | None:
    """One that comes from a file has often kept its line break."""
    if text == os.environ.get(str(option.envvar)):  # the command's own variable goes before that
        text = os.environ.get(f"{context.auto_envvar_prefix}_{option.name}".upper()) or text
    if text is not None and not re.fullmatch("[!-~]+", text := text.strip()):
        raise typer.BadParameter("it must be one word of visible ASCII characters")
    return text


def _authorities(path: str | None) -> str | None:
    try:
        if path is not None:
            _ = Credentials(ca_file=(path := os.path.expanduser(path))).tls  # noqa: PTH111
    except OSError as error:
        raise typer.BadParameter(f"{path}: {error.strerror or error}") from None
    return path


Token = Annotated[
    str | None,
    typer.Option(
        envvar="KVATLAS_TOKEN",
        callback=_secret,
        help="What kvatlas's own servers ask of each other and of operators, away from loopback.",
    ),
]
NoToken = Annotated[
    bool, typer.Option("--insecure-no-token", help="Do without it, also away from loopback.")
]
WorkerKey = Annotated[
    str | None,
    typer.Option(envvar="KVATLAS_WORKER_KEY", callback=_secret, help="The engines' --api-key."),
]
CaFile = Annotated[
    str | None,
    typer.Option(
        metavar="FILE",
        callback=_authorities,
        help="Further certificates to trust for HTTPS, in PEM.",
    ),
]
Tokenizers = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[MODEL=]NAME_OR_FOLDER",
        help="Where to load a tokenizer from, if not from where the worker loaded its model.",
    ),
]
ChatTemplates = Annotated[
    list[str] | None,
    typer.Option(metavar="[MODEL=]FILE", help="The file that the workers got with this flag."),
]


EngineName = StrEnum("EngineName", {name: name for name in ENGINES})  # type: ignore[misc]


def set_up_log(*, quiet: bool = False) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("kvatlas").setLevel(logging.WARNING if quiet else logging.INFO)


def fail(error: Exception) -> NoReturn:
    typer.echo(f"Error: {error}", err=True)
    raise typer.Exit(1) from None


def run_server(service: AbstractAsyncContextManager[object]) -> None:
    try:
        run_until_signalled(service)
    except StartupError as error:
        fail(error)


def split_commas(text: str) -> list[str]:
    return [entry.strip() for entry in text.split(",") if entry.strip()]


def peer_urls(text: str) -> list[str]:
    try:
        return [check_url(url) for url in split_commas(text)]
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--peers") from None


def read_template(path: str) -> "ChatTemplate":
    from kvatlas.tokenization.template import ChatTemplate

    try:
        return ChatTemplate(Path(path).expanduser().read_text("utf-8-sig"))
    except (OSError, ValueError, RuntimeError) as error:  # the last is for an unknown ~user
        why = error.strerror if isinstance(error, OSError) else error
        raise typer.BadParameter(f"{path}: {why}", param_hint="--chat-template") from None


def by_model(values: list[str] | None) -> dict[str, str]:
    """The empty name stands for every model."""
    found = {}
    for value in values or ():
        model, separator, rest = value.partition("=")
        named = separator and not Path(value).exists()
        found[model if named else ""] = rest if named else value
    return found


def worker_specs(texts: list[str] | None, flag: str) -> list[WorkerSpec]:
    try:
        specs = [WorkerSpec.parse(text) for text in texts or ()]
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=flag) from None
    urls = [spec.base_url for spec in specs]
    if twice := next((url for url in urls if urls.count(url) > 1), None):
        raise typer.BadParameter(f"{twice} is named twice", param_hint=flag)
    return specs
