"""`EventStream` keeps one rank's batches in order and recovers lost batches, without any I/O.

Each rank numbers its batches from 0, and a restarted engine starts again without saying so. Any
batch that was missed may have held removals.

Invariant: a rank's blocks are visible only while they are the blocks that one run of the engine
had after the batch `last_seq`, and no later batch is known to exist. Otherwise the stream is
*blocked*: it shows no blocks, buffers live batches, and asks its sources for what it lacks. Each
request overlaps with the last batch applied, which reveals a restart whatever the numbers say.

The phase of a stream follows from its fields.

| Phase      | Fields                           | Meaning                                       |
|------------|----------------------------------|-----------------------------------------------|
| New        | not blocked, `last_seq` is None  | The stream has no blocks and no position.     |
| Live       | not blocked, `last_seq` is set   | Each batch is applied as it arrives.          |
| Recovering | blocked, `recovering`            | Missing batches or a dump are being fetched.  |
| Loading    | blocked, `Fetch.loading_dump`    | A dump is replacing the rank's blocks.        |
| Draining   | blocked, `draining`              | Buffered batches are being applied in slices. |
| Suspended  | blocked, not `recovering`        | The engine is silent; its blocks stay hidden. |

A stream with recovery sources starts in Recovering, and any other stream starts in New.

| From       | To         | When                                                                 |
|------------|------------|----------------------------------------------------------------------|
| New        | Live       | A live batch arrives, or `start_empty` is called.                    |
| Live       | Recovering | There is a gap, a malformed message, a disconnect or a restart.      |
| Live       | Recovering | A source that used to answer fails the check of an idle stream.      |
| Live       | Loading    | A source sends a dump that may know more than the stream does.       |
| Recovering | Loading    | A source answers with a dump.                                        |
| Recovering | Draining   | The gap is closed, and the buffered batches exceed one slice.        |
| Recovering | Live       | Every batch that is known to exist has been applied.                 |
| Recovering | Live       | Time runs out with batches missing. The stream drops its blocks, and |
|            |            | goes on from the newest batches with a partial view.                 |
| Recovering | Suspended  | Time runs out, and no newer batch is known to exist.                 |
| Loading    | Recovering | The dump ends, or it breaks off and is discarded.                    |
| Draining   | Live       | The buffer is empty and no batch is missing.                         |
| Draining   | Recovering | The buffered batches have another gap.                               |
| Suspended  | Live       | A source answers, or the next live batch arrives.                    |
| Suspended  | Recovering | Another fault occurs.                                                |

Without sources, a fault drops the blocks at once. A gap or a restart then leads back to Live with a
partial view, and a disconnect or a malformed message leads to New. `expect_peer` blocks a stream in
any phase, until a peer's dump has been loaded or has failed.

A driver calls `poll` often, carries out the `Fetch` that it returns, and passes the answer to the
`on_` methods. feeds/recovery.py has the driver of the servers.
"""

from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

from kvatlas.events.model import Batch, Hashed, Stored, Watermark
from kvatlas.index.cache_layout import Report
from kvatlas.index.event_applier import EventApplier
from kvatlas.index.rank import Rank
from kvatlas.index.recovery.batch_identity import (
    labels_digest,
    payload_digest,
    same_batch,
    stub_of,
    stub_of_watermark,
)
from kvatlas.index.recovery.reorder_buffer import ReorderBuffer, estimated_bytes
from kvatlas.index.recovery.sources import Fetch, RecoverySourceKind, SourceSelector

IDLE_SECONDS = 1.0
"""A stream that has had no batch for this long asks a source whether it has missed any."""
RECOVERY_TIMEOUT_SECONDS = 3.0
"""A blocked stream stops waiting for its sources after this long without progress."""

_REFETCH_SECONDS = 0.05
_DRAIN_SLICE_BYTES = 256 << 10
_RECENT_BATCHES = 256
_NEVER = 1 << 64
_UNCONFIRMED_HASHES = (
    "some blocks have other hashes than their tokens and salt give, so they are kept apart. "
    "That is right for an adapter, a hidden salt or an extra_key; otherwise the engine uses a "
    "hash that kvatlas does not know"
)


