"""The `kvatlas audit` command."""

import asyncio
import contextlib
import json
import re
from functools import partial
from typing import Annotated

import typer

from kvatlas.audit.checks import AuditCheck
from kvatlas.cli.config import Config
from kvatlas.feeds.endpoint import base_url, check_url
from kvatlas.terminal import printable

_HEADER = re.compile(r"([\w-]+):\s*([ -~]*)", re.ASCII)
_INTERRUPTED = 130
_KEY = re.compile("[!-~]+")


def audit(
    url: Annotated[
        str, typer.Argument(metavar="URL", help="An OpenAI-compatible server or gateway.")
    ],
    check: Annotated[
        list[AuditCheck] | None,
        typer.Option(
            case_sensitive=False,
            help="What to test: that callers cannot hit each other's cache, or that a hit does not "
            "change the answer. Repeatable.  [default: isolation]",
        ),
    ] = None,
    key: Annotated[
        list[str] | None,
        typer.Option(
            envvar="KVATLAS_AUDIT_KEYS",
            help="An API key. Repeat the option with a second tenant's key to compare the two.",
        ),
    ] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(help="A model to test. Repeatable.  [default: the first four]"),
    ] = None,
    metrics: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL",
            help="An engine, or its Prometheus page, whose counters show cache hits. "
            "Repeat the option for each engine.  [default: the audited server]",
        ),
    ] = None,
    header: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME:VALUE",
            help="A header to send with every request, for example to choose a replica.",
        ),
    ] = None,
    evict: Annotated[
        int,
        typer.Option(
            min=0,
            metavar="TOKENS",
            help="Also test the slower cache tiers, by sending this many tokens to push a prompt "
            "off the device. This evicts everyone's cache.",
        ),
    ] = 0,
    max_requests: Annotated[int, typer.Option(min=1, help="The most requests to send.")] = 8000,
    max_tokens: Annotated[
        int, typer.Option(min=1, help="The most prompt tokens to send in all.")
    ] = 10_000_000,
    longest_prompt: Annotated[
        int, typer.Option(min=256, help="Prompts grow up to this many tokens until a repeat hits.")
    ] = 4096,
    as_json: Annotated[
        bool, typer.Option("--json", envvar="KVATLAS_AUDIT_JSON", help="Print the result as JSON.")
    ] = False,
    config: Config = None,
) -> None:
    """Test a live server's prefix cache for leaks between callers, or for changed answers.

    The exit code is 0 if all is well, 1 for a leak or a changed answer, 2 if the audit cannot
    start, and 3 if the result is inconclusive. Ctrl-C prints the results so far.
    """
    # These are imported here, so that other commands load no HTTP client.
    from kvatlas.audit import run
    from kvatlas.audit.discovery import AuditError

    settings = run.AuditSettings(
        url=base_url(_checked_url(url.strip(), "URL")),
        metrics=[_checked_url(page, "--metrics") for page in metrics or ()],
        keys=_checked_keys(key or []),
        headers=_parse_headers(header or []),
        models=model or (),
        evict=evict,
        max_requests=max_requests,
        max_tokens=max_tokens,
        longest_prompt=longest_prompt,
        checks=check or [AuditCheck.ISOLATION],
    )
    report = settings.new_report()
    try:
        with contextlib.suppress(KeyboardInterrupt):
            asyncio.run(run.audit(settings, partial(typer.echo, err=True), report))
    except AuditError as error:
        typer.echo(printable(f"Error: {error}"), err=True)
        raise typer.Exit(2) from None
    typer.echo(json.dumps(report.as_json(), indent=2) if as_json else f"\n{report.as_text()}")
    raise typer.Exit(report.exit_code if report.is_complete else _INTERRUPTED)


def _checked_url(url: str, flag: str) -> str:
    try:
        return check_url(url)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=flag) from None


def _checked_keys(values: list[str]) -> list[str]:
    keys = [value.strip() for value in values]
    if len(keys) > 2 or len(set(keys)) < len(keys):
        raise typer.BadParameter("give one key, or two different keys", param_hint="--key")
    if not all(map(_KEY.fullmatch, keys)):
        message = "a key must be one word of visible ASCII characters"
        raise typer.BadParameter(message, param_hint="--key")
    return keys


def _parse_headers(values: list[str]) -> dict[str, str]:
    headers = {}
    for value in values:
        match = _HEADER.fullmatch(value.strip())
        if match is None:
            raise typer.BadParameter("expected NAME:VALUE", param_hint="--header")
        headers[match[1].lower()] = match[2]
    return headers
