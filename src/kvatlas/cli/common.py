"""What the commands that run a server share."""

import logging
from contextlib import AbstractAsyncContextManager
from typing import Annotated

import typer

from kvatlas.web.server import StartupError, run_until_signalled

Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="The port; 0 takes a free one.")]


def run_server(service: AbstractAsyncContextManager[object]) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("kvatlas").setLevel(logging.INFO)
    try:
        run_until_signalled(service)
    except StartupError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None
