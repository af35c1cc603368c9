"""Finds the files of a model or LoRA adapter: in a folder, on Hugging Face, or built in."""

import contextlib
import os
from pathlib import Path

from kvatlas.tokenization import bytewise

BUILT_IN = ("tiny", "tiny-hybrid")
_LISTING_SECONDS = 10


def first_line(error: Exception) -> str:
    """Return the first line of an error's message, or its type if it has no message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


class ModelFiles:
    """The files of one model or LoRA adapter.

    A call blocks while it downloads, and raises ValueError with the cause if it fails.
    """

    def __init__(self, source: str) -> None:
        self._source = source
        # pathlib would raise an error for an unknown ~user, or for a name that is too long.
        local = os.path.expanduser(source)  # noqa: PTH111
        self._folder = Path(local) if os.path.isdir(local) else None  # noqa: PTH112
        self.built_in = self._folder is None and source.lower() in BUILT_IN
        self.is_here = self.built_in or self._folder is not None
        if not self.is_here and source.startswith(("/", ".", "~")):
            raise ValueError("there is no such folder on this machine")

    def names(self) -> list[str]:
        """List the model's files. If Hugging Face does not answer, list the downloaded ones."""
        if self.built_in:
            return list(bytewise.files())
        if self._folder is not None:
            return _list_folder(self._folder)
        from huggingface_hub import model_info, snapshot_download

        # The hub raises many kinds of error. The first download will report the cause.
        with contextlib.suppress(Exception):
            siblings = model_info(self._source, timeout=_LISTING_SECONDS).siblings
            return [file.rfilename for file in siblings or ()]
        with contextlib.suppress(Exception):
            return _list_folder(Path(snapshot_download(self._source, local_files_only=True)))
        return []

    def path(self, name: str) -> Path | None:
        return self._find(name, required=False)

    def required_path(self, name: str) -> Path:
        path = self._find(name, required=True)
        if path is None:
            raise ValueError(f"it has no {name}")
        return path

    def text(self, name: str) -> str | None:
        if self.built_in:
            return bytewise.files().get(name)
        path = self.path(name)
        return None if path is None else _read(path)

    def required_text(self, name: str) -> str:
        return bytewise.files()[name] if self.built_in else _read(self.required_path(name))

    def _find(self, name: str, *, required: bool) -> Path | None:
        if self._folder is not None:
            return self._folder / name if (self._folder / name).is_file() else None
        from huggingface_hub import hf_hub_download  # It is slow to import, and often not needed.
        from huggingface_hub.errors import EntryNotFoundError

        try:
            return Path(hf_hub_download(self._source, name))
        except Exception as error:  # The hub raises many kinds of error.
            if isinstance(error, EntryNotFoundError) and not required:
                return None
            raise ValueError(
                f"it is not a folder here, and {name} cannot be downloaded from Hugging Face "
                f"({first_line(error)})"
            ) from error


def _list_folder(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir()]


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"{path.name} cannot be read: {error}") from None
