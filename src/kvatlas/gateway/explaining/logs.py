"""Lines of JSON for each request: its story, and its shape as a Mooncake trace."""

import asyncio
import contextlib
import hashlib
import logging
import secrets
import threading
import time
from collections import deque
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec

from kvatlas.gateway.explaining.story import Story
from kvatlas.scope import Prompt
from kvatlas.web.server import StartupError

_log = logging.getLogger(__name__)
_FLUSH_SECONDS, _LAST_SECONDS, _MAX_WAITING = 0.2, 3, 50_000
_TRACE_BLOCK = 512


class Lines:
    """A slow or full disk costs lines, and never a request. The path `-` is standard output."""

    def __init__(self, path: Path) -> None:
        self._path, self._waiting, self._problem = path, deque[bytes](), ""

    def add(self, value: object) -> None:
        if len(self._waiting) < _MAX_WAITING:
            self._waiting.append(msgspec.json.encode(value) + b"\n")
        else:
            self._warn("it is too slow")

    @contextlib.asynccontextmanager
    async def writing(self) -> AsyncIterator[None]:
        try:
            self._append(b"")
        except OSError as error:
            raise StartupError(f"cannot write to {self._path}: {error.strerror}") from None
        # A daemon, so that a pipe which nobody reads cannot keep the process from ending.
        thread = threading.Thread(
            target=self._run, args=(ending := threading.Event(),), daemon=True
        )
        thread.start()
        try:
            yield
        finally:
            ending.set()
            await asyncio.to_thread(thread.join, _LAST_SECONDS)

    def _run(self, ending: threading.Event) -> None:
        while not ending.wait(_FLUSH_SECONDS) or self._waiting:
            try:
                if lines := [self._waiting.popleft() for _ in range(len(self._waiting))]:
                    self._append(b"".join(lines))
            except OSError as error:
                self._warn(error.strerror or str(error))

    def _append(self, lines: bytes) -> None:
        """The file is opened each time, so that it can be rotated by renaming it."""
        standard = str(self._path) == "-"
        with open(1 if standard else self._path, "ab", closefd=not standard) as file:
            file.write(lines)

    def _warn(self, problem: str) -> None:
        if problem != self._problem:
            _log.warning("lines for %s are lost: %s", self._path, problem)
        self._problem = problem


class Trace:
    """Ids are keyed with a secret that ends with the process, so they confirm no guess."""

    def __init__(self, path: Path) -> None:
        if path.is_file() and path.stat().st_size:
            raise StartupError(
                f"{path} is not empty; a trace's times and ids hold for one run only"
            )
        self.lines, self._key = Lines(path), secrets.token_bytes(32)
        self._start = time.time()

    def add(self, story: Story, prompts: list[Prompt]) -> None:
        for prompt in prompts:
            self.lines.add(
                {
                    "timestamp": max(round(1000 * (story.time - self._start)), 0),
                    "input_length": len(prompt),
                    "output_length": max((story.output_tokens or 0) // len(prompts), 1),
                    "hash_ids": self._ids(prompt),
                }
            )

    def _ids(self, prompt: Prompt) -> list[int]:
        scope, ids = prompt.scope, []
        digest = hashlib.blake2b(
            ascii((scope.model, scope.adapter, scope.salt)).encode(), key=self._key, digest_size=6
        )
        for start in range(0, len(prompt), _TRACE_BLOCK):
            media = [item for item in prompt.media if 0 <= item.offset - start < _TRACE_BLOCK]
            digest.update(
                prompt.tokens[start : start + _TRACE_BLOCK].tobytes() + ascii(media).encode()
            )
            ids.append(int.from_bytes(digest.digest()))
        return ids
