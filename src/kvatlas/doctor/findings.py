"""What the doctor reports about each link."""

from enum import StrEnum
from typing import NamedTuple


class LinkState(StrEnum):
    OK = "ok"
    WEAK = "weak"
    """Routing works without the link, but not as well."""
    BROKEN = "broken"
    SKIPPED = "skipped"


class CheckResult(NamedTuple):
    state: LinkState
    detail: str
    remedy: str | None = None


class Finding(NamedTuple):
    link: str
    state: LinkState
    detail: str
    remedy: str | None = None


def ok(detail: str) -> CheckResult:
    return CheckResult(LinkState.OK, detail)


def weak(detail: str, remedy: str | None) -> CheckResult:
    return CheckResult(LinkState.WEAK, detail, remedy)


def broken(detail: str, remedy: str) -> CheckResult:
    return CheckResult(LinkState.BROKEN, detail, remedy)


def skipped(detail: str) -> CheckResult:
    return CheckResult(LinkState.SKIPPED, detail)
