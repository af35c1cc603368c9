"""`kvatlas audit`."""

import asyncio
import json
import re
from typing import Annotated
from urllib.parse import urlsplit

import typer

from kvatlas.cli.config import Config
from kvatlas.feeds.endpoint import base_url, check_url

_HEADER = re.compile(r"([\w-]+):\s*([ -~]*)", re.ASCII)


def audit(
    url: Annotated[
        str, typer.Argument(metavar="URL", help="An OpenAI-compatible server or gateway.")
    ],
    key: Annotated[
        list[str] | None,
        typer.Option(
            envvar="KVATLAS_AUDIT_KEYS", help="An API key. Give two tenants' to compare them."
        ),
    ] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(help="A model to test; repeat it.  [default: the first four]"),
    ] = None,
    metrics: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL",
            help="An engine's Prometheus page; repeat it for each.  [default: URL/metrics]",
        ),
    ] = None,
    header: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME:VALUE", help="For every request, as to choose a replica."),
    ] = None,
    evict: Annotated[
        int,
        typer.Option(
            min=0,
            metavar="TOKENS",
            help="Also test slower tiers, by sending so many tokens after A. "
            "This evicts everyone's cache.",
        ),
    ] = 0,
    max_requests: Annotated[int, typer.Option(min=1, help="The budget.")] = 8000,
    max_tokens: Annotated[
        int, typer.Option(min=1, help="The budget of prompt tokens.")
    ] = 10_000_000,
    longest_prompt: Annotated[
        int, typer.Option(min=256, help="In tokens; prompts grow to this until they hit.")
    ] = 4096,
    as_json: Annotated[
        bool, typer.Option("--json", envvar="KVATLAS_AUDIT_JSON", help="Print the result as JSON.")
    ] = False,
    config: Config = None,
) -> None:
    """Test whether callers of a live server can hit each other's cache.

    Exits with 0 if they are isolated, 1 for a leak, 2 if it cannot start, and 3 if it cannot tell.
    """
    from kvatlas.audit import run  # so that other commands load no HTTP client
    from kvatlas.audit.models import AuditError

    keys, flag = [one.strip() for one in key or ()], "URL"
    try:
        url, flag = base_url(check_url(url.strip())), "--metrics"
        pages = [
            one if urlsplit(check_url(one)).path.strip("/") else f"{base_url(one)}/metrics"
            for one in metrics or ()
        ]
        flag = "--key"
        if (
            len(keys) > 2
            or len(set(keys)) < len(keys)
            or not all(re.fullmatch("[!-~]+", k) for k in keys)
        ):
            raise ValueError("give one key or two different ones, of visible ASCII characters")
        flag, headers = "--header", [_HEADER.fullmatch(one.strip()) for one in header or ()]
        if not all(headers):
            raise ValueError("expected NAME:VALUE")
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=flag) from None
    named = {one[1].lower(): one[2] for one in headers if one}
    settings = run.AuditSettings(
        url, keys, model or (), pages, named, evict, max_requests, max_tokens, longest_prompt
    )
    try:
        report = asyncio.run(run.audit(settings, lambda line: typer.echo(line, err=True)))
    except AuditError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None
    typer.echo(json.dumps(report.as_json(), indent=2) if as_json else f"\n{report.as_text()}")
    raise typer.Exit(report.exit_code)
