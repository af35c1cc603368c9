"""What an operator tells the gateway."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING

from kvatlas.clients.credentials import Credentials
from kvatlas.fleet.settings import FleetSettings, PodSource, WorkerSpec
from kvatlas.routing.policies import DEFAULT_POLICY
from kvatlas.routing.transfers.rules import TransferRules
from kvatlas.tenants.file import TenantFile
from kvatlas.tokenization.settings import TokenizerSettings
from kvatlas.web.admin_auth import AdminAuth, is_loopback
from kvatlas.web.server import STALL_SECONDS, StartupError
from kvatlas.web.tls import CertificateFiles

if TYPE_CHECKING:
    from kvatlas.tokenization.template import ChatTemplate

DEFAULT_ADMIN_PORT = 9180


class IntegrityMode(StrEnum):
    """Whether workers get the integrity check, and what becomes of one that fails."""

    OFF = "off"
    REPORT = "report"
    EXCLUDE = "exclude"


@dataclass(frozen=True)
class CorsSettings:
    """What browsers may send from other origins. `*` allows everything, as vLLM does by default."""

    origins: Sequence[str] = ("*",)
    methods: Sequence[str] = ("*",)
    headers: Sequence[str] = ("*",)
    allow_credentials: bool = False


@dataclass(frozen=True)
class PickerSettings:
    """The port on which Envoy asks the gateway where to send each request."""

    host: str = "127.0.0.1"
    port: int = 0
    certificate: CertificateFiles | None = None
    fallbacks: int = 0
    """How many further workers are named after the chosen one."""
    is_unprotected: bool = False
    """The operator has said that the network keeps others away from the port."""

    def required_token(self, auth: AdminAuth) -> str | None:
        """Return the token that callers must send. Raise StartupError if nothing protects them."""
        checks_clients = self.certificate and self.certificate.client_authorities
        if is_loopback(self.host) or checks_clients or self.is_unprotected:
            return None
        if auth.token is None and not auth.waived:
            raise StartupError(
                f"the picker would be open to anyone who can reach {self.host}, and it returns "
                "tenants' salts and the workers' key; set --token or --picker-client-ca, or pass "
                "--insecure-picker"
            )
        return auth.token


@dataclass(frozen=True)
class GatewaySettings:
    """The flags of `kvatlas serve`. docs/gateway.md describes each."""

    workers: Sequence[WorkerSpec] = ()
    host: str = "127.0.0.1"
    port: int = 8080
    admin_host: str = "127.0.0.1"
    admin_port: int | None = None
    """None takes DEFAULT_ADMIN_PORT, or a free port if that one is taken."""
    max_body_bytes: int = 64 << 20
    processes: int = 1
    """The number of fronts. With more than one, each is a process of its own."""
    workers_file: Path | None = None
    workers_dns: Sequence[str] = ()
    pods: PodSource | None = None
    certificate: CertificateFiles | None = None
    """With a certificate, the public port speaks TLS."""
    picker: PickerSettings | None = None
    policy: str = DEFAULT_POLICY
    tokenizers: Mapping[str, str] = field(default_factory=dict)
    chat_templates: Mapping[str, "ChatTemplate"] = field(default_factory=dict)
    model_aliases: Mapping[str, str] = field(default_factory=dict)
    cors: CorsSettings = field(default_factory=CorsSettings)
    peers: Sequence[str] = ()
    """The admin URLs of other replicas."""
    shared_state: str | None = field(default=None, repr=False)
    tenants: TenantFile | None = None
    allow_inconclusive: bool = False
    integrity_check: IntegrityMode = IntegrityMode.OFF
    admin_auth: AdminAuth = field(default_factory=AdminAuth)
    worker_key: str | None = field(default=None, repr=False)
    ca_file: str | None = None
    max_in_flight: int = 10_000
    max_worker_requests: int = 1024
    queue_seconds: float = 0.0
    worker_timeout: float = FleetSettings.worker_timeout
    client_timeout: float = STALL_SECONDS
    drain_seconds: float = 25.0
    history: int = 10_000
    request_log: Path | None = None
    record_trace: Path | None = None
    poll_seconds: float = FleetSettings.poll_seconds
    transfer_rules: TransferRules = field(default_factory=TransferRules)

    @property
    def own_credentials(self) -> Credentials:
        """The credentials for kvatlas's other servers."""
        return Credentials(self.admin_auth.token, self.ca_file)

    @property
    def fleet(self) -> FleetSettings:
        return FleetSettings(
            workers=self.workers,
            workers_file=self.workers_file,
            workers_dns=self.workers_dns,
            pods=self.pods,
            model_aliases=self.model_aliases,
            worker_key=self.worker_key,
            own_credentials=self.own_credentials,
            ca_file=self.ca_file,
            worker_timeout=self.worker_timeout,
            poll_seconds=self.poll_seconds,
            transfer_rules=self.transfer_rules,
        )

    @property
    def tokenization(self) -> TokenizerSettings:
        return TokenizerSettings(self.tokenizers, self.chat_templates)
