"""Reading a trace in Mooncake's format: a JSON object for each request, one to a line."""

import gzip
import io
import itertools
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from kvatlas.simulate.settings import SEGMENT

MAX_REQUESTS = 1_000_000
MAX_LENGTH = 1 << 24
"""Of a request's input, and of its output."""
_MAX_LINE = 1 << 20
_GZIP = b"\x1f\x8b"


class TraceError(ValueError):
    pass


class TraceRequest(NamedTuple):
    at: float
    """Seconds since the first."""
    input_length: int
    output_length: int
    segments: list[int]
    """Its hash ids, numbered from 0."""
    session: int | str | None = None


class _Line(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=-1e15, le=1e15)]
    input_length: Annotated[int, msgspec.Meta(ge=0, le=MAX_LENGTH)]
    output_length: Annotated[int, msgspec.Meta(ge=0, le=MAX_LENGTH)]
    hash_ids: list[int | str]
    session_id: int | str | None = None


def read_trace(path: Path, count: int | None = None) -> list[TraceRequest]:
    """The earliest `count` requests, in order of time. Those without a prompt are left out."""
    try:
        lines = [*itertools.islice(_lines(path), MAX_REQUESTS + 1)]
    except (OSError, EOFError, zlib.error) as error:
        raise TraceError(getattr(error, "strerror", None) or str(error)) from None
    if len(lines) > MAX_REQUESTS:
        raise TraceError(f"it has more than {MAX_REQUESTS:,} requests; split it")
    if not lines:
        raise TraceError("it has no requests")
    lines.sort(key=lambda line: line.timestamp)
    numbers: dict[int | str, int] = {}
    return [
        TraceRequest(
            (line.timestamp - lines[0].timestamp) / 1000,
            line.input_length,
            line.output_length,
            [numbers.setdefault(name, len(numbers)) for name in line.hash_ids],
            line.session_id,
        )
        for line in lines[:count]
    ]


def mean_rate(requests: list[TraceRequest]) -> float | None:
    """Requests per second. None if all come at once."""
    return (len(requests) - 1) / requests[-1].at if requests[-1].at else None


def _lines(path: Path) -> Iterator[_Line]:
    with path.open("rb") as file:
        data = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
        # Only field names and numbers matter, so other fields may be in any encoding.
        with io.TextIOWrapper(data, "utf-8-sig", "replace") as text:
            for number, line in enumerate(iter(lambda: text.readline(_MAX_LINE), ""), 1):
                try:
                    if line.strip() and (parsed := _parse(line)).input_length:
                        yield parsed
                except (ValueError, RecursionError) as error:
                    raise TraceError(f"line {number}: {error}") from None


def _parse(text: str) -> _Line:
    if len(text) == _MAX_LINE:
        raise ValueError(f"it is longer than {_MAX_LINE:,} characters; put each request on a line")
    if "\0" in text:
        raise ValueError("it is not UTF-8 text; save the trace as UTF-8, plain or gzipped")
    try:
        fields = msgspec.json.decode(text)
    except msgspec.DecodeError as error:
        raise ValueError(f"expected a whole JSON object on each line ({error})") from None
    if not isinstance(fields, dict):
        raise ValueError("expected a JSON object; put each request on a line of its own")
    named = {name.strip().lower(): value for name, value in fields.items()}
    line = msgspec.convert(named, _Line, strict=False)
    if len(line.hash_ids) != -(-line.input_length // SEGMENT):
        raise ValueError(
            f"input_length {line.input_length} needs one hash id for each {SEGMENT} tokens "
            f"or part of them, but there are {len(line.hash_ids)}"
        )
    return line
