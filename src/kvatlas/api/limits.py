"""Refusing a body whose parsing would hold up everyone else."""

from collections.abc import Callable
from itertools import islice
from typing import TypeVar

from kvatlas._native import json_shape
from kvatlas.api.json_edit import members
from kvatlas.api.request import BodyError

MAX_DEPTH = 128
MAX_FIELDS = 1024
MAX_NODES = 500_000
MAX_VALUES = 8_000_000


_T = TypeVar("_T")


def within_limits(body: bytes, parse: Callable[[], _T]) -> _T:
    """`parse` must show that it is an object. Raises BodyError."""
    depth, nodes, commas = json_shape(body)
    if depth > MAX_DEPTH:
        raise BodyError(f"the body's JSON is nested too deeply; the limit is {MAX_DEPTH} levels")
    if nodes > MAX_NODES:
        raise BodyError(f"the body may have at most {MAX_NODES:,} strings, objects and arrays")
    if commas >= MAX_VALUES:
        raise BodyError(f"the body may have at most {MAX_VALUES:,} values")
    parsed = parse()
    if nodes > MAX_FIELDS and any(islice(members(body), MAX_FIELDS, None)):
        raise BodyError(f"the body may have at most {MAX_FIELDS:,} fields")
    return parsed
