"""Reads and edits the tenant file, and follows its changes."""

import asyncio
import contextlib
import fcntl
import logging
import os
import tempfile
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import NamedTuple

from kvatlas.tenants.config import TenantConfig
from kvatlas.warn_once import WarnOnce

MAX_BYTES = 16 << 20

_log = logging.getLogger(__name__)
_CHECK_SECONDS = 0.1


def read(path: Path) -> TenantConfig:
    """Read a tenant file. Raise ValueError with the path and the cause."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(f"the file is over the limit of {MAX_BYTES >> 20} MiB")
        return TenantConfig.parse(data)
    except (OSError, ValueError) as error:
        raise ValueError(f"{path}: {getattr(error, 'strerror', None) or error}") from error


@contextlib.contextmanager
def editing(path: Path, *, create: bool = False) -> Iterator[TenantConfig]:
    """Yield a tenant file's contents, and save the changes. Raise ValueError if that fails.

    The file is replaced whole or not at all, and concurrent edits wait for each other. With
    `create`, a missing or empty file starts with no tenants.
    """
    try:
        target = path.resolve()
        if create:
            target.parent.mkdir(0o700, parents=True, exist_ok=True)
        # The lock is on the folder, since each edit replaces the file with a new one.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            before = target.stat() if target.exists() else None
            is_empty = before is None or before.st_size == 0
            config = TenantConfig() if create and is_empty else read(path)
            yield config
            validated = TenantConfig(config.tenants, config.secret)
            _replace(target, bytes(validated), before)
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from None


def _replace(target: Path, data: bytes, before: os.stat_result | None) -> None:
    """Replace a file atomically with one of mode 600. The owner stays the same, also under sudo."""
    descriptor, temporary = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            if before is not None and before.st_uid != os.geteuid():
                os.fchown(descriptor, before.st_uid, before.st_gid)
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        Path(temporary).replace(target)
    finally:
        Path(temporary).unlink(missing_ok=True)


class TenantFile:
    """Follows a tenant file, and keeps its latest valid contents in `config`.

    The constructor raises ValueError if the file is not valid to begin with.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._metadata = _read_metadata(path)
        self._must_retry = False
        """The last read met an operating system error, which may pass without the file changing."""
        self._warning = WarnOnce(_log, "keeping the tenants as they were: %s")
        self.config = self._read()

    @property
    def problem(self) -> str | None:
        """The reason why the file's present contents are not in use, or None if they are."""
        return self._warning.problem

    @contextlib.asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """Refresh ten times a second for as long as the `async with` block runs."""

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
        """Read the file again if it has changed. After an error, the old tenants stay in use."""
        metadata = _read_metadata(self._path)
        if metadata == self._metadata and not self._must_retry:
            return
        self._metadata = metadata
        try:
            self.config = self._read()
        except ValueError as error:
            self._warning.warn(str(error))
            self._must_retry = isinstance(error.__cause__, OSError)
        else:
            self._warning.reset()
            self._must_retry = False

    def _read(self) -> TenantConfig:
        config = read(self._path)
        _log.info("%s has %d tenants", self._path, len(config.tenants))
        if self._metadata is not None and self._metadata.mode & 0o077:
            _log.warning("other users can read or change %s; give it the mode 600", self._path)
        return config


class _FileMetadata(NamedTuple):
    """The fields of a file's status that show a change."""

    mode: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int


def _read_metadata(path: Path) -> _FileMetadata | None:
    try:
        stat = path.stat()
    except OSError:
        return None
    return _FileMetadata(
        stat.st_mode, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    )
