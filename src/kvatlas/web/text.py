"""Reads the small text files that operators write, such as a configuration."""

import codecs
from pathlib import Path

MAX_BYTES = 1 << 20


def read_text(path: Path) -> str:
    """Return a file's text with Unix line ends, or raise ValueError with the cause.

    The file may be in UTF-8, or in UTF-16 as PowerShell saves it.
    """
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, RuntimeError) as error:  # An unknown ~user raises RuntimeError.
        raise ValueError(getattr(error, "strerror", None) or error) from None
    if len(data) > MAX_BYTES:
        raise ValueError(f"the file is over the limit of {MAX_BYTES >> 20} MiB")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not in UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
