"""Plain text for a terminal: aligned tables, and text that a user or a server has chosen."""

import io
from collections.abc import Sequence
from typing import Literal

_UNLIMITED = 1 << 30


def printable(text: str) -> str:
    """Return `text` on one line, with each unprintable character written as a Python escape.

    Servers and users choose model names, file names and error messages, and a terminal would obey
    any escape sequence in them.
    """
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_table(
    rows: Sequence[Sequence[str]], *, align: Literal["left", "right"] = "right"
) -> str:
    """Return rows of cells as aligned lines, without styles or a final line break.

    A heading is simply the first row. The first column is aligned left, and the others as `align`
    says. Every cell is made printable, and is never read as markup. The table is as wide as its
    cells need, whatever the terminal's width, so nothing is wrapped or cut off.
    """
    # Rich is imported here, so that servers, which print no tables, do not load it.
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, show_header=False, pad_edge=False)
    for column in range(max(map(len, rows), default=0)):
        table.add_column(justify=align if column else "left", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))

    output = io.StringIO()
    console = Console(
        file=output, width=_UNLIMITED, height=_UNLIMITED, color_system=None, force_jupyter=False
    )
    console.print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())
