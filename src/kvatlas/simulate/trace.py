"""Reads a trace from a file, or from a folder of files. `trace_formats` reads each record."""

import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec

from kvatlas.simulate.requests import TraceError, TraceRequest, mean_rate
from kvatlas.simulate.trace_formats import (
    TIME_UNITS,
    MooncakeLine,
    TraceRecord,
    TraceState,
    read_record,
    refuse_unusable,
)

MAX_REQUESTS = 1_000_000
MAX_RECORD_LENGTH = 1 << 27
"""The most characters in one line, or in one JSON object that spans a whole file."""

_GZIP_MAGIC = b"\x1f\x8b"
_SUFFIXES = (".json", ".jsonl", ".json.gz", ".jsonl.gz")
_LFS_POINTER = re.compile(r"version https://git-lfs\S*\s*", re.IGNORECASE)
_ARRAY_HEAD_LENGTH = 4096
_LIKELY_RATE = 50.0
"""A trace that seems to have more requests a second than this may have its times in seconds."""
_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}


class Trace(NamedTuple):
    requests: list[TraceRequest]
    description: str
    """The format that was recognised, and the unit in which times were read."""
    warning: str | None = None


def read_trace(path: Path, count: int | None = None, time_unit: str | None = None) -> Trace:
    """Return the earliest `count` requests that have a prompt, in order. Raise TraceError.

    `time_unit` is a key of `TIME_UNITS`, and replaces the unit that the format usually has.
    """
    state = TraceState(None if time_unit is None else TIME_UNITS[time_unit])
    formats: dict[type[TraceRecord], None] = {}
    try:
        requests = list(itertools.islice(_read_path(path, state, formats), MAX_REQUESTS + 1))
    except (OSError, EOFError, zlib.error) as error:
        raise TraceError(getattr(error, "strerror", None) or str(error)) from None
    if len(requests) > MAX_REQUESTS:
        raise TraceError(f"the trace has more than {MAX_REQUESTS:,} requests; split it")
    if not requests:
        raise TraceError("the trace has no requests")
    if len(sizes := {request.segment_tokens for request in requests}) > 1:
        raise TraceError(f"the trace mixes hash ids for {min(sizes)} and for {max(sizes)} tokens")
    requests.sort(key=lambda request: request.arrival)
    start = requests[0].arrival
    requests = [one._replace(arrival=one.arrival - start) for one in requests[:count]]
    record_type = list(formats)[-1]
    unit = _UNIT_NAMES[time_unit or record_type.time_unit]
    trace = Trace(requests, f"{record_type.format_name}, with times in {unit}")
    if time_unit is None and record_type is MooncakeLine:
        return trace._replace(warning=_doubt_about_unit(requests))
    return trace


def _doubt_about_unit(requests: list[TraceRequest]) -> str | None:
    rate = mean_rate(requests) or 0
    has_fractions = any(round(1000 * one.arrival, 2) % 1 for one in requests)
    if rate <= _LIKELY_RATE and not has_fractions:
        return None
    return (
        f"The timestamps were read as milliseconds, which gives {rate:,.3g} requests a second. "
        "If they are seconds, pass --time-unit s."
    )


def _read_path(
    path: Path, state: TraceState, formats: dict[type[TraceRecord], None]
) -> Iterator[TraceRequest]:
    """Yield the requests of a file or a folder, and note the formats of its records."""
    files = [path]
    if path.is_dir():
        files = sorted(one for one in path.iterdir() if one.name.lower().endswith(_SUFFIXES))
    for file in files:
        for number, text in _read_records(file):
            try:
                record = read_record(_decode(text))
                formats[type(record)] = None
                yield from (one for one in record.requests_in(state) if one.input_length)
            except (ValueError, RecursionError) as error:
                place = f"line {number}" if file == path else f"{file.name}, line {number}"
                raise TraceError(f"{place}: {error}") from None


def _read_records(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each line with its number, or all of a file that is one indented JSON value."""
    with path.open("rb") as file:
        data = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
        # Only field names and numbers matter, so other fields may be in any encoding.
        with io.TextIOWrapper(data, "utf-8-sig", "replace") as text:
            for number, line in enumerate(iter(partial(text.readline, MAX_RECORD_LENGTH), ""), 1):
                if line.strip() in ("{", "["):
                    yield number, line + text.read(MAX_RECORD_LENGTH)
                elif line.strip():
                    yield number, line


def _decode(text: str) -> dict[str, object]:
    if "\0" in text:
        raise ValueError("the line is not UTF-8 text; save the trace as UTF-8, plain or gzipped")
    if _LFS_POINTER.fullmatch(text):
        raise ValueError("this is a Git LFS pointer, which lacks the data; run `git lfs pull`")
    if text.lstrip().startswith("["):
        refuse_unusable(set(re.findall(r'"(\w+)"\s*:', text[:_ARRAY_HEAD_LENGTH].lower())))
        raise ValueError(
            "expected a JSON object on each line; put each request on a line of its own"
        )
    if len(text) >= MAX_RECORD_LENGTH:
        raise ValueError(f"the record is longer than {MAX_RECORD_LENGTH:,} characters; split it")
    try:
        return msgspec.json.decode(text, type=dict[str, object])
    except msgspec.DecodeError as error:
        raise ValueError(f"expected a whole JSON object on each line ({error})") from None
