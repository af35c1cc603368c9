"""Logging a lasting problem once, however often it is met."""

import logging

_MAX_REMEMBERED = 256


class WarnOnce:
    """Logs each distinct warning once, until `reset` says that the problem is over."""

    def __init__(self, log: logging.Logger, template: str = "%s") -> None:
        """`template` is the log line, with `%s` in the place of the problem."""
        self.problem: str | None = None
        """The latest problem since the last reset, for status pages."""
        self._log = log
        self._template = template
        self._logged: set[str] = set()

    def warn(self, problem: str) -> None:
        self.problem = problem
        if problem in self._logged:
            return
        if len(self._logged) >= _MAX_REMEMBERED:
            self._logged.clear()
        self._logged.add(problem)
        self._log.warning("%s", self._template.replace("%s", problem, 1))

    def reset(self) -> None:
        self.problem = None
        self._logged.clear()
