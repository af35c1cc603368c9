"""The request log and the recorded trace, which are files with a line of JSON for each request."""

import asyncio
import contextlib
import hashlib
import logging
import secrets
import threading
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec

from kvatlas.gateway.observability.record import RequestRecord
from kvatlas.keys.own import scope_digest
from kvatlas.scope import Prompt
from kvatlas.warn_once import WarnOnce
from kvatlas.web.server import StartupError

_log = logging.getLogger(__name__)
_FLUSH_SECONDS = 0.2
_FINAL_FLUSH_SECONDS = 3
_MAX_PENDING_BYTES = 256 << 20
_MOONCAKE_BLOCK_SIZE = 512
_FINE_BLOCK_SIZE = 16


class JsonLines:
    """Appends to a file from a thread, so that a slow or full disk costs lines but no request.

    The path `-` stands for standard output.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pending = deque[bytes]()
        self._added_bytes = 0
        self._taken_bytes = 0
        """Each of these two counts is changed by one thread only."""
        self._warnings = WarnOnce(_log)

    def add(self, value: object) -> None:
        if self._added_bytes - self._taken_bytes < _MAX_PENDING_BYTES:
            line = msgspec.json.encode(value) + b"\n"
            self._added_bytes += len(line)
            self._pending.append(line)
        else:
            self._warn("it is too slow")

    @contextlib.asynccontextmanager
    async def writing(self) -> AsyncIterator[None]:
        try:
            self._append(b"")
        except OSError as error:
            raise StartupError(f"cannot write to {self._path}: {error.strerror}") from None
        stopping = threading.Event()
        # The thread is a daemon, so that a pipe which nobody reads cannot keep the process alive.
        thread = threading.Thread(target=self._write_until, args=(stopping,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopping.set()
            await asyncio.to_thread(thread.join, _FINAL_FLUSH_SECONDS)

    def _write_until(self, stopping: threading.Event) -> None:
        while not stopping.wait(_FLUSH_SECONDS) or self._pending:
            lines = [self._pending.popleft() for _ in range(len(self._pending))]
            self._taken_bytes += sum(map(len, lines))
            try:
                if lines:
                    self._append(b"".join(lines))
            except OSError as error:
                self._warn(error.strerror or str(error))

    def _append(self, lines: bytes) -> None:
        """Open the file for each write, so that it can be rotated by renaming it."""
        is_stdout = str(self._path) == "-"
        with open(1 if is_stdout else self._path, "ab", closefd=not is_stdout) as file:
            file.write(lines)

    def _warn(self, problem: str) -> None:
        self._warnings.warn(f"lines for {self._path} are lost: {problem}")


class TraceWriter:
    """Writes the shape of the traffic in Mooncake's format, for `kvatlas simulate`.

    Mooncake's ids stand for 512 tokens each, which hides much of what short prompts share. So each
    line also has ids for 16 tokens each.

    Block ids are keyed with a secret that ends with the process, so they cannot confirm a guess.
    """

    def __init__(self, path: Path) -> None:
        if path.is_file() and path.stat().st_size:
            raise StartupError(
                f"{path} is not empty; a trace's times and ids hold for one run only"
            )
        self.lines = JsonLines(path)
        self._key = secrets.token_bytes(32)
        self._start = time.time()

    def add(self, record: RequestRecord, prompts: list[Prompt]) -> None:
        for prompt in prompts:
            ids = self._block_ids(prompt)
            stride = _MOONCAKE_BLOCK_SIZE // _FINE_BLOCK_SIZE
            self.lines.add(
                {
                    "timestamp": max(round(1000 * (record.time - self._start)), 0),
                    "input_length": len(prompt),
                    "output_length": max((record.output_tokens or 0) // len(prompts), 1),
                    "hash_ids": [*ids[stride - 1 : -1 : stride], *ids[-1:]],
                    "fine_block_size": _FINE_BLOCK_SIZE,
                    "fine_hash_ids": ids,
                    "priority": record.priority,
                }
            )

    def _block_ids(self, prompt: Prompt) -> list[int]:
        """Return an id for each fine block, which stands for the whole prefix up to its end."""
        digest = hashlib.blake2b(scope_digest(prompt.scope), key=self._key, digest_size=6)
        tokens = prompt.tokens
        media_by_block = defaultdict(list)
        for item in prompt.media:
            media_by_block[item.offset // _FINE_BLOCK_SIZE].append(item)
        ids = []
        for block, start in enumerate(range(0, len(prompt), _FINE_BLOCK_SIZE)):
            digest.update(tokens[start : start + _FINE_BLOCK_SIZE])
            if block in media_by_block:
                digest.update(ascii(media_by_block[block]).encode())
            ids.append(int.from_bytes(digest.digest()))
        return ids
