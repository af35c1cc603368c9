"""Telling an operator which extra a flag needs."""

from importlib.util import find_spec

_MODULES = {
    "picker": ("grpc", "google.protobuf"),
    "kubernetes": ("lightkube",),
    "tracing": ("opentelemetry.sdk", "opentelemetry.exporter.otlp"),
}


def missing_extra(extra: str, feature: str) -> str | None:
    """Return the message for a feature whose extra is not installed, or None if it is."""
    try:
        if all(map(find_spec, _MODULES[extra])):
            return None
    except ImportError:  # A parent package is missing.
        pass
    return (
        f"{feature} needs the extra kvatlas[{extra}]; "
        f"run `pip install '.[{extra}]'` in the clone that kvatlas was installed from"
    )
