"""The shapes that vLLM's `kv_transfer_params` may have.

vLLM does not check them, and its engine exits on an assertion if some of their fields are missing.
"""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

PARAMS = "kv_transfer_params"

_Name = Annotated[str, Meta(min_length=1, max_length=1024)]
_Port = Annotated[int, Meta(ge=1, le=65535)]
_Count = Annotated[int, Meta(ge=0, lt=1 << 31)]
_Size = Annotated[int, Meta(ge=1, lt=1 << 16)]


class PeerRequest(Struct):
    """The place from which a worker is to pull, and a name for that one pull."""

    kv_request_id: _Name
    remote_host: _Name
    remote_port: _Port


class _PeerDestination(Struct):
    kv_request_id: _Name


class TransferParams(Struct, kw_only=True):
    """The fields that vLLM's `NixlConnector` and its `p2p` tier read. Others are ignored."""

    do_remote_decode: bool | None = None
    """The request is the first leg of a handoff."""
    do_remote_prefill: bool | None = None
    """The request is the second leg, and the following fields are the prefiller's."""
    remote_block_ids: list[list[_Count] | _Count] | None = None
    remote_engine_id: _Name | None = None
    remote_request_id: _Name | None = None
    remote_host: _Name | None = None
    remote_port: _Port | None = None
    remote_num_tokens: _Count | None = None
    remote_prefill_cached_tokens: _Count | None = None
    tp_size: _Size | None = None
    dcp_size: _Size | None = None
    pp_size: _Size | None = None
    transfer_mode: str | None = None
    remote_kv_source: PeerRequest | None = None
    remote_prefiller: PeerRequest | None = None
    remote_decoder: _PeerDestination | None = None

    def __post_init__(self) -> None:
        if not self.do_remote_prefill:
            return
        if self.do_remote_decode:
            raise ValueError("do_remote_prefill and do_remote_decode cannot both be true")
        needed = "block_ids", "engine_id", "request_id", "host", "port"
        for name in needed:
            if not getattr(self, f"remote_{name}"):
                raise ValueError(f"do_remote_prefill needs remote_{name}")

    @property
    def names_one_prompt(self) -> bool:
        """Whether the parameters would be shared by all the prompts of a batch, which fails."""
        peers = self.remote_kv_source, self.remote_prefiller, self.remote_decoder
        return bool(self.do_remote_prefill) or peers != (None, None, None)


def read_transfer_params(value: Any) -> TransferParams:
    """Check the decoded value of `kv_transfer_params`, or raise ValueError with the cause."""
    try:
        return msgspec.convert(value, TransferParams)
    except msgspec.ValidationError as error:
        raise ValueError(f"{PARAMS} are malformed: {error}") from None


def refuse_smuggled_params(extra_arguments: Any) -> None:
    """Raise ValueError if the parameters are among a request's extra arguments.

    vLLM passes those on as they are, and then takes them for the request's own.
    """
    if isinstance(extra_arguments, dict) and PARAMS in extra_arguments:
        raise ValueError(f"{PARAMS} belong at the top level of the body")
