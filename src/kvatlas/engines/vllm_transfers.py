"""vLLM's two kinds of transfer: handoffs by `NixlConnector`, and pulls by the `p2p` tier.

The metrics show whether a server has either. Its role, its lease and its peer address are only on
`/server_info`, which vLLM serves in its development mode.
"""

import secrets
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from kvatlas.api import completions
from kvatlas.api.route import Route
from kvatlas.api.transfer_params import PARAMS, read_transfer_params
from kvatlas.api.usage import read_usage
from kvatlas.engines.adapter import ServerPages
from kvatlas.engines.prometheus import read_samples
from kvatlas.engines.transfers import (
    DEFAULT_LEASE_SECONDS,
    Fields,
    PeerAddress,
    PullProtocol,
    Role,
    SequentialHandoff,
    TransferSetup,
)

CONFIG_PATH = "/server_info?config_format=json"
EXPIRED_LEASES = "vllm:nixl_num_kv_expired_reqs_total"
OFFLOAD_CONFIG = "vllm:kv_offload_config_info"

_METRICS_PATH = "/metrics"
_HANDOFF_CONNECTORS = ("NixlConnector", "NixlPullConnector")
_ROLES = {"kv_producer": Role.PREFILL, "kv_consumer": Role.DECODE}
_ANY_HOST = ("", "*", "0.0.0.0", "::")
_Port = Annotated[int, Meta(ge=1, le=65535)]


class SecondaryTier(Struct):
    type: str = ""
    host: str | None = None
    port: _Port | None = None


class ConnectorOptions(Struct):
    kv_lease_duration: Annotated[float, Meta(gt=0, le=1e6)] = DEFAULT_LEASE_SECONDS
    secondary_tiers: list[SecondaryTier] = []
    connectors: list["ConnectorConfig"] = []
    """The parts of a `MultiConnector`."""


class ConnectorConfig(Struct):
    """The value of `--kv-transfer-config`."""

    kv_connector: str | None = None
    kv_role: Literal["kv_producer", "kv_consumer", "kv_both"] | None = None
    kv_load_failure_policy: Literal["fail", "recompute"] = "fail"
    kv_connector_extra_config: ConnectorOptions = msgspec.field(default_factory=ConnectorOptions)

    @property
    def handoff_connector(self) -> "ConnectorConfig | None":
        return next((one for one in self._parts() if one.kv_connector in _HANDOFF_CONNECTORS), None)

    @property
    def peer_tier(self) -> SecondaryTier | None:
        options = (part.kv_connector_extra_config for part in self._parts())
        tiers = (tier for one in options for tier in one.secondary_tiers)
        return next((tier for tier in tiers if tier.type == "p2p"), None)

    def _parts(self) -> Iterator["ConnectorConfig"]:
        yield self
        yield from self.kv_connector_extra_config.connectors


class _Config(Struct):
    kv_transfer_config: ConnectorConfig | None = None


class _Environment(Struct, rename="upper"):
    vllm_p2p_side_channel_host: str = ""
    vllm_p2p_side_channel_port: _Port | None = None


class _ServerInfo(Struct):
    vllm_config: _Config
    vllm_env: _Environment = msgspec.field(default_factory=_Environment)


class _PrefillAnswer(Struct):
    kv_transfer_params: dict[str, Any]


def further_paths(pages: ServerPages) -> tuple[str, ...]:
    """Ask for the configuration only if a connector shows, since that page is slow at first."""
    return (CONFIG_PATH,) if any(_connectors_in_metrics(pages)) else ()


def describe_transfers(pages: ServerPages) -> TransferSetup:
    has_nixl, pulls = _connectors_in_metrics(pages)
    info = pages.json(CONFIG_PATH, _ServerInfo)
    if info is None or info.vllm_config.kv_transfer_config is None:
        return TransferSetup(has_handoffs=has_nixl or None, pulls=pulls)
    config = info.vllm_config.kv_transfer_config
    peer = None
    if tier := config.peer_tier:
        host = tier.host or info.vllm_env.vllm_p2p_side_channel_host
        port = tier.port or info.vllm_env.vllm_p2p_side_channel_port
        if port is not None:
            peer = PeerAddress(pages.host.strip("[]") if host in _ANY_HOST else host, port)
    connector = config.handoff_connector
    if connector is None:
        return TransferSetup(has_handoffs=False, pulls=pulls, peer=peer)
    return TransferSetup(
        role=_ROLES.get(connector.kv_role or "", Role.BOTH),
        has_handoffs=True,
        lease_seconds=connector.kv_connector_extra_config.kv_lease_duration,
        pulls=pulls,
        peer=peer,
    )


def _connectors_in_metrics(pages: ServerPages) -> tuple[bool, bool]:
    """Tell whether the metrics show a NIXL connector, and whether they show a peer tier."""
    samples = read_samples(pages.bodies.get(_METRICS_PATH, b""), (EXPIRED_LEASES, OFFLOAD_CONFIG))
    has_nixl = any(sample.name == EXPIRED_LEASES for sample in samples)
    return has_nixl, any(sample.labels.get("tier", "").endswith("p2p") for sample in samples)


def _decode_fields(answer: bytes) -> Fields | None:
    try:
        params = msgspec.json.decode(answer, type=_PrefillAnswer).kv_transfer_params
        checked = read_transfer_params(params)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None
    if not checked.do_remote_prefill or checked.transfer_mode not in (None, "pull"):
        return None
    usage = read_usage(answer)
    if checked.remote_prefill_cached_tokens is None and usage is not None:
        # Without this field, the decoder would report the whole prompt as cached.
        params["remote_prefill_cached_tokens"] = usage.cached_tokens or 0
    return {PARAMS: params}


def _release_request(fields: Fields) -> tuple[Route, Fields]:
    """vLLM has no route for a release, but frees the blocks of a request that it rejects."""
    model = f"release-{secrets.token_hex(8)}"
    return completions.ROUTE, {"model": model, "prompt": "x", "max_tokens": 1 << 30, **fields}


def _pull_fields(peer: PeerAddress) -> Fields:
    source = {
        "kv_request_id": secrets.token_hex(16),
        "remote_host": peer.host,
        "remote_port": peer.port,
    }
    return {PARAMS: {"remote_kv_source": source}}


HANDOFF = SequentialHandoff(
    prefill_fields={PARAMS: {"do_remote_decode": True}},
    decode_fields=_decode_fields,
    release_request=_release_request,
    skips_last_token=True,
    loses_window_edge=True,
)
PULL = PullProtocol(fields=_pull_fields, host_tier_only=True)
