"""One request's way through the pipeline, when Envoy carries it to the worker.

The picker cannot try a second worker once Envoy has the request. So a worker's error reaches the
client, unless Envoy itself goes on to a fallback.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from kvatlas.clients.upstream import MAX_ANSWER_BYTES, UpstreamError, UpstreamFault
from kvatlas.gateway.errors import worker_failed
from kvatlas.gateway.frontends.picker.addresses import Addresses
from kvatlas.gateway.frontends.picker.stream import PickerRequest, ResponseHead, StreamClosedError
from kvatlas.gateway.request_context import Carriage, Forward, RequestContext
from kvatlas.gateway.response_reader import ResponseReader
from kvatlas.gateway.transfers.attempt import TransferError
from kvatlas.web.http import HttpError

_SIDECAR_HEADERS = frozenset(["x-prefiller-host-port", "x-kv-cache-source-host-port"])
"""With these, a client could make llm-d's sidecar send its prompt to any address."""
_ENVOYS_HEADERS = ("x-envoy-", "x-forwarded-proto")
_OWN_HEADERS = "x-kvatlas-"


@dataclass
class Exchange:
    context: RequestContext
    request: PickerRequest
    addresses: Addresses
    fallbacks: int

    _reader: ResponseReader | None = None

    async def run(self) -> None:
        """Serve the request. Raise HttpError for an answer of the gateway's own."""
        stream = self.request.stream
        with self._cancelled_if_envoy_gives_up():
            forward, destinations = await self._choose()
        try:
            with forward.worker.carried_by_envoy():
                await self._send(forward, destinations)
                if forward.transfer is None:
                    await self._relay(forward, destinations[0])
                else:
                    async with forward.transfer.guarding():
                        await self._relay(forward, destinations[0])
        except UpstreamError as error:
            self.context.on_failure(error)
            raise worker_failed(error) from None
        except TransferError as error:
            self.context.on_failed_transfer(error)
            raise error.for_client from None
        except (StreamClosedError, asyncio.CancelledError):
            # A client may leave at the last event. Without bodies, the end looks just like that.
            reader = self._reader
            if reader is None or (stream.has_response_bodies and not reader.has_ended):
                raise asyncio.CancelledError from None
            await self.context.end_attempt()

    @contextlib.contextmanager
    def _cancelled_if_envoy_gives_up(self) -> Iterator[None]:
        """Envoy says nothing while it waits for a destination, unless the request is over."""
        task = asyncio.current_task()
        assert task is not None

        def cancel(_: object) -> None:
            task.cancel()

        next_message = self.request.stream.read_ahead()
        next_message.add_done_callback(cancel)
        try:
            yield
        finally:
            next_message.remove_done_callback(cancel)

    async def _choose(self) -> tuple[Forward, list[str]]:
        """Return what to send, and the addresses of its worker and of any fallbacks."""
        subset = self.request.subset
        allowed = None if subset is None else await self.addresses.workers_at(subset)
        sees_bodies = self.request.stream.has_response_bodies
        await self.context.prepare(Carriage(sees_bodies, allowed, self.fallbacks))
        while True:
            forward = await self.context.next_attempt()
            assert forward is not None, "no worker has answered, so giving up raises an error"
            try:
                destinations = [await self.addresses.of(forward.worker)]
            except UpstreamError as error:
                self.context.on_failure(error)
                continue
            for fallback in forward.fallbacks:
                with contextlib.suppress(UpstreamError):
                    destinations.append(await self.addresses.of(fallback))
            return forward, destinations

    async def _send(self, forward: Forward, destinations: list[str]) -> None:
        given = self.request.headers
        wanted = {**forward.headers, **forward.worker.credentials.headers}
        removed = [
            name
            for name in given
            if name in _SIDECAR_HEADERS or not (name in wanted or name.startswith(_ENVOYS_HEADERS))
        ]
        changed = {name: value for name, value in wanted.items() if given.get(name) != value}
        changed[":path"] = forward.worker.connections.path_prefix + forward.path_and_query
        await self.request.stream.send_request(destinations, changed, removed, forward.body)
        self.context.drop_body()

    async def _relay(self, forward: Forward, destination: str) -> None:
        """Pass the answer on. The client gets nothing until its beginning has been checked."""
        stream = self.request.stream
        head = await stream.read_response_head()
        if head.served_by not in (None, destination):
            await self._note_other_worker(head.served_by or "")
        reader = self.context.on_response(head.status, head.headers)
        held = await self._read_beginning(reader, has_transfer=forward.transfer is not None)
        if reader.is_error:
            await self.context.check_worker()
        # Without its body, a stream shows nothing of the transfer, whose checks therefore go on.
        if forward.transfer is not None and (stream.has_response_bodies or not reader.is_stream):
            await forward.transfer.confirm(reader)
        self._reader = reader
        await stream.send_response_head(*self._changes_to(head, reader))
        if not stream.has_response_bodies:
            await stream.wait_until_closed()
            raise StreamClosedError
        while not stream.has_response_ended:
            await stream.send_response_piece(held)
            held = self._passed_on(reader, await stream.read_response_piece())
        # The attempt ends first, so that the client's next turn finds the gateway up to date.
        self._reader = None
        await self.context.end_attempt()
        await stream.send_response_piece(held)

    async def _read_beginning(self, reader: ResponseReader, *, has_transfer: bool) -> bytes:
        """Return a stream's first events, or all of any other answer."""
        stream = self.request.stream
        if not stream.has_response_bodies:
            reader.without_body()
            return b""
        held = bytearray()
        while not stream.has_response_ended:
            piece = await stream.read_response_piece()
            held += self._passed_on(reader, piece) if reader.is_stream else piece
            if len(held) > MAX_ANSWER_BYTES:
                why = f"its answer has over {MAX_ANSWER_BYTES >> 20} MiB"
                raise UpstreamError(UpstreamFault.BROKEN, why)
            if reader.is_stream and held and not (has_transfer and reader.awaits_token):
                break
        body = bytes(held)
        if not reader.is_stream:
            reader.on_body(body)
        return body

    def _passed_on(self, reader: ResponseReader, piece: bytes) -> bytes:
        is_last = self.request.stream.has_response_ended
        return reader.on_last_chunk(piece) if is_last else reader.on_chunk(piece)

    async def _note_other_worker(self, address: str) -> None:
        urls = await self.addresses.workers_at([address])
        if not await self.context.served_by(min(urls, default=None)):
            message = "Envoy sent the request to a worker that the picker had not allowed"
            raise HttpError(502, message, "wrong_worker")

    def _changes_to(
        self, head: ResponseHead, reader: ResponseReader
    ) -> tuple[list[tuple[str, str]], list[str]]:
        """Return the headers to set on the worker's answer, and the names of those to remove."""
        added = [one for one in reader.client_headers if one not in head.headers]
        forged = [
            name
            for name, value in head.headers
            if name.startswith(_OWN_HEADERS) and (name, value) not in reader.client_headers
        ]
        return [*added, *self.request.added_headers], forged