class StreamObserver(Protocol):
    """An observer, such as a journal, is told of every change to a stream's blocks."""

    def on_batch_applied(self, batch: Batch, events: list[Hashed], *, complete: bool) -> None:
        """Take a batch with its hashed events. `complete` is false if stores were skipped."""

    def on_blocks_dropped(self) -> None:
        """Note that the stream has dropped its blocks, so the earlier batches no longer count."""


class _RestartClaim(NamedTuple):
    """A source has implied a restart, while the live stream was unbroken up to `last_seq`."""

    source: RecoverySourceKind
    last_seq: int


class EventStream:
    """This state machine decides which of a rank's batches to apply, to buffer and to fetch."""

    def __init__(
        self,
        rank: Rank,
        applier: EventApplier,
        sources: Collection[RecoverySourceKind],
        report: Report,
    ) -> None:
        self.rank = rank
        self.sources = SourceSelector(sources)
        self.last_seq: int | None = None
        """This is the last batch applied. It is -1 before batch 0, and None if it is unknown."""
        self.blocked_reason: str | None = "asking for the worker's history" if sources else None
        """This says why the rank's blocks are hidden, and is None while they are visible."""
        self.recovering = bool(sources)
        """The stream is blocked, and expects a source to unblock it soon."""
        self.draining = False
        """Buffered batches are ready to be applied, so `poll` should be called again soon."""
        self.background_fetch: Fetch | None = None
        """This second fetch tries to improve a partial view, and nothing waits for it."""
        self.observer: StreamObserver | None = None
        self.newest_live: Batch | None = None
        """This is the newest batch that has arrived on the live socket."""

        self._applier = applier
        self._blocks = applier.blocks
        self._counts = applier.blocks.counts
        self._report = report

        self._expected_seq = -1
        """A live batch with this number is applied at once. It is -1 unless the stream is Live."""
        self._last_applied: Batch | None = None
        """This is the batch `last_seq`, or a stub of it, if either is known."""
        self._history_start = _NEVER
        """The blocks reflect every batch from this one on."""
        self._highest_seq = -1
        """This is the newest batch that is known to exist."""
        self._buffer = ReorderBuffer()
        self._recent: deque[Batch] | None = None
        """These stubs tell a journal that lags from the journal of a restarted engine."""
        if RecoverySourceKind.RECOVER in sources:
            self._recent = deque(maxlen=_RECENT_BATCHES)

        self._connected = True
        self._verified = True
        """This is false after a disconnect, until a source shows that the engine is the same."""
        self._pristine = True
        """The stream has never had a position, and has never dropped its blocks for a fault."""
        self._live_before_disconnect: Batch | None = None
        self._restart_claim: _RestartClaim | None = None
        self._fetch: Fetch | None = None

        self._now = 0.0
        self._fetch_heard_at = 0.0
        self._background_started_at = 0.0
        self._active_at = 0.0
        """At this time a batch was last applied or a fetch last finished."""
        self._progress_at = 0.0
        """At this time the current recovery began or last advanced."""
        self._seq_at_last_poll: int | None = None

    @property
    def has_complete_history(self) -> bool:
        """Tell whether the blocks reflect all that the engine did up to `last_seq`."""
        return self.last_seq is not None and not self.rank.partial_reason

    def watermark(self) -> Watermark:
        """Return the position that a dump of the rank's blocks would have now."""
        last = self._last_applied
        return Watermark(
            seq=self.last_seq,
            digest=None if last is None else payload_digest(last),
            since=None if self._history_start == _NEVER else self._history_start,
            exact=self.rank.partial_reason is None,
            labels=None if last is None else labels_digest(last),
        )

    # The live socket calls the following methods.

    def on_live_batch(self, batch: Batch) -> None:
        if batch.seq == self._expected_seq:
            self.newest_live = batch
            self._apply(batch)
        elif self._accept_unexpected(batch):
            self._buffer.add(batch)
            self._highest_seq = max(self._highest_seq, batch.seq)
            if self.blocked_reason is None and self.last_seq is not None:
                self._counts.gaps += 1
                self._fault(f"batches were lost between {self.last_seq} and {batch.seq}")
            elif self.blocked_reason is None:
                self._block(self.rank.partial_reason or "")
            self._drain()

    def on_malformed(self, reason: str, seq: int | None) -> None:
        """Treat a message that could not be decoded as a lost batch."""
        if not self.sources and self._fetch is None:
            self._reset_to_new(reason)
        elif seq is None or self.last_seq is None or seq > self.last_seq:
            if seq is not None:
                self._highest_seq = max(self._highest_seq, seq)
            self._fault(reason)

    def on_disconnect(self, reason: str) -> None:
        """Hide or drop the blocks, since the engine that connects next may have restarted."""
        self._live_before_disconnect = self.newest_live
        self._connected = False
        self._restart_claim = None
        self._cancel_fetch()
        self._clear_buffer()
        self.sources.trust_all()
        if self.sources:
            self._verified = self.last_seq is None
            self._highest_seq = -1
            self._fault(reason)
        else:
            self._reset_to_new(reason)

    def on_connect(self) -> None:
        if not self._connected:
            self._connected = True
            self._progress_at = self._now
            self.sources.retry_all()

    def start_empty(self) -> None:
        """Go live with an exact view, for a caller that knows that nothing has been published."""
        self._start_at(0, None)
        self._unblock()

    # The driver calls the following methods.

    def poll(self, now: float) -> Fetch | None:
        """Advance the clock, and return the fetch that should be under way.

        If the result differs from the previous result, the driver abandons the previous fetch.
        """
        if not self._now:
            self._fetch_heard_at = self._active_at = self._progress_at = now
        self._now = now
        if self.last_seq != self._seq_at_last_poll:
            self._seq_at_last_poll = self.last_seq
            self._active_at = now
        if self.draining:
            self._drain()
        self._fail_if_silent(self._fetch, self._fetch_heard_at)
        self._fail_if_silent(self.background_fetch, self._background_started_at)
        if self.blocked_reason is not None and now - self._progress_at > RECOVERY_TIMEOUT_SECONDS:
            self._on_recovery_timeout()
        if self._fetch is None and self._connected and not self.draining:
            self._fetch = self._choose_fetch(now)
            self._fetch_heard_at = now
        return self._fetch

    def expect_peer(self) -> Fetch:
        """Buffer live batches until the returned fetch has brought a peer's dump, or has failed."""
        self._block("copying a peer's blocks")
        self._fetch = Fetch(RecoverySourceKind.PEER, None, timeout=_NEVER)
        return self._fetch

    def on_fetch_progress(self, fetch: Fetch) -> bool:
        """Note that part of an answer has arrived, and return whether the answer is still wanted.

        A background fetch becomes the current fetch as soon as its source answers.
        """
        if fetch is self.background_fetch:
            self._fetch = fetch
            self.background_fetch = None
        if fetch is self._fetch:
            self._fetch_heard_at = self._now
        return fetch is self._fetch

    def on_replayed_batch(self, fetch: Fetch, batch: Batch) -> None:
        if not self.on_fetch_progress(fetch):
            return
        if not fetch.answering and not self._accept_first_replayed(fetch, batch):
            return
        assert self.last_seq is not None
        if batch.seq > self.last_seq + 1:
            # A replay socket drops what a slow reader leaves, so a hole may not be there next time.
            if self.last_seq != fetch.start:
                self._highest_seq = max(self._highest_seq, batch.seq)
                self._fault("a replay has left out batches")
                self._finish_fetch(fetch)
                return
            if not self._accept_late_start(fetch, batch):
                return
        if batch.seq == self.last_seq + 1:
            self._progress_at = self._now
            if batch.rank not in (None, self.rank.number) and self.newest_live is not None:
                # The batch of another rank takes up its number, but changes no blocks.
                batch = Batch(batch.seq, None, (), frames=batch.frames)
            self._apply(batch)

    def on_replay_end(self, fetch: Fetch) -> None:
        """Finish a replay, which may have had no batch from the requested start on."""
        if not self.on_fetch_progress(fetch):
            return
        if not fetch.answering and fetch.overlap is not None:
            self._suspect_restart(fetch, f"no longer has batch {fetch.start}")
            return
        if not fetch.answering and fetch.start is None:
            self.sources.untried.discard(fetch.source)
            if self.last_seq is None and not self._buffer and self._restart_claim is None:
                self._start_at(0, None)  # The engine has published nothing yet.
        elif not fetch.answering and self.last_seq == -1:
            self._verified = True
        self._finish_fetch(fetch)

    def on_dump_start(self, fetch: Fetch, watermark: Watermark | None) -> None:
        """Drop the blocks to load a dump, unless its watermark shows that it adds nothing.

        Only the dumps of kvatlas state their watermark before their events.
        """
        if not self.on_fetch_progress(fetch):
            return
        self.sources.untried.discard(fetch.source)
        if watermark is not None and self._knows_as_much_as(watermark):
            self._finish_fetch(fetch)
            return
        if self.last_seq is not None and self._verified:
            self._highest_seq = max(self._highest_seq, self.last_seq)
        self._start_over("loading a dump")
        self._fetch = fetch
        fetch.loading_dump = True
        self.rank.partial_reason = None

    def on_dump_events(self, fetch: Fetch, events: Sequence[Hashed]) -> None:
        if self.on_fetch_progress(fetch):
            self._progress_at = self._now
            self._applier.apply(self.rank, events)

    def on_dump_end(self, fetch: Fetch, watermark: Watermark) -> None:
        if not self.on_fetch_progress(fetch):
            return
        fetch.loading_dump = False
        self._pristine = False
        self.sources.record_dump(fetch.source, watermark)
        if not watermark.exact:
            self._blocks.mark_partial(self.rank, f"{fetch.source.value} itself has a partial view")
        self._history_start = _NEVER if watermark.since is None else watermark.since
        if watermark.seq is not None:
            self.last_seq = watermark.seq
            self._last_applied = stub_of_watermark(watermark)
        elif fetch.source is RecoverySourceKind.PEER and self._buffer:
            # The dump may include any of the buffered batches, and a store must not count twice.
            for seq in sorted(self._buffer):
                events = self._buffer[seq].events
                removals = [event for event in events if not isinstance(event, Stored)]
                self._applier.apply(self.rank, removals)
            self.last_seq = self._highest_seq
        if self.last_seq is None or self.last_seq < self._highest_seq:
            if self._buffer:
                self._highest_seq = max(self._buffer)
            elif fetch.start is not None:
                self._highest_seq = -1
        self._finish_fetch(fetch)

    def on_too_new(self, fetch: Fetch, newest: int) -> None:
        """Handle a journal whose newest batch is older than the requested start.

        The journal either lags or belongs to a restarted engine. Fetching its newest batch, and
        comparing that with the live batch of the same number, tells which.
        """
        if not self.on_fetch_progress(fetch):
            return
        if not self._verified:
            self._suspect_restart(fetch, f"no longer has batch {fetch.start}")
            return
        overlap = self._recent_batch(newest) if fetch.start == self.last_seq else None
        if overlap is None:
            self._finish_fetch(fetch)
        else:
            self._fetch = Fetch(fetch.source, newest, overlap)

    def on_fetch_failed(self, fetch: Fetch, cause: str) -> None:
        """Back off from the source of a fetch. A fetch that has already ended is ignored."""
        if fetch is self.background_fetch:
            urgent = False
            self.background_fetch = None
        elif fetch is self._fetch:
            urgent = self.blocked_reason is not None or fetch.start is not None
            self._cancel_fetch()
        else:
            return
        reason = f"{fetch.source.value} failed: {cause}"
        self._counts.failed_fetches += 1
        used_to_answer = self.sources.record_failure(fetch.source, self._now, urgent=urgent)
        if used_to_answer and urgent and not self.blocked_reason:
            self._block(reason)  # On an idle stream, nothing else shows that the engine runs.
        self._report(reason)
        if not self.sources:
            self._drain()

    # The following methods judge batches and dumps.

    def _accept_unexpected(self, batch: Batch) -> bool:
        """Check a live batch with an unexpected number for a restart, and tell if it is needed."""
        seq = batch.seq
        previous = self.newest_live
        self.on_connect()
        claim = self._restart_claim
        if claim is not None and previous is None and seq == claim.last_seq + 1:
            self._distrust_source(claim.source)
        self._restart_claim = None
        if previous is not None and seq <= previous.seq:
            is_older = (batch.timestamp or 0) < (previous.timestamp or 0)
            late_or_repeated = is_older or same_batch(batch, previous)
            if late_or_repeated and previous is not self._live_before_disconnect:
                return self.blocked_reason is not None and seq > self._applied_seq()
            self._clear_buffer()
            self._on_restart(f"batch {seq} came after {previous.seq}")
        elif self.last_seq is not None and seq <= self.last_seq:
            if self._was_fetched_already(batch, self.last_seq):
                self.newest_live = batch
                if seq == self.last_seq:
                    self._last_applied = batch
                return False
            self._on_restart(f"batch {seq} came after {self.last_seq}")
        self.newest_live = batch
        return True

    def _was_fetched_already(self, batch: Batch, last_seq: int) -> bool:
        """Tell a live batch that a source delivered first from a batch of a restarted engine."""
        last = self._last_applied or batch
        is_newer = last.timestamp is not None and (batch.timestamp or 0) > last.timestamp
        if not self._verified or is_newer:
            return False
        return batch.seq < last_seq or same_batch(batch, last)

    def _accept_first_replayed(self, fetch: Fetch, batch: Batch) -> bool:
        """Check how a replay joins on to the applied batches, and tell whether to apply it."""
        if fetch.start is None:
            self.sources.untried.discard(fetch.source)
            if self.last_seq is not None and batch.seq >= self._history_start:
                self._finish_fetch(fetch)  # The replay reaches no further back than the stream.
                return False
            self._rebuild_from(fetch, batch)
        elif batch.seq < fetch.start:
            return False
        elif batch.seq == fetch.start and fetch.overlap is not None:
            if not self._verify_overlap(fetch, batch, fetch.overlap):
                return False
        elif self.last_seq == -1 and batch.seq == 0:
            self._verified = True
        else:
            # Without the overlap, only an unbroken connection shows that the engine is the same.
            can_ask_for_dump = RecoverySourceKind.RECOVER in self.sources.untried
            uncertain = not self._verified or (bool(self.blocked_reason) and can_ask_for_dump)
            if uncertain and not self._accept_late_start(fetch, batch):
                return False
        fetch.answering = True
        return True

    def _verify_overlap(self, fetch: Fetch, replayed: Batch, applied: Batch) -> bool:
        """Tell whether a source's copy of an applied batch shows that the engine is the same."""
        if not same_batch(replayed, applied):
            self._suspect_restart(fetch, f"has another batch {replayed.seq}")
            return False
        if not self._verified and None in (payload_digest(replayed), payload_digest(applied)):
            self._start_over("only a dump can tell whether the engine has restarted")
            return False
        if self._last_applied is applied and not replayed.lost and not applied.frames:
            self._last_applied = replayed
        self._verified = True
        return True

    def _accept_late_start(self, fetch: Fetch, batch: Batch) -> bool:
        """Drop the blocks for a replay that does not join on, and tell whether to apply it.

        The replay is abandoned if `/kv_recover` can still be asked for a dump.
        """
        self._highest_seq = max(self._highest_seq, batch.seq)
        if self.blocked_reason is None:
            self.sources.retry_all()
        if RecoverySourceKind.RECOVER in self.sources.untried:
            self._start_over(f"{fetch.source.value} does not reach back to batch {fetch.start}")
            return False
        self._rebuild_from(fetch, batch)
        return True

    def _rebuild_from(self, fetch: Fetch, first: Batch) -> None:
        """Drop the blocks, and prepare to apply a replay that begins with `first`."""
        if self.last_seq is not None and self._verified:
            self._highest_seq = max(self._highest_seq, self.last_seq)
        self._start_over("replaying the worker's history")
        partial_reason = None
        if first.seq:
            partial_reason = f"{fetch.source.value} only reaches back to batch {first.seq}"
        self._start_at(first.seq, partial_reason)
        self._fetch = fetch

    def _knows_as_much_as(self, dump: Watermark) -> bool:
        """Tell whether loading a dump with this watermark would add nothing."""
        if self.last_seq is None or not self._verified:
            return False
        if self.last_seq < max(self._highest_seq, dump.seq or -1):
            return False
        if not dump.exact:
            return dump.since is None or self._history_start <= dump.since
        # An exact dump is loaded, unless the view is exact and has applied the dump's last batch.
        if dump.seq == self.last_seq:
            applied = self._last_applied
        else:
            applied = self._recent_batch(dump.seq or 0)
        if self.rank.partial_reason is not None or applied is None:
            return False
        return same_batch(applied, stub_of_watermark(dump))

    def _recent_batch(self, seq: int) -> Batch | None:
        return next((batch for batch in self._recent or () if batch.seq == seq), None)

    def _applied_seq(self) -> int:
        """Return `last_seq`, or -1 if the stream has no position."""
        return -1 if self.last_seq is None else self.last_seq

    # The following methods start and end fetches.

    def _choose_fetch(self, now: float) -> Fetch | None:
        """Return the next fetch if one is due, and start a background fetch if one could help."""
        due = bool(self.blocked_reason) or now - self._active_at >= IDLE_SECONDS
        if self.last_seq is None:
            return self._choose_full_sync(now, due=due)
        self._start_background_fetch(now)
        source = self.sources.for_catching_up(now) if due else None
        if source is None:
            return None
        if self.last_seq < 0:
            return Fetch(source, 0)
        overlap = self._last_applied or Batch(self.last_seq, None, ())
        return Fetch(source, self.last_seq, overlap)

    def _choose_full_sync(self, now: float, *, due: bool) -> Fetch | None:
        source = self.sources.for_full_sync(now, untried_only=True)
        if source is None and due:
            source = self.sources.for_full_sync(now, untried_only=False)
        if source is None:
            return None
        if self.recovering:
            return Fetch(source, None)
        return Fetch(source, None, timeout=self.sources.background_timeout(source))

    def _start_background_fetch(self, now: float) -> None:
        """Ask for a full sync if the stream is Live, but has missed its engine's first batches."""
        missed_start = bool(self.rank.partial_reason) and self._history_start != 0
        if not missed_start or self.blocked_reason or self.background_fetch is not None:
            return
        source = self.sources.for_full_sync(now, untried_only=True)
        if source is not None:
            timeout = self.sources.background_timeout(source)
            self.background_fetch = Fetch(source, None, timeout=timeout)
            self._background_started_at = now

    def _fail_if_silent(self, fetch: Fetch | None, silent_since: float) -> None:
        if fetch is not None and self._now - silent_since > fetch.timeout:
            self.on_fetch_failed(fetch, f"no answer in {fetch.timeout:g} s")

    def _finish_fetch(self, fetch: Fetch) -> None:
        self._fetch = None
        self._active_at = self._now
        self.sources.record_answer(fetch.source)
        was_blocked = self.blocked_reason is not None
        self._drain()
        if self.blocked_reason is not None:
            self.sources.pause(fetch.source, self._now + _REFETCH_SECONDS)
        elif was_blocked:
            self._counts.recoveries += 1

    def _cancel_fetch(self) -> None:
        """Abandon the current fetch. If it was loading a dump, discard the part that has come."""
        fetch = self._fetch
        self._fetch = None
        if fetch is not None and fetch.loading_dump:
            self.sources.retry_all()
            self._start_over(f"a dump from {fetch.source.value} broke off")

    def _awaits_peer(self) -> bool:
        return self._fetch is not None and self._fetch.source is RecoverySourceKind.PEER

    # The following methods apply batches.

    def _drain(self) -> None:
        """Apply the buffered batches that come next, and unblock if no batch is missing."""
        self.draining = False
        loading_dump = self._fetch is not None and self._fetch.loading_dump
        if not self._verified or loading_dump or self._awaits_peer():
            return
        if self.last_seq is None and self._buffer:
            self._start_from_buffer()
        if not self._confirm_last_applied():
            return
        bytes_left = _DRAIN_SLICE_BYTES
        while self.last_seq is not None and self.last_seq + 1 in self._buffer:
            if bytes_left < 0 and self.sources:
                self.draining = True
                self._progress_at = self._now
                return
            batch = self._buffer.pop(self.last_seq + 1)
            bytes_left -= estimated_bytes(batch)
            self._apply(batch)
        if self._highest_seq <= self._applied_seq():
            if self.last_seq is not None or not self.sources.untried:
                self._unblock()
        elif not self.sources:
            self._give_up()

    def _start_from_buffer(self) -> None:
        """Take a position from the buffered batches, unless a source may still reach further."""
        trusts_batch_zero = bool(self.sources) or self._pristine or self.observer is not None
        if 0 in self._buffer and not self.rank.size() and trusts_batch_zero:
            self._start_at(0, None)
        elif not self.sources.untried:
            self._start_at(self._buffer.start_of_run(self._highest_seq), self.rank.partial_reason)

    def _confirm_last_applied(self) -> bool:
        """Compare the last applied batch with its buffered live copy, and start over if unequal.

        An engine's own journal can answer between two events of a batch.
        """
        if self._last_applied is None:
            return True
        live = self._buffer.pop(self._last_applied.seq, None)
        if live is None:
            return True
        if not same_batch(live, self._last_applied):
            self._buffer.add(live)
            self._start_over("a journal has given only a part of a batch")
            return False
        self._last_applied = live
        return True

    def _apply(self, batch: Batch) -> None:
        """Apply the batch that follows `last_seq`."""
        self.last_seq = batch.seq
        self._last_applied = batch
        if self._expected_seq >= 0:
            self._expected_seq = batch.seq + 1
        self._counts.batches += 1
        if self._recent is not None:
            self._recent.append(stub_of(batch))
        if batch.unknown or batch.lost or batch.incomplete or batch.unconfirmed:
            self._note_defects(batch)
            if batch.lost:
                return
        if self.observer is None:
            self._applier.apply(self.rank, batch.events)
            return
        skipped_before = self._counts.skipped_blocks
        events = self._applier.apply_and_record(self.rank, batch.events)
        complete = self._counts.skipped_blocks == skipped_before
        self.observer.on_batch_applied(batch, events, complete=complete)

    def _note_defects(self, batch: Batch) -> None:
        """Count and report what is wrong with a batch. A lost batch costs the rank its blocks."""
        self._counts.unknown_events += batch.unknown
        if batch.unconfirmed:
            self._counts.unconfirmed_batches += 1
            if self._counts.unconfirmed_batches == 1:
                self._report(_UNCONFIRMED_HASHES)
        if batch.lost:
            self._drop_blocks(f"batch {batch.seq} is malformed, and may have held removals")
            self._history_start = batch.seq + 1
            self.sources.retry_all()
            # The replay endpoint would only send the same bytes again.
            self.sources.untried.discard(RecoverySourceKind.REPLAY)
        elif batch.incomplete:
            self._blocks.mark_partial(
                self.rank, "a journal has left out blocks whose prefix it did not know"
            )

    # The following methods change the phase.

    def _fault(self, reason: str) -> None:
        """Block the stream with a warning, and let every source be asked again."""
        self.sources.retry_all()
        self._block(reason)
        self._report(reason)

    def _block(self, reason: str) -> None:
        if self.blocked_reason is None or not self.recovering:
            self._progress_at = self._now
            if self._fetch is not None and not self._fetch.answering:
                self._fetch = None  # The request was made before this fault was known.
        self.background_fetch = None
        self.blocked_reason = reason
        if self.sources:
            self.recovering = True
        self._expected_seq = -1
        self._report(None)

    def _unblock(self) -> None:
        self._clear_buffer()
        self._expected_seq = -1 if self.last_seq is None else self.last_seq + 1
        if self.blocked_reason is not None:
            self.blocked_reason = None
            self.recovering = False
            self._fetch = None
            self._report(None)

    def _on_recovery_timeout(self) -> None:
        if self._awaits_peer():
            return
        if self._buffer or self._highest_seq > self._applied_seq():
            self._give_up()
        elif self.recovering:
            # The stream is now Suspended: its blocks stay hidden until the engine responds.
            self.recovering = False
            self._report(None)

    def _give_up(self) -> None:
        """Drop the blocks, and go on from the newest consecutive batches with a partial view."""
        reason = self.blocked_reason
        first = self._buffer.start_of_run(self._highest_seq)
        self._start_over(reason or "")
        self._start_at(first, reason)
        self._progress_at = self._now
        self._drain()

    def _on_restart(self, evidence: str) -> None:
        self._counts.restarts += 1
        reason = f"the engine restarted: {evidence}"
        self._start_over(reason)
        self._highest_seq = max(self._buffer, default=-1)
        self.newest_live = self._buffer.get(self._highest_seq)
        self._pristine = False
        self._fault(reason)

    def _suspect_restart(self, fetch: Fetch, evidence: str) -> None:
        """Act on a source's answer that implies a restart.

        If the live stream is unbroken, the source itself may be wrong. The claim is then kept, so
        that the next live batch can refute it.
        """
        claim = None
        live = self.newest_live
        if self._verified and live is not None and live.seq == self.last_seq:
            claim = _RestartClaim(fetch.source, live.seq)
        self._on_restart(f"{fetch.source.value} {evidence}")
        self._restart_claim = claim

    def _distrust_source(self, source: RecoverySourceKind) -> None:
        """Stop using a source that implied a restart, since the live stream has simply gone on."""
        reason = f"{source.value} does not agree with the live stream, so it is not used"
        self.sources.distrust(source)
        self._start_over(reason)
        self._highest_seq = -1
        self._fault(reason)

    def _reset_to_new(self, reason: str) -> None:
        """Drop the blocks and unblock at once, because there is no source to recover from."""
        self._start_over(reason)
        self._highest_seq = -1
        self._pristine = False
        self._unblock()
        self._report(reason)

    def _start_over(self, reason: str) -> None:
        """Block the stream, and drop its blocks, its position and its fetches."""
        self._block(reason)
        self._drop_blocks(reason)
        self.last_seq = None
        self._last_applied = None
        self._history_start = _NEVER
        self._verified = True
        self.draining = False
        self._fetch = None
        self.background_fetch = None
        if self._recent is not None:
            self._recent.clear()

    def _start_at(self, seq: int, partial_reason: str | None) -> None:
        """Position the stream so that `seq` is the next batch to apply."""
        self.last_seq = seq - 1
        self._history_start = min(seq, self._history_start)
        self._pristine = False
        self.rank.partial_reason = partial_reason
        self._report(None)

    def _drop_blocks(self, partial_reason: str) -> None:
        self._blocks.clear(self.rank, partial_reason)
        if self.observer is not None:
            self.observer.on_blocks_dropped()

    def _clear_buffer(self) -> None:
        self._buffer = ReorderBuffer()
        self.draining = False
