"""Dynamo's access log: one line of JSON per request."""

import logging
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from kvatlas.web.http import Request

_log = logging.getLogger(__name__)


class AccessLog:
    """Raises OSError if the file cannot be opened."""

    def __init__(self, path: Path, trace_header: str, *, local_time: bool) -> None:
        self._path, self._trace_header, self._local_time = path, trace_header.lower(), local_time
        self._file = path.open("ab", buffering=0)
        self._failing = False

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
        except OSError as error:  # a full disk must not fail queries
            if not self._failing:
                _log.error("cannot write to %s: %s", self._path, error.strerror)
            self._failing = True
        else:
            self._failing = False

    def reopen(self) -> None:
        """After rotation. If this fails, the old file stays in use."""
        old, self._file = self._file, self._path.open("ab", buffering=0)
        old.close()

    def close(self) -> None:
        self._file.close()
