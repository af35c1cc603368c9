"""`kvatlas doctor`."""

import asyncio
import json
import logging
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
    worker_specs,
)
from kvatlas.cli.config import Config
from kvatlas.gateway.explaining.telling import printable
from kvatlas.gateway.settings import GatewaySettings
from kvatlas.web.admin_auth import AdminAuth


def doctor(
    worker: Annotated[
        list[str],
        typer.Option(
            metavar="URL[,OPTION=VALUE]...", help="As for `kvatlas serve`; repeat it for more."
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
    """Test each link from a worker's cache to a prediction, and say what mends a broken one.

    Exits with 1 if one is broken.
    """
    settings = GatewaySettings(
        worker_specs(worker, "--worker"),
        tokenizers=by_model(tokenizer),
        chat_templates={
            name: read_template(path) for name, path in by_model(chat_template).items()
        },
        admin_auth=AdminAuth(token),
        worker_key=worker_key,
        ca_file=ca_file,
    )
    logging.getLogger("kvatlas").addHandler(logging.NullHandler())  # the findings say it all
    raise typer.Exit(0 if asyncio.run(_run(settings, as_json=as_json)) else 1)


async def _run(settings: GatewaySettings, *, as_json: bool) -> bool:
    from kvatlas.gateway.doctor import State, examine  # so that other commands load no tokenizer

    def say(line: str) -> None:
        if not as_json:
            typer.echo(printable(line))

    results = []
    for spec in settings.workers:
        say(spec.url)
        findings = []
        async for finding in examine(spec, settings):
            findings.append(finding)
            say(f"  {finding.state:8}{finding.link:12}{finding.detail}")
            if finding.remedy and finding.state is not State.OK:
                say(f"{'':22}To mend it, {finding.remedy}")
        broken = [one.link for one in findings if one.state is State.BROKEN]
        say(f"Broken: {', '.join(broken)}." if broken else "No link is broken.")
        results.append(
            {"worker": spec.url, "broken": broken, "links": [one._asdict() for one in findings]}
        )
    if as_json:
        typer.echo(json.dumps(results, indent=2))
    return not any(result["broken"] for result in results)
