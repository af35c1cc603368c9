"""The command `kvatlas explain`."""

import asyncio
from typing import Annotated
from urllib.parse import urlencode

import msgspec
import typer

from kvatlas.cli.common import CaFile, Token, fail
from kvatlas.cli.config import Config
from kvatlas.clients.credentials import Credentials
from kvatlas.feeds.endpoint import check_url
from kvatlas.gateway.observability.format import format_record
from kvatlas.gateway.observability.record import RequestRecord
from kvatlas.gateway.settings import DEFAULT_ADMIN_PORT

_PROBLEMS_BY_STATUS: dict[int | None, str] = {
    401: "it needs its --token",
    404: "that is no admin port",
}


def explain(
    request_id: Annotated[
        str, typer.Argument(metavar="REQUEST_ID", help="The answer's x-request-id header.")
    ],
    admin: Annotated[
        list[str] | None,
        typer.Option(
            "--admin",
            "--admin-url",
            metavar="URL",
            help="The admin port; repeat it for each replica.  "
            f"[default: http://127.0.0.1:{DEFAULT_ADMIN_PORT}]",
        ),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", envvar="KVATLAS_EXPLAIN_JSON", help="Print a line of JSON.")
    ] = False,
    token: Token = None,
    ca_file: CaFile = None,
    config: Config = None,
) -> None:
    """Say why a request hit as much of the cache as it did, and why on that worker."""
    try:
        urls = [
            check_url(url.strip()).rstrip("/")
            for url in admin or [f"http://127.0.0.1:{DEFAULT_ADMIN_PORT}"]
        ]
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--admin") from None
    request_id = request_id.strip()
    if not request_id:
        raise typer.BadParameter("it is empty", param_hint="REQUEST_ID")
    records, problems = asyncio.run(_fetch(urls, request_id, Credentials(token, ca_file)))
    if not records:
        unknown = f"no request {request_id!a} is known; it may be unfinished, too old, or elsewhere"
        fail(ValueError("; ".join(problems or [unknown])))
    if as_json:
        typer.echo(msgspec.json.Encoder().encode_lines(records).decode(), nl=False)
    else:
        typer.echo("\n\n".join(map(format_record, records)))


async def _fetch(
    urls: list[str], request_id: str, credentials: Credentials
) -> tuple[list[RequestRecord], list[str]]:
    # These are imported here, so that other commands load no HTTP client.
    from kvatlas.clients.engine import EngineClient, EngineError
    from kvatlas.clients.session import new_session

    records: list[RequestRecord] = []
    problems = []
    query = urlencode({"request_id": request_id, "limit": 10}, errors="replace")
    async with new_session(credentials) as session:
        for url in urls:
            try:
                records += await EngineClient(session, url).get(
                    f"/requests?{query}", list[RequestRecord]
                )
            except EngineError as error:
                problems.append(f"{url}: {_PROBLEMS_BY_STATUS.get(error.status, error)}")
    return records, problems
