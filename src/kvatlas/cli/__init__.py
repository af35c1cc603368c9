"""The `kvatlas` command, with one module for each subcommand."""

from importlib.metadata import version
from typing import Annotated

import typer

from kvatlas.cli.audit import audit
from kvatlas.cli.doctor import doctor
from kvatlas.cli.explain import explain
from kvatlas.cli.index import index
from kvatlas.cli.relay import relay
from kvatlas.cli.serve import serve
from kvatlas.cli.simulate import simulate
from kvatlas.cli.tenants import tenants
from kvatlas.cli.worker import worker

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    # A traceback with local variables would print prompts and salts.
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "auto_envvar_prefix": "KVATLAS"},
)
app.command()(serve)
app.command()(doctor)
app.command()(explain)
app.command()(index)
app.command()(relay)
app.command()(worker)
app.command()(audit)
app.command()(simulate)
app.add_typer(tenants, name="tenants")


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"kvatlas {version('kvatlas')}")
        raise typer.Exit


@app.callback()
def _options(
    show_version: Annotated[
        bool,
        typer.Option(
            "--version",
            callback=_print_version,
            # A variable that happens to be set must not stop every command from running.
            allow_from_autoenv=False,
            help="Print the version.",
        ),
    ] = False,
) -> None:
    """Know what every LLM worker has in its prefix cache, and route requests on it."""


def main() -> None:
    app(prog_name="kvatlas")
