"""Reads a trace in Mooncake's format, which has one JSON object for each request on a line."""

import gzip
import io
import itertools
import math
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from kvatlas.simulate.settings import SEGMENT_TOKENS

MAX_REQUESTS = 1_000_000
MAX_LENGTH = 1 << 24
"""The most tokens that a request's input may have, and also its output."""
_MAX_LINE_LENGTH = 1 << 20
_GZIP_MAGIC = b"\x1f\x8b"


class TraceError(ValueError):
    """A trace cannot be read, or cannot be simulated with the given settings."""


class TraceRequest(NamedTuple):
    """One request of a trace. Requests sort by their arrival."""

    arrival: float
    """The request's arrival, in seconds after the first request's."""
    input_length: int
    output_length: int
    segments: list[int]
    """The prompt's hash ids, renumbered from 0 across the trace."""
    session: int | str | None = None


class _TraceLine(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=-1e15, le=1e15)]
    input_length: Annotated[int, msgspec.Meta(ge=0, le=MAX_LENGTH)]
    output_length: Annotated[int, msgspec.Meta(ge=0, le=MAX_LENGTH)]
    hash_ids: list[int | str]
    session_id: int | str | None = None


def read_trace(path: Path, count: int | None = None) -> list[TraceRequest]:
    """Return the earliest `count` requests that have a prompt, in order. Raise TraceError."""
    try:
        lines = list(itertools.islice(_read_lines(path), MAX_REQUESTS + 1))
    except (OSError, EOFError, zlib.error) as error:
        raise TraceError(getattr(error, "strerror", None) or str(error)) from None
    if len(lines) > MAX_REQUESTS:
        raise TraceError(f"the trace has more than {MAX_REQUESTS:,} requests; split it")
    if not lines:
        raise TraceError("the trace has no requests")
    lines.sort(key=lambda line: line.timestamp)
    numbers: dict[int | str, int] = {}
    return [
        TraceRequest(
            arrival=(line.timestamp - lines[0].timestamp) / 1000,
            input_length=line.input_length,
            output_length=line.output_length,
            segments=[numbers.setdefault(hash_id, len(numbers)) for hash_id in line.hash_ids],
            session=line.session_id,
        )
        for line in lines[:count]
    ]


def mean_rate(requests: list[TraceRequest]) -> float | None:
    """Return the requests per second, or None if all requests arrive at once."""
    return (len(requests) - 1) / requests[-1].arrival if requests[-1].arrival else None


def _read_lines(path: Path) -> Iterator[_TraceLine]:
    with path.open("rb") as file:
        data = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
        # Only field names and numbers matter, so other fields may be in any encoding.
        with io.TextIOWrapper(data, "utf-8-sig", "replace") as text:
            read_line = partial(text.readline, _MAX_LINE_LENGTH)
            for number, line in enumerate(iter(read_line, ""), 1):
                if not line.strip():
                    continue
                try:
                    parsed = _parse_line(line)
                except (ValueError, RecursionError) as error:
                    raise TraceError(f"line {number}: {error}") from None
                if parsed.input_length:
                    yield parsed


def _parse_line(text: str) -> _TraceLine:
    if len(text) == _MAX_LINE_LENGTH:
        raise ValueError(
            f"the line is longer than {_MAX_LINE_LENGTH:,} characters; put each request on its own"
        )
    if "\0" in text:
        raise ValueError("the line is not UTF-8 text; save the trace as UTF-8, plain or gzipped")
    try:
        fields = msgspec.json.decode(text)
    except msgspec.DecodeError as error:
        raise ValueError(f"expected a whole JSON object on each line ({error})") from None
    if not isinstance(fields, dict):
        raise ValueError("expected a JSON object; put each request on a line of its own")
    normalized = {name.strip().lower(): value for name, value in fields.items()}
    line = msgspec.convert(normalized, _TraceLine, strict=False)
    if len(line.hash_ids) != math.ceil(line.input_length / SEGMENT_TOKENS):
        raise ValueError(
            f"input_length {line.input_length} needs one hash id for each {SEGMENT_TOKENS} tokens "
            f"or part of them, but there are {len(line.hash_ids)}"
        )
    return line
