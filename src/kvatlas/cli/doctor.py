"""The command `kvatlas doctor`."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator
from typing import Annotated

import typer

from kvatlas.cli.common import (
    CaFile,
    ChatTemplates,
    Token,
    Tokenizers,
    WorkerKey,
    by_model,
    read_template,
    tokenizer_sources,
    worker_specs,
)
from kvatlas.cli.config import Config
from kvatlas.clients.credentials import Credentials
from kvatlas.doctor.findings import Finding, LinkState
from kvatlas.fleet.settings import FleetSettings
from kvatlas.terminal import printable
from kvatlas.tokenization.settings import TokenizerSettings


def doctor(
    worker: Annotated[
        list[str],
        typer.Option(
            metavar="URL[,OPTION=VALUE]...",
            help="A worker, as for `kvatlas serve`; repeat it for more.",
        ),
    ],
    tokenizer: Tokenizers = None,
    chat_template: ChatTemplates = None,
    as_json: Annotated[
        bool, typer.Option("--json", envvar="KVATLAS_DOCTOR_JSON", help="Print the result as JSON.")
    ] = False,
    token: Token = None,
    worker_key: WorkerKey = None,
    ca_file: CaFile = None,
    config: Config = None,
) -> None:
    """Test each link from a worker's cache to a prediction, and say how to fix a broken one.

    Workers that are set up for handoffs or pulls are also tested in pairs.
    The exit code is 1 if a link is broken.
    """
    settings = FleetSettings(
        workers=worker_specs(worker, "--worker"),
        worker_key=worker_key,
        own_credentials=Credentials(token, ca_file),
        ca_file=ca_file,
    )
    templates = {name: read_template(path) for name, path in by_model(chat_template).items()}
    tokenizers = TokenizerSettings(tokenizer_sources(tokenizer), templates)
    # The findings say everything that the log would.
    logging.getLogger("kvatlas").addHandler(logging.NullHandler())
    is_healthy = asyncio.run(_examine_all(settings, tokenizers, as_json=as_json))
    raise typer.Exit(0 if is_healthy else 1)


async def _examine_all(
    settings: FleetSettings, tokenizers: TokenizerSettings, *, as_json: bool
) -> bool:
    # These are imported here, so that other commands need not load a tokenizer.
    from kvatlas.doctor.checks import examine, polled_workers
    from kvatlas.doctor.pair_checks import examine_pair, pairs_to_check

    def say(line: str) -> None:
        if not as_json:
            typer.echo(printable(line))

    async def report(title: str, checks: AsyncIterator[Finding]) -> dict[str, object]:
        say(title)
        findings = []
        async for finding in checks:
            findings.append(finding)
            say(f"  {finding.state:8}{finding.link:12}{finding.detail}")
            if finding.remedy and finding.state is not LinkState.OK:
                say(f"{'':22}To fix it, {finding.remedy}")
        broken = [finding.link for finding in findings if finding.state is LinkState.BROKEN]
        say(f"Broken: {', '.join(broken)}." if broken else "No link is broken.")
        return {"broken": broken, "links": [finding._asdict() for finding in findings]}

    results: list[dict[str, object]] = []
    for spec in settings.workers:
        result = await report(spec.url, examine(spec, settings, tokenizers))
        results.append({"worker": spec.url, **result})
    if len(settings.workers) > 1:
        async with polled_workers(settings) as workers:
            for pair in pairs_to_check(workers):
                result = await report(pair.title, examine_pair(pair))
                ends = {"worker": pair.receiver.url, "source": pair.sender.url}
                results.append({**ends, "transfer": pair.kind, **result})
    if as_json:
        typer.echo(json.dumps(results, indent=2))
    return not any(result["broken"] for result in results)
