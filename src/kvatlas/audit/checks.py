"""The checks that an audit can run. The command line reads this without loading any client."""

from enum import StrEnum


class AuditCheck(StrEnum):
    ISOLATION = "isolation"
    INTEGRITY = "integrity"
