"""This module writes the access log, which has one line of JSON in Dynamo's format per request."""

import logging
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from kvatlas.warn_once import WarnOnce
from kvatlas.web.http import Request

_log = logging.getLogger(__name__)


class AccessLog:
    """An AccessLog appends to one file. The constructor raises OSError if it cannot be opened."""

    def __init__(self, path: Path, trace_header: str, *, local_time: bool) -> None:
        self._path = path
        self._trace_header = trace_header.lower()
        self._local_time = local_time
        self._file = path.open("ab", buffering=0)
        self._write_failure = WarnOnce(_log)

    def write(self, request: Request, model: str, status: int, seconds: float) -> None:
        now = datetime.now().astimezone() if self._local_time else datetime.now(UTC)
        line = {
            "ts": now.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            "trace_id": request.headers.get(self._trace_header, "-"),
            "method": request.method,
            "path": request.path,
            "model": model,
            "status": status,
            "duration_ms": seconds * 1000,
        }
        try:
            self._file.write(msgspec.json.encode(line) + b"\n")
        except OSError as error:  # A full disk must not make queries fail.
            self._write_failure.warn(f"cannot write to {self._path}: {error.strerror}")
        else:
            self._write_failure.reset()

    def reopen(self) -> None:
        """Open the path again after log rotation. If that fails, the old file stays in use."""
        old = self._file
        self._file = self._path.open("ab", buffering=0)
        old.close()

    def close(self) -> None:
        self._file.close()
