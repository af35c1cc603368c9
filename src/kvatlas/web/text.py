"""Reading the small files that operators write."""

import codecs
from pathlib import Path

MAX_BYTES = 1 << 20


def read_text(path: Path) -> str:
    """In UTF-8, or UTF-16 as PowerShell saves it. Raises ValueError."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, RuntimeError) as error:  # the latter is for an unknown ~user
        raise ValueError(getattr(error, "strerror", None) or error) from None
    if len(data) > MAX_BYTES:
        raise ValueError(f"the file is over the limit of {MAX_BYTES >> 20} MiB")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return (
            data.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
        )
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not in UTF-8") from None
