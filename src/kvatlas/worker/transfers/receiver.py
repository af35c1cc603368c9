"""Fetching blocks from a prefiller or a peer."""

import asyncio
import contextlib

import aiohttp
import msgspec

from kvatlas.api.transfer_params import PeerRequest, TransferParams
from kvatlas.clients.session import CONNECT_SECONDS, describe_error
from kvatlas.engines.transfers import PeerAddress
from kvatlas.scope import Prompt
from kvatlas.worker.engine import EngineCore
from kvatlas.worker.memory import ExportedPrefix
from kvatlas.worker.transfers import wire
from kvatlas.worker.transfers.wire import FetchError

_FETCH_TIMEOUT = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=30)
_RELEASE_SECONDS = 1.0
_HEADER_BYTES = 16 << 20


class BlockReceiver:
    """Its session must have no credentials, since a request names the address that it calls."""

    def __init__(self, session: aiohttp.ClientSession, engine: EngineCore) -> None:
        self._session = session
        self._engine = engine

    async def read(self, params: TransferParams, prompt: Prompt) -> ExportedPrefix:
        """Return all of a prompt but its last token, from the prefiller that has computed it."""
        address, name = _handoff_of(params)
        export = await self._fetch(address, wire.READ_PATH, name, prompt)
        if len(export.prefix) != len(prompt) - 1:
            raise FetchError("the blocks are for a shorter prompt")
        return export

    async def release(self, params: TransferParams) -> None:
        """Tell the prefiller that its blocks will not be read. A failure is left to its lease."""
        address, name = _handoff_of(params)
        with contextlib.suppress(FetchError, TimeoutError):
            async with asyncio.timeout(_RELEASE_SECONDS):
                await self._post(address, wire.RELEASE_PATH, name)

    async def pull(self, source: PeerRequest, model: str, prompt: Prompt) -> ExportedPrefix:
        query = wire.PullQuery(model, prompt.scope.salt, prompt.tokens.tolist())
        address = PeerAddress(source.remote_host, source.remote_port)
        return await self._fetch(address, wire.PULL_PATH, query, prompt)

    async def _fetch(
        self, address: PeerAddress, path: str, message: msgspec.Struct, prompt: Prompt
    ) -> ExportedPrefix:
        data = await self._post(address, path, message)
        shapes = self._engine.tensors.page_shapes
        try:
            return await asyncio.to_thread(wire.unpack_export, data, prompt, shapes)
        except ValueError as error:
            raise FetchError(str(error)) from None

    async def _post(self, address: PeerAddress, path: str, message: msgspec.Struct) -> bytes:
        limit = _HEADER_BYTES + sum(tensor.nbytes for tensor in self._engine.tensors.device)
        try:
            async with self._session.post(
                f"http://{address}{path}",
                data=msgspec.json.encode(message),
                timeout=_FETCH_TIMEOUT,
                allow_redirects=False,
            ) as response:
                if response.status != 200:
                    raise FetchError(f"{address} answered {response.status}")
                if response.content_length is None or response.content_length > limit:
                    raise FetchError(f"{address} offers more than this cache can hold")
                return await response.read()
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise FetchError(f"{address}: {describe_error(error)}") from None


def _handoff_of(params: TransferParams) -> tuple[PeerAddress, wire.HandoffName]:
    address = PeerAddress(params.remote_host or "", params.remote_port or 0)
    return address, wire.HandoffName(params.remote_request_id or "")
