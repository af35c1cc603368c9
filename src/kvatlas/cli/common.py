"""What the commands that run a server share."""

import logging
from contextlib import AbstractAsyncContextManager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from kvatlas.feeds.endpoint import check_url
from kvatlas.web.server import StartupError, run_until_signalled

if TYPE_CHECKING:
    from kvatlas.prompts.template import ChatTemplate

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="The port; 0 takes a free one.")]


class EngineName(StrEnum):
    VLLM = "vllm"
    SGLANG = "sglang"
    TRTLLM = "trtllm"
    KVATLAS = "kvatlas"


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
    from kvatlas.prompts.template import ChatTemplate

    try:
        return ChatTemplate(Path(path).expanduser().read_text("utf-8-sig"))
    except (OSError, ValueError, RuntimeError) as error:  # the last is for an unknown ~user
        why = error.strerror if isinstance(error, OSError) else error
        raise typer.BadParameter(f"{path}: {why}", param_hint="--chat-template") from None
