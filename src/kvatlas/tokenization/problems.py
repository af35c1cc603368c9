"""The reasons why a model, or some of its prompts, cannot be tokenized locally."""

import importlib.util

INSTALL_EXTRA = "run `pip install '.[models]'` in the clone that kvatlas was installed from"


class TokenizerError(ValueError):
    """Something cannot be tokenized locally. `remedy` is None if the operator can do nothing."""

    def __init__(self, cause: str, remedy: str | None = None) -> None:
        super().__init__(cause if remedy is None else f"{cause}; {remedy}")
        self.cause = cause
        self.remedy = remedy


class MissingLibraryError(TokenizerError):
    """A library of the extra `kvatlas[models]` is not installed."""


def require_library(module: str, package: str) -> None:
    """Raise MissingLibraryError unless a module of the extra can be imported."""
    if importlib.util.find_spec(module) is None:
        cause = f"this model needs {package}, from the extra kvatlas[models]"
        raise MissingLibraryError(cause, INSTALL_EXTRA)
