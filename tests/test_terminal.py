import pytest

from kvatlas.terminal import format_table, printable

ROWS = [["Worker", "Cached", "View"], ["  a", "1,024", "exact"], ["b", "0", ""]]


def test_the_first_column_is_aligned_left_and_the_others_as_asked():
    assert format_table(ROWS).split("\n") == [
        "Worker  Cached   View",
        "  a      1,024  exact",
        "b            0",
    ]
    assert format_table(ROWS, align="left").split("\n") == [
        "Worker  Cached  View",
        "  a     1,024   exact",
        "b       0",
    ]


def test_a_table_without_rows_is_empty():
    assert format_table([]) == ""


def test_a_wide_character_takes_two_columns():
    assert format_table([["模型", "1"], ["m", "2"]]) == "模型  1\nm     2"


@pytest.mark.parametrize("terminal", ["xterm-256color", "dumb"])
def test_a_narrow_terminal_cuts_nothing_off_and_gets_no_styles(monkeypatch, terminal):
    monkeypatch.setenv("TERM", terminal)
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    cells = ["word " * 500 + "end", "x" * 5000]
    assert format_table([cells]) == "  ".join(cells)


def test_a_cell_is_never_read_as_markup_or_as_an_escape_sequence():
    table = format_table([["[bold]a[/red] :smile:", "\x1b[2J\n"]])
    assert table == r"[bold]a[/red] :smile:  \x1b[2J\n"


def test_only_unprintable_characters_are_escaped():
    assert printable("café 模型\t\x9b\u202e\udc80") == r"café 模型\t\x9b\u202e\udc80"
