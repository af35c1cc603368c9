"""What `--kv-transfer-config` sets up, and what a request's `kv_transfer_params` then do."""

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import msgspec

from kvatlas.api.transfer_params import TransferParams
from kvatlas.engines.transfers import PeerAddress
from kvatlas.engines.vllm_transfers import ConnectorConfig
from kvatlas.web.http import HttpError, Request
from kvatlas.worker.engine import EngineSequence
from kvatlas.worker.schema import bad_request
from kvatlas.worker.transfers.sender import BlockSender
from kvatlas.worker.transfers.wire import FetchError

if TYPE_CHECKING:  # The HTTP client is slow to load.
    from kvatlas.worker.transfers.receiver import BlockReceiver

_log = logging.getLogger(__name__)
_ANY_HOST = ("", "0.0.0.0", "::")


@dataclass
class Connector:
    """As in vLLM, the role is only stated. Any worker with a handoff connector takes either leg."""

    config: ConnectorConfig
    sender: BlockSender
    receiver: "BlockReceiver"
    address: PeerAddress
    """Where other workers reach this one. The port is set once the worker listens."""

    def server_info(self) -> dict[str, Any]:
        """Return the parts of vLLM's `/server_info` that describe its transfers."""
        return {
            "vllm_config": {"kv_transfer_config": msgspec.to_builtins(self.config)},
            "vllm_env": {
                "VLLM_P2P_SIDE_CHANNEL_HOST": self.address.host,
                "VLLM_P2P_SIDE_CHANNEL_PORT": self.address.port,
            },
        }

    def is_second_leg(self, params: TransferParams) -> bool:
        return bool(params.do_remote_prefill) and self.config.handoff_connector is not None

    async def prepare(
        self, params: TransferParams, model_name: str, sequences: list[EngineSequence]
    ) -> None:
        """Fetch the blocks that a request is to load, or raise HttpError."""
        hands_off = bool(params.do_remote_decode) and self.config.handoff_connector is not None
        source = params.remote_kv_source if self.config.peer_tier else None
        if not (hands_off or source or self.is_second_leg(params)):
            return
        sequence, *others = sequences
        if others or sequence.needs_prompt_logprobs:
            raise bad_request("a transfer takes one prompt, with n=1 and no logprobs of the prompt")
        if hands_off:
            sequence.keep_for_handoff()
        try:
            if self.is_second_leg(params):
                sequence.load(await self.receiver.read(params, sequence.prompt))
                sequence.prefillers_hit = params.remote_prefill_cached_tokens
            elif source is not None:
                sequence.load(await self.receiver.pull(source, model_name, sequence.prompt))
                sequence.is_pull = True
        except FetchError as error:
            if self.is_second_leg(params) and self.config.kv_load_failure_policy == "fail":
                message = f"the KV cache could not be loaded: {error}"
                raise HttpError(500, message, "kv_load_failed") from None
            _log.info("computing a prompt whose KV cache could not be loaded: %s", error)

    def offer(self, sequence: EngineSequence, request: Request) -> dict[str, Any]:
        """Return the parameters of a finished first leg."""
        host = self.address.host
        if host in _ANY_HOST:  # The decoder is taken to reach this worker as the client has.
            host = urlsplit(f"//{request.headers.get('host', '')}").hostname or "127.0.0.1"
        return self.sender.offer(sequence, PeerAddress(host, self.address.port))
