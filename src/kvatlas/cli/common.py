"""The options and helpers that several commands share."""

import os
import re
from collections import Counter
from contextlib import AbstractAsyncContextManager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from kvatlas.cli.log import log_to_stderr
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


def _check_secret(
    context: typer.Context, option: typer.CallbackParam, text: str | None
) -> str | None:
    """Strip a token or key, since one that comes from a file has often kept its line break."""
    # The command's own variable goes before the one that all commands share.
    if text == os.environ.get(str(option.envvar)):
        text = os.environ.get(f"{context.auto_envvar_prefix}_{option.name}".upper()) or text
    if text is None:
        return None
    if not re.fullmatch("[!-~]+", text.strip()):
        raise typer.BadParameter("it must be one word of visible ASCII characters")
    return text.strip()


def _check_ca_file(path: str | None) -> str | None:
    if path is None:
        return None
    path = os.path.expanduser(path)  # noqa: PTH111
    try:
        _ = Credentials(ca_file=path).tls
    except OSError as error:
        raise typer.BadParameter(f"{path}: {error.strerror or error}") from None
    return path


def tokenizer_sources(values: list[str] | None) -> dict[str, str]:
    """Read the values of `--tokenizer`, and refuse a mistyped path at once.

    A name on Hugging Face can only be checked by loading it.
    """
    sources = by_model(values)
    for source in sources.values():
        is_path = source.startswith(("/", ".", "~")) or source.count("/") > 1
        is_path = is_path or os.path.exists(source)  # noqa: PTH110
        if not source or (is_path and not os.path.isdir(os.path.expanduser(source))):  # noqa: PTH111, PTH112
            message = f"{source!r} is not a folder on this machine"
            raise typer.BadParameter(message, param_hint="--tokenizer")
    return sources


class LogLevelName(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


LogLevel = Annotated[
    LogLevelName, typer.Option(case_sensitive=False, help="The least severe messages to log.")
]
Token = Annotated[
    str | None,
    typer.Option(
        envvar="KVATLAS_TOKEN",
        callback=_check_secret,
        help="The token that kvatlas's servers ask of each other and of operators. "
        "It is required away from loopback.",
    ),
]
NoToken = Annotated[
    bool, typer.Option("--insecure-no-token", help="Ask for no token, even away from loopback.")
]
WorkerKey = Annotated[
    str | None,
    typer.Option(
        envvar="KVATLAS_WORKER_KEY", callback=_check_secret, help="The engines' --api-key."
    ),
]
CaFile = Annotated[
    str | None,
    typer.Option(
        metavar="FILE",
        callback=_check_ca_file,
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


def set_up_log(level: LogLevelName) -> None:
    log_to_stderr(level.upper())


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
    except (OSError, ValueError, RuntimeError) as error:  # The last is for an unknown ~user.
        why = error.strerror if isinstance(error, OSError) else error
        raise typer.BadParameter(f"{path}: {why}", param_hint="--chat-template") from None


def by_model(values: list[str] | None) -> dict[str, str]:
    """Read values of the form `[MODEL=]VALUE`. The empty name stands for every model."""
    found = {}
    for value in values or ():
        model, separator, rest = value.partition("=")
        if separator and not os.path.exists(value):  # noqa: PTH110
            found[model] = rest
        else:
            found[""] = value
    return found


def worker_specs(texts: list[str] | None, flag: str) -> list[WorkerSpec]:
    try:
        specs = [WorkerSpec.parse(text) for text in texts or ()]
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=flag) from None
    urls = [spec.base_url for spec in specs]
    for url, count in Counter(urls).items():
        if count > 1:
            raise typer.BadParameter(f"{url} is named twice", param_hint=flag)
    return specs
