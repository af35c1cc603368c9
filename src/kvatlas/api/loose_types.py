"""Reading booleans and integers as loosely as the engines do.

The engines validate requests with Pydantic, which takes `1` or `"yes"` for true and `1.0` or `"1"`
for one. Each function raises ValueError for a value that Pydantic refuses.
"""

import re
from typing import Any

_BOOLEAN_WORDS = {
    **dict.fromkeys(["1", "on", "t", "true", "y", "yes"], True),
    **dict.fromkeys(["0", "off", "f", "false", "n", "no"], False),
}
_INTEGER_TEXT = re.compile(r"\s*([+-]?[0-9]{1,18}(?:_[0-9]{1,18}){0,5})(?:\.0+)?\s*")


def loose_bool(value: Any, name: str) -> bool | None:
    """Return the boolean in the field `name`, or None if the field is null."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int | float) and value in (0, 1):
        return bool(value)
    if isinstance(value, str) and value.lower() in _BOOLEAN_WORDS:
        return _BOOLEAN_WORDS[value.lower()]
    raise ValueError(f"{name} must be true or false")


def loose_int(value: Any, name: str) -> int | None:
    """Return the integer in the field `name`, or None if the field is null."""
    if value is None:
        return None
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    digits = _INTEGER_TEXT.fullmatch(value) if isinstance(value, str) else None
    if digits is None:
        raise ValueError(f"{name} must be a whole number")
    return int(digits[1])
