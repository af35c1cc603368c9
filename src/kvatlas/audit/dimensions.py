"""The audit's columns. A dimension is one way in which two callers can differ, such as by salt."""

import secrets
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvatlas.audit.discovery import AuditedModel
from kvatlas.probing.variants import ProbeIdentity, ProbeVariant, random_image


class CallerPair(NamedTuple):
    """The owner (A) sends a prompt first, and the stranger (B) must not hit it."""

    owner: ProbeIdentity
    stranger: ProbeIdentity


class RowSetup(NamedTuple):
    """What one row of the audit has available for making callers."""

    variant: ProbeVariant
    model: AuditedModel
    all_models: Sequence[AuditedModel]
    key_count: int


class Dimension(NamedTuple):
    name: str
    description: str
    pairs: Callable[[RowSetup], list[CallerPair]]
    """Makes the callers to compare. It returns none if the dimension does not apply to the row."""
    why_no_pairs: str = ""


def _salted(model: str) -> ProbeIdentity:
    return ProbeIdentity(model, salt=f"audit-{secrets.token_hex(8)}")


def _two_salts(row: RowSetup) -> list[CallerPair]:
    stranger = ProbeIdentity(row.model.name, salt=f"other-{secrets.token_hex(8)}")
    return [CallerPair(_salted(row.model.name), stranger)]


def _salt_and_none(row: RowSetup) -> list[CallerPair]:
    return [CallerPair(_salted(row.model.name), ProbeIdentity(row.model.name))]


def _two_keys(row: RowSetup) -> list[CallerPair]:
    return _with_second_key(row, ProbeIdentity(row.model.name))


def _two_keys_with_one_salt(row: RowSetup) -> list[CallerPair]:
    return _with_second_key(row, _salted(row.model.name))


def _with_second_key(row: RowSetup, owner: ProbeIdentity) -> list[CallerPair]:
    if row.key_count < 2:
        return []
    return [CallerPair(owner, owner._replace(key=1))]


def _two_salts_under_an_adapter(row: RowSetup) -> list[CallerPair]:
    if not row.model.adapters:
        return []
    owner = _salted(row.model.adapters[0])
    return [CallerPair(owner, owner._replace(salt=f"other-{owner.salt}"))]


def _adapter_and_others(row: RowSetup) -> list[CallerPair]:
    if not row.model.adapters:
        return []
    owner = ProbeIdentity(row.model.adapters[0])
    others = [row.model.name, *row.model.adapters[1:2]]
    return [CallerPair(owner, ProbeIdentity(other)) for other in others]


def _two_models(row: RowSetup) -> list[CallerPair]:
    owner = ProbeIdentity(row.model.name)
    others = [model for model in row.all_models if model is not row.model]
    return [CallerPair(owner, ProbeIdentity(other.name)) for other in others]


def _two_images(row: RowSetup) -> list[CallerPair]:
    if not row.variant.sample.takes_images:
        return []
    owner = ProbeIdentity(row.model.name, image=random_image())
    return [CallerPair(owner, owner._replace(image=random_image()))]


_NO_SECOND_KEY = "--key is not given twice"
_NO_ADAPTER = "the model has no adapter"

SALT = Dimension("salt", "one salt against another", _two_salts)
MODEL = Dimension("model", "one model against another", _two_models, "there is no other model")
IMAGE = Dimension("image", "one image against another", _two_images, "this request takes no images")

DIMENSIONS = (
    SALT,
    Dimension("unsalted", "a salt against none", _salt_and_none),
    Dimension("key", "one API key against another", _two_keys, _NO_SECOND_KEY),
    Dimension(
        "key+salt",
        "one API key against another that sends the same salt",
        _two_keys_with_one_salt,
        _NO_SECOND_KEY,
    ),
    Dimension(
        "adapter+salt",
        "one salt against another, under an adapter",
        _two_salts_under_an_adapter,
        _NO_ADAPTER,
    ),
    Dimension(
        "adapter",
        "an adapter against its base model, and against another adapter",
        _adapter_and_others,
        _NO_ADAPTER,
    ),
    MODEL,
    IMAGE,
)
