"""`kvatlas tenants`."""

import contextlib
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from kvatlas.cli.common import fail
from kvatlas.tenants.config import Tenant, TenantConfig, key_digest
from kvatlas.tenants.file import editing, read

tenants = typer.Typer(
    no_args_is_help=True, rich_markup_mode=None, help="Edit the file of `kvatlas serve --tenants`."
)

_Name = Annotated[str, typer.Argument(metavar="NAME", help="The tenant.")]
_File = Annotated[Path, typer.Option("--file", metavar="FILE", help="The tenant file.")]
_SHOWN_DIGITS = 8


@contextlib.contextmanager
def _editing(file: Path, *, create: bool = False) -> Iterator[TenantConfig]:
    try:
        with editing(file, create=create) as config:
            yield config
    except ValueError as error:
        fail(error)


@tenants.command()
def add(
    name: _Name,
    file: _File,
    model: Annotated[
        list[str] | None, typer.Option(help="One that it may use; repeat it.  [default: all]")
    ] = None,
    adapter: Annotated[
        list[str] | None,
        typer.Option(help="One that it may use; repeat it, or give '' for none.  [default: all]"),
    ] = None,
    max_in_flight: Annotated[
        int | None, typer.Option(min=1, help="Its requests at a time, on each replica.")
    ] = None,
) -> None:
    """Add a tenant, or a further key for one, and print the key. It is not shown again."""
    key = f"kva_{secrets.token_hex(24)}"
    with _editing(file, create=True) as config:
        tenant = config.tenants.setdefault(name, Tenant([], secrets.token_hex(8)))
        tenant.keys.append(key_digest(key))
        tenant.models = model or tenant.models
        tenant.adapters = [one for one in adapter if one] if adapter else tenant.adapters
        tenant.max_in_flight = max_in_flight or tenant.max_in_flight
    if len(tenant.keys) > 1:
        typer.echo(f"{name} has {len(tenant.keys)} keys now; its others still work.", err=True)
    typer.echo(key)


@tenants.command("list")
def list_tenants(file: _File) -> None:
    """Show the tenants, with the start of each key's hash."""
    try:
        config = read(file)
    except ValueError as error:
        fail(error)
    for name, tenant in config.tenants.items():
        keys = " ".join(digest[:_SHOWN_DIGITS].lower() for digest in tenant.keys) or "none"
        models, adapters = (
            "all" if one is None else ascii(one) for one in (tenant.models, tenant.adapters)
        )
        limit = tenant.max_in_flight or "any"
        typer.echo(f"{name}: keys {keys}; models {models}; adapters {adapters}; in flight {limit}")


@tenants.command()
def remove(
    name: _Name,
    file: _File,
    key: Annotated[
        str | None, typer.Option(metavar="HASH", help="Only this key, as `list` shows it.")
    ] = None,
) -> None:
    """Remove a tenant, or one of its keys."""
    with _editing(file) as config:
        if (tenant := config.tenants.get(name)) is None:
            raise ValueError(f"{file} has no tenant {name!r}")
        if key is None:
            del config.tenants[name]
            return
        kept = [one for one in tenant.keys if one[:_SHOWN_DIGITS].lower() != key.strip().lower()]
        if kept == tenant.keys:
            raise ValueError(f"{name} has no such key; `kvatlas tenants list` shows its keys")
        tenant.keys = kept


@tenants.command()
def rotate(file: _File) -> None:
    """Replace the secret behind the salts. Keys stay; cache and stored responses are lost."""
    with _editing(file) as config:
        config.secret = secrets.token_hex(32)
