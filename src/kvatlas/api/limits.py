"""Refuses a request body whose parsing would block the event loop for too long."""

from collections.abc import Callable
from itertools import islice
from typing import TypeVar

from kvatlas._native import json_shape
from kvatlas.api.json_edit import members
from kvatlas.api.request import BodyError

MAX_DEPTH = 128
MAX_FIELDS = 1024
"""The limit on the members of the top-level object."""
MAX_NODES = 500_000
"""The limit on strings, objects and arrays, which cost more to parse than numbers do."""
MAX_VALUES = 8_000_000

_T = TypeVar("_T")


def within_limits(body: bytes, parse: Callable[[], _T]) -> _T:
    """Return `parse()` if the body is within the limits, and otherwise raise BodyError.

    `parse` must raise unless the body is a valid JSON object, since its fields are counted next.
    """
    depth, nodes, commas = json_shape(body)
    if depth > MAX_DEPTH:
        raise BodyError(f"the body's JSON is nested too deeply; the limit is {MAX_DEPTH} levels")
    if nodes > MAX_NODES:
        raise BodyError(f"the body may have at most {MAX_NODES:,} strings, objects and arrays")
    if commas >= MAX_VALUES:
        raise BodyError(f"the body may have at most {MAX_VALUES:,} values")
    parsed = parse()
    # Each field's name is a node, so a body with few nodes needs no count.
    if nodes > MAX_FIELDS and any(islice(members(body), MAX_FIELDS, None)):
        raise BodyError(f"the body may have at most {MAX_FIELDS:,} fields")
    return parsed
