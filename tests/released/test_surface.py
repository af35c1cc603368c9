"""Everything in tests/data/released/surface.json still holds. A release may only add to it."""

from pathlib import Path

import pytest

import kvatlas
from tests.released.driving import read_json
from tests.released.library import describe_library, is_compatible
from tests.released.surveys import SURVEYS

RELEASED = read_json("surface.json")


def test_every_public_name_keeps_its_path_and_signature():
    current = describe_library()
    changed = [
        f"{path}: was {released}, is {current.get(path, 'missing')}"
        for path, released in RELEASED["library"].items()
        if not is_compatible(released, current.get(path, "missing"))
    ]
    assert not changed, "\n".join(changed)


@pytest.mark.parametrize(
    ("current", "expected"),
    [
        ("(a, b=1, *, c, d=2)", True),
        ("(a, b=1, new=0, *, c, newer=0, d=2)", True),
        ("(a, new=0, b=1, *, c, d=2)", False),
        ("(a, b=1, *, c, d=2, required)", False),
        ("(renamed, b=1, *, c, d=2)", False),
        ("(a, b=2, *, c, d=2)", False),
        ("(a, *, b=1, c, d=2)", False),
        ("(a, b=1, *, d=2, c)", False),
        ("(a, b=1, *, c)", False),
        ("missing", False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(current, expected):
    assert is_compatible("(a, b=1, *, c, d=2)", current) is expected


@pytest.mark.parametrize(
    ("survey", "section"), [(survey, section) for survey in SURVEYS for section in RELEASED[survey]]
)
def test_what_was_released_is_still_there(surveyed, survey, section):
    released = RELEASED[survey][section]
    current = surveyed(survey).get(section, [])
    gone = [f"gone: {line}" for line in released if line not in current]
    new = [f"new:  {line}" for line in current if line not in released]
    assert not gone, "\n".join(gone + new)


@pytest.mark.parametrize("code", ["internal_error", "busy"])
def test_error_codes_that_are_costly_to_provoke_are_still_in_the_source(code):
    """The first needs a bug in kvatlas, and the second 16,384 sequences waiting at a worker."""
    sources = Path(kvatlas.__file__).parent.rglob("*.py")
    assert any(f'"{code}"' in source.read_text("utf-8") for source in sources)
