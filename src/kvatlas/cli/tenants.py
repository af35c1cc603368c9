"""The `kvatlas tenants` commands, which edit a tenant file."""

import contextlib
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from kvatlas.cli.common import fail
from kvatlas.routing.admission.limits import Priority
from kvatlas.tenants.config import (
    MAX_ALLOWANCE,
    MAX_WEIGHT,
    MIN_WEIGHT,
    Tenant,
    TenantConfig,
    checked_tenant_header,
    key_digest,
)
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


def _allowance(what: str) -> Any:
    return typer.Option(
        min=0,
        max=MAX_ALLOWANCE,
        metavar="N",
        help=f"The {what} that the tenant may use in a minute, or 0 for any number.",
    )


def _check_weight(weight: float | None) -> float | None:
    if weight is not None and not MIN_WEIGHT <= weight <= MAX_WEIGHT:  # NaN fails this test too.
        raise typer.BadParameter(f"it must be from {MIN_WEIGHT} to {MAX_WEIGHT:.0f}")
    return weight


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
            min=1,
            help="The most requests that the tenant may have in flight or in the queue, on each "
            "replica.",
        ),
    ] = None,
    priority: Annotated[
        Priority | None,
        typer.Option(
            case_sensitive=False,
            help="The tenant's priority in the queue, which a header may lower.  [default: normal]",
        ),
    ] = None,
    weight: Annotated[
        float | None,
        typer.Option(
            metavar="N",
            callback=_check_weight,
            help="The tenant's share beside others of its priority.  [default: 1]",
        ),
    ] = None,
    requests_per_minute: Annotated[int | None, _allowance("requests")] = None,
    tokens_per_minute: Annotated[int | None, _allowance("prompt and output tokens")] = None,
    tenant_header: Annotated[
        str | None,
        typer.Option(
            metavar="HEADER",
            help="Trust this tenant, which is a proxy, to name its own tenants in this header. "
            "'' ends that.",
        ),
    ] = None,
    new_key: Annotated[
        bool, typer.Option(help="With --no-new-key, only an existing tenant's settings change.")
    ] = True,
) -> None:
    """Add a tenant, or another key for a tenant, and print the key. It is not shown again."""
    key = f"kva_{secrets.token_hex(24)}"
    with _editing_or_exit(file, create=new_key) as config:
        if not new_key and name not in config.tenants:
            raise ValueError(f"{file} has no tenant {name!r}")
        tenant = config.tenants.setdefault(name, Tenant(keys=[], id=secrets.token_hex(8)))
        if new_key:
            tenant.keys.append(key_digest(key))
        if model:
            tenant.models = model
        if adapter:
            tenant.adapters = [lora for lora in adapter if lora]
        tenant.max_in_flight = max_in_flight or tenant.max_in_flight
        tenant.priority = priority or tenant.priority
        tenant.weight = weight or tenant.weight
        if requests_per_minute is not None:
            tenant.requests_per_minute = requests_per_minute or None
        if tokens_per_minute is not None:
            tenant.tokens_per_minute = tokens_per_minute or None
        if tenant_header is not None:
            tenant.tenant_header = checked_tenant_header(tenant_header) if tenant_header else None
    if not new_key:
        return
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
        typer.echo(f"{name}: {'; '.join(_describe(tenant))}")


def _describe(tenant: Tenant) -> Iterator[str]:
    yield f"keys {' '.join(map(_short_hash, tenant.keys)) or 'none'}"
    yield f"models {_describe_allowed(tenant.models)}"
    yield f"adapters {_describe_allowed(tenant.adapters)}"
    yield f"in flight {tenant.max_in_flight or 'any'}"
    if tenant.priority is not Priority.NORMAL:
        yield f"priority {tenant.priority}"
    if tenant.weight != 1:
        yield f"weight {tenant.weight:g}"
    if tenant.requests_per_minute:
        yield f"{tenant.requests_per_minute} requests a minute"
    if tenant.tokens_per_minute:
        yield f"{tenant.tokens_per_minute} tokens a minute"
    if tenant.tenant_header:
        yield f"names tenants in {tenant.tenant_header}"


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
