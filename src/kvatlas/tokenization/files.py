"""The files of a model or adapter: in a folder, on Hugging Face, or built in."""

import os
from pathlib import Path

from kvatlas.tokenization import bytewise

BUILT_IN = ("tiny", "tiny-hybrid")


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


class ModelFiles:
    """Calls block while they download, and raise ValueError with the cause."""

    def __init__(self, source: str) -> None:
        # Unlike pathlib, these take a name that is too long, or an unknown ~user, for no folder.
        self._source, local = source, os.path.expanduser(source)  # noqa: PTH111
        self._folder = Path(local) if os.path.isdir(local) else None  # noqa: PTH112
        self.built_in = self._folder is None and source.lower() in BUILT_IN
        self.is_here = self.built_in or self._folder is not None
        if not self.is_here and source.startswith(("/", ".", "~")):
            raise ValueError("there is no such folder on this machine")

    def path(self, name: str) -> Path | None:
        return self._find(name, required=False)

    def required_path(self, name: str) -> Path:
        if (path := self._find(name, required=True)) is None:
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
        from huggingface_hub import hf_hub_download  # slow to import, and often not needed
        from huggingface_hub.errors import EntryNotFoundError

        try:
            return Path(hf_hub_download(self._source, name))
        except Exception as error:  # the hub raises many kinds
            if isinstance(error, EntryNotFoundError) and not required:
                return None
            raise ValueError(
                f"it is not a folder here, and {name} cannot be downloaded from Hugging Face "
                f"({first_line(error)})"
            ) from error


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"{path.name} cannot be read: {error}") from None
