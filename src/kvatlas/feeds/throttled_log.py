"""`ThrottledLog` keeps a faulty event stream from flooding the log.

Such warnings quote batch numbers and topics, so few of them are equal, and `WarnOnce` would not
hold them back.
"""

import logging
import time

_QUIET_SECONDS = 10.0


class ThrottledLog:
    """This logs a warning about one subject, and drops further warnings for ten seconds."""

    def __init__(self, log: logging.Logger, subject: str) -> None:
        self._log = log
        self._subject = subject
        self._quiet_until = 0.0

    def warn(self, warning: str | None) -> None:
        """Log a warning, unless it is None or follows the previous warning too closely."""
        if not warning:
            return
        now = time.monotonic()
        if now >= self._quiet_until:
            self._quiet_until = now + _QUIET_SECONDS
            self._log.warning("%s: %s", self._subject, warning)
