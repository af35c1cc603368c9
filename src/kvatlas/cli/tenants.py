"""The `kvatlas tenants` commands, which edit a tenant file."""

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
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Edit the tenant file that `kvatlas serve --tenants` reads.",
)

_Name = Annotated[str, typer.Argument(metavar="NAME", help="The tenant's name.")]
_File = Annotated[Path, typer.Option("--file", metavar="FILE", help="The tenant file.")]


def _short_hash(digest: str) -> str:
    """Return the start of a key's hash, by which `list` shows the key and `remove` takes it."""
    return digest[:8].lower()


def _describe_allowed(names: list[str] | None) -> str:
    return "all" if names is None else ascii(names)


@contextlib.contextmanager
def _editing_or_exit(file: Path, *, create: bool = False) -> Iterator[TenantConfig]:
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
        list[str] | None,
        typer.Option(help="A model that the tenant may use. Repeatable.  [default: all]"),
    ] = None,
    adapter: Annotated[
        list[str] | None,
        typer.Option(
            help="A LoRA adapter that the tenant may use, or '' for none. Repeatable.  "
            "[default: all]"
        ),
    ] = None,
    max_in_flight: Annotated[
        int | None,
        typer.Option(
            min=1, help="The most requests that the tenant may have in flight on each replica."
        ),
    ] = None,
) -> None:
    """Add a tenant, or another key for a tenant, and print the key. It is not shown again."""
    key = f"kva_{secrets.token_hex(24)}"
    with _editing_or_exit(file, create=True) as config:
        tenant = config.tenants.setdefault(name, Tenant(keys=[], id=secrets.token_hex(8)))
        tenant.keys.append(key_digest(key))
        if model:
            tenant.models = model
        if adapter:
            tenant.adapters = [lora for lora in adapter if lora]
        if max_in_flight:
            tenant.max_in_flight = max_in_flight
    if len(tenant.keys) > 1:
        typer.echo(
            f"{name} has {len(tenant.keys)} keys now. The earlier keys still work.", err=True
        )
    typer.echo(key)


@tenants.command("list")
def list_tenants(file: _File) -> None:
    """Show the tenants, with the start of each key's hash."""
    try:
        config = read(file)
    except ValueError as error:
        fail(error)
    for name, tenant in config.tenants.items():
        keys = " ".join(map(_short_hash, tenant.keys)) or "none"
        models = _describe_allowed(tenant.models)
        adapters = _describe_allowed(tenant.adapters)
        limit = tenant.max_in_flight or "any"
        typer.echo(f"{name}: keys {keys}; models {models}; adapters {adapters}; in flight {limit}")


@tenants.command()
def remove(
    name: _Name,
    file: _File,
    key: Annotated[
        str | None,
        typer.Option(metavar="HASH", help="Remove only the key whose hash `list` shows as HASH."),
    ] = None,
) -> None:
    """Remove a tenant, or one of its keys."""
    with _editing_or_exit(file) as config:
        tenant = config.tenants.get(name)
        if tenant is None:
            raise ValueError(f"{file} has no tenant {name!r}")
        if key is None:
            del config.tenants[name]
            return
        kept = [digest for digest in tenant.keys if _short_hash(digest) != key.strip().lower()]
        if kept == tenant.keys:
            raise ValueError(f"{name} has no such key; `kvatlas tenants list` shows its keys")
        tenant.keys = kept


@tenants.command()
def rotate(file: _File) -> None:
    """Replace the secret from which the salts are derived.

    API keys keep working, but every tenant loses its cached prompts and stored responses.
    """
    with _editing_or_exit(file) as config:
        config.secret = secrets.token_hex(32)
