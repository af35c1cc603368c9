"""This module has the settings of `kvatlas index`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kvatlas.indexer import schema
from kvatlas.keys import SaltScheme
from kvatlas.web.admin_auth import AdminAuth


@dataclass(frozen=True)
class IndexerSettings:
    host: str = "127.0.0.1"
    port: int = 8090
    salt_scheme: SaltScheme = SaltScheme.DEEPINFRA
    workers: Sequence[schema.Register] = ()
    peers: Sequence[str] = ()
    access_log: Path | None = None
    access_log_local_time: bool = False
    trace_id_header: str = "x-trace-id"
    admin_auth: AdminAuth = field(default_factory=AdminAuth)
    ca_file: str | None = None
    pods: schema.Register | None = None
    """For `--listen`, this has the endpoint to bind, and the fields for registering each pod."""
