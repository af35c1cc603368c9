"""Handing blocks to other workers: pinned ones to a decoder, and cached ones to a peer."""

import asyncio
import secrets
from typing import Any

from kvatlas.engines.transfers import PeerAddress
from kvatlas.scope import Prompt, Scope
from kvatlas.web.http import HttpError, Request, Response
from kvatlas.worker.engine import EngineSequence
from kvatlas.worker.engine_loop import EngineLoop
from kvatlas.worker.loader import LoadedModel
from kvatlas.worker.memory import ExportedPrefix
from kvatlas.worker.prompts import check_token_ids
from kvatlas.worker.schema import decode_json
from kvatlas.worker.transfers.wire import HandoffName, PullQuery, pack_export

_OCTETS = (("content-type", "application/octet-stream"),)


class BlockSender:
    """Keeps the handoffs that wait for their decoders, and serves the routes under /kv_transfer."""

    def __init__(self, loaded: LoadedModel, engine_loop: EngineLoop, lease_seconds: float) -> None:
        self.expired_leases = 0
        self._loaded = loaded
        self._engine_loop = engine_loop
        self._lease_seconds = lease_seconds
        self._engine_id = secrets.token_hex(16)
        self._pinned: dict[str, tuple[EngineSequence, asyncio.TimerHandle]] = {}

    def offer(self, sequence: EngineSequence, address: PeerAddress) -> dict[str, Any]:
        """Start the lease of a finished first leg, and return its `kv_transfer_params`."""
        assert sequence.snapshot is not None
        name = secrets.token_hex(16)
        timer = asyncio.get_running_loop().call_later(self._lease_seconds, self._expire, name)
        self._pinned[name] = sequence, timer
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_block_ids": [list(blocks) for blocks in sequence.snapshot.blocks],
            "remote_engine_id": self._engine_id,
            "remote_request_id": name,
            "remote_host": address.host,
            "remote_port": address.port,
            "remote_num_tokens": len(sequence.snapshot.prefix),
            "remote_prefill_cached_tokens": sequence.cached_tokens,
            "transfer_mode": "pull",
        }

    async def read(self, request: Request) -> Response:
        snapshot = self._take(decode_json(request.body, HandoffName).request_id)
        if snapshot is None:
            raise HttpError(404, "that handoff has been read, or its lease has ended", "not_found")
        return await _packed(snapshot)

    def release(self, request: Request) -> Response:
        self._take(decode_json(request.body, HandoffName).request_id)
        return Response()

    async def pull(self, request: Request) -> Response:
        query = decode_json(request.body, PullQuery)
        check_token_ids(self._loaded, "the prompt", query.tokens)
        variant = self._loaded.variants.get(query.model)
        export = None
        if variant is not None and query.tokens:
            scope = Scope(self._loaded.name, variant.adapter, query.salt)
            export = await self._engine_loop.export_hit(Prompt(query.tokens, scope))
        if export is None:
            raise HttpError(404, "nothing of that prompt is cached", "not_found")
        return await _packed(export)

    def close(self) -> None:
        for name in list(self._pinned):
            self._take(name)

    def _expire(self, name: str) -> None:
        self.expired_leases += 1
        self._take(name)

    def _take(self, name: str) -> ExportedPrefix | None:
        if name not in self._pinned:
            return None
        sequence, timer = self._pinned.pop(name)
        timer.cancel()
        self._engine_loop.unpin(sequence)
        return sequence.snapshot


async def _packed(export: ExportedPrefix) -> Response:
    return Response(200, await asyncio.to_thread(pack_export, export), _OCTETS)
