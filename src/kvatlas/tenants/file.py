"""The tenant file: reading it, editing it, and following its changes."""

import asyncio
import contextlib
import fcntl
import logging
import os
import tempfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from kvatlas.tenants.config import TenantConfig

MAX_BYTES = 16 << 20

_log = logging.getLogger(__name__)
_CHECK_SECONDS = 0.1


def read(path: Path) -> TenantConfig:
    """Raises ValueError with the path and the cause."""
    try:
        with path.open("rb") as file:
            if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise ValueError(f"it has over {MAX_BYTES >> 20} MiB")
        return TenantConfig.parse(data)
    except (OSError, ValueError) as error:
        raise ValueError(f"{path}: {getattr(error, 'strerror', None) or error}") from error


@contextlib.contextmanager
def editing(path: Path, *, create: bool = False) -> Iterator[TenantConfig]:
    """The file is replaced whole, or not at all, and edits wait their turn. Raises ValueError."""
    try:
        target = path.resolve()
        if create:
            target.parent.mkdir(0o700, parents=True, exist_ok=True)
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            before = target.stat() if target.exists() else None
            config = TenantConfig() if create and not (before and before.st_size) else read(path)
            yield config
            _replace(target, bytes(TenantConfig(config.tenants, config.secret)), before)
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from None


def _replace(target: Path, data: bytes, before: os.stat_result | None) -> None:
    descriptor, draft = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")  # mode 600
    try:
        with os.fdopen(descriptor, "wb") as file:
            if before is not None and before.st_uid != os.geteuid():  # as under sudo
                os.fchown(descriptor, before.st_uid, before.st_gid)
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        Path(draft).replace(target)
    finally:
        Path(draft).unlink(missing_ok=True)


class TenantFile:
    """The newest good contents of a file. Raises ValueError if its first are not."""

    def __init__(self, path: Path) -> None:
        self._path, self._stamp = path, _stamp(path)
        self.problem: str | None = None
        self.config = self._read()

    @contextlib.asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        async def watch() -> None:
            while True:
                await asyncio.sleep(_CHECK_SECONDS)
                self.refresh()

        task = asyncio.create_task(watch())
        try:
            yield
        finally:
            task.cancel()

    def refresh(self) -> None:
        if (stamp := _stamp(self._path)) != self._stamp:
            self._stamp = stamp
            try:
                self.config, self.problem = self._read(), None
            except ValueError as error:
                if str(error) != self.problem:
                    _log.warning("keeping the tenants as they were: %s", error)
                self.problem = str(error)
                if isinstance(error.__cause__, OSError):  # which may pass, so try again
                    self._stamp = (0,)

    def _read(self) -> TenantConfig:
        config = read(self._path)
        _log.info("%s has %d tenants", self._path, len(config.tenants))
        if self._stamp and self._stamp[0] & 0o077:
            _log.warning("others can read or change %s; give it the mode 600", self._path)
        return config


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        found = path.stat()
    except OSError:
        return ()
    return found.st_mode, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
