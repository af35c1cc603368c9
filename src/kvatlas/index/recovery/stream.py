"""The order of one rank's batches, and its recovery: a state machine without I/O.

Each rank numbers its batches from 0, and a restarted engine starts again without saying so. Any
batch that was missed may have held removals.

Invariant: the rank's blocks are visible only while they are those of one life of the engine after
the batch `last`, and no later batch is known to exist. Otherwise the stream is *blocked*: it shows
nothing, holds live batches back, and asks its sources for what it lacks. Each request overlaps with
the last batch applied, which shows a restart whatever the numbers say. If there are no sources, or
they do not help in time, it forgets, and goes on from the newest batches with a partial view.

A driver calls `poll` often, carries out the `Fetch` that it returns, and reports what comes back.
"""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Protocol

from kvatlas.events.model import Batch, Hashed, Stored, Watermark
from kvatlas.index.event_applier import EventApplier
from kvatlas.index.rank import Rank
from kvatlas.index.recovery.identity import digest_of, labels_of, last_of, same_batch, stub_of
from kvatlas.index.recovery.reorder_buffer import Held, size_of
from kvatlas.index.recovery.sources import STALL_SECONDS, Fetch, Source, Sources

IDLE_SECONDS = 1.0
PATIENCE_SECONDS = 3.0

_SLICE_BYTES = 256 << 10
_REMEMBERED_BATCHES = 256
_NEVER = 1 << 64
_UNCONFIRMED = (
    "some blocks have other hashes than their tokens and salt give, so they are kept apart. "
    "That is right for an adapter, a hidden salt or an extra_key; else the hash is new to us"
)


class Observer(Protocol):
    def applied(self, batch: Batch, events: list[Hashed], *, complete: bool) -> None: ...
    def forgot(self) -> None: ...


class Stream:
    def __init__(
        self,
        rank: Rank,
        filer: EventApplier,
        sources: Collection[Source],
        report: Callable[[str | None], None],
    ) -> None:
        self.rank, self.sources = rank, Sources(sources)
        self.last: int | None = None
        """The batch that the blocks reflect; -1 before the first. None if that is unknown."""
        self.blocked: str | None = "asking for the worker's history" if sources else None
        self.hopeful = bool(sources)
        """Blocked, but not for long."""
        self.draining = False
        """There are held batches to apply, so `poll` should be called again soon."""
        self.background: Fetch | None = None
        """A further fetch, for a better view, that nothing waits for."""
        self.observer: Observer | None = None
        self.seen: Batch | None = None
        """The newest live batch."""
        self._filer, self._report = filer, report
        self._next = -1  # the live batch that can simply be applied
        self._mark: Batch | None = None  # the batch `last`, as far as we have it
        self._since = _NEVER  # where the blocks' history begins
        self._high = -1  # the newest batch known to exist
        self._held = Held()
        # To tell a journal that is behind from that of a restarted engine:
        self._recent: deque[Batch] | None = None
        if Source.RECOVER in sources:
            self._recent = deque(maxlen=_REMEMBERED_BATCHES)
        self._connected = self._verified = self._fresh = True
        self._seen_before_break: Batch | None = None
        self._fetch: Fetch | None = None
        self._accuser: tuple[Source, int] | None = None  # who claimed a restart, after which batch
        self._now = self._heard_at = self._asked_at = self._active_at = self._progress_at = 0.0
        self._polled_at: int | None = None

    # From the live socket:

    def live(self, batch: Batch) -> None:
        if batch.seq == self._next:
            self.seen = batch
            self._apply(batch)
        elif self._is_news(batch):
            self._held.add(batch)
            self._high = max(self._high, batch.seq)
            if self.blocked is None and self.last is not None:
                self._filer.counts.gaps += 1
                self._fault(f"batches were lost between {self.last} and {batch.seq}")
            elif self.blocked is None:
                self._block(self.rank.doubt or "")
            self._settle()

    def unreadable(self, reason: str, seq: int | None) -> None:
        if not self.sources and self._fetch is None:
            self._forget(reason)
        elif seq is None or self.last is None or seq > self.last:
            self._high = max(self._high, -1 if seq is None else seq)
            self._fault(reason)

    def disconnected(self, reason: str) -> None:
        """Whoever connects next may be another life of the engine."""
        self._seen_before_break, self._connected = self.seen, False
        self._accuser = None
        self._cancel()
        self._drop_held()
        self.sources.trust_all()
        if self.sources:
            self._verified, self._high = self.last is None, -1
            self._fault(reason)
        else:
            self._forget(reason)

    def connected(self) -> None:
        if not self._connected:
            self._connected, self._progress_at = True, self._now
            self.sources.renew()

    def start_empty(self) -> None:
        """For an engine's own journal, which knows that nothing has been published yet."""
        self._begin(0, None)
        self._unblock()

    # From the driver:

    def poll(self, now: float) -> Fetch | None:
        """The fetch that should be under way. Another than before means: abandon that one."""
        if not self._now:
            self._heard_at = self._active_at = self._progress_at = now
        self._now = now
        if self.last != self._polled_at:
            self._polled_at, self._active_at = self.last, now
        if self.draining:
            self._settle()
        if self._fetch is not None and now - self._heard_at > self._fetch.stall:
            self.failed(self._fetch, f"no answer in {self._fetch.stall:g} s")
        if self.background is not None and now - self._asked_at > self.background.stall:
            self.failed(self.background, f"no answer in {self.background.stall:g} s")
        if self.blocked is not None and now - self._progress_at > PATIENCE_SECONDS:
            self._run_out_of_patience()
        if self._fetch is None and self._connected and not self.draining:
            self._fetch, self._heard_at = self._choose(now), now
        return self._fetch

    def expect_peer(self) -> Fetch:
        """Hold live batches until a peer's dump has come under this fetch, or has failed."""
        self._block("copying a peer's blocks")
        self._fetch = Fetch(Source.PEER, None, stall=_NEVER)
        return self._fetch

    def heard(self, fetch: Fetch) -> bool:
        """Some of an answer has arrived. Returns whether it is still wanted."""
        if fetch is self.background:
            self._fetch, self.background = fetch, None
        if fetch is self._fetch:
            self._heard_at = self._now
        return fetch is self._fetch

    def replayed(self, fetch: Fetch, batch: Batch) -> None:
        if not self.heard(fetch) or (not fetch.answering and not self._begins_well(fetch, batch)):
            return
        assert self.last is not None
        if batch.seq > self.last + 1:
            # A replay socket drops what a slow reader leaves, so a hole may not be there next time.
            if self.last != fetch.start:
                self._high = max(self._high, batch.seq)
                self._fault("a replay has left out batches")
                self._finish(fetch)
                return
            if not self._jump(fetch, batch):
                return
        if batch.seq == self.last + 1:
            self._progress_at = self._now
            if batch.rank not in (None, self.rank.number) and self.seen is not None:
                batch = Batch(batch.seq, None, (), frames=batch.frames)
            self._apply(batch)
            self._filer.anticipate(self.rank, growing=self.blocked is not None)

    def dump_begins(self, fetch: Fetch, watermark: Watermark | None) -> None:
        """Only our own dumps state their watermark first."""
        if not self.heard(fetch):
            return
        self.sources.untried.discard(fetch.source)
        if watermark is not None and self._knows_as_much_as(watermark):
            self._finish(fetch)
            return
        self._high = max(self._high, -1 if self.last is None or not self._verified else self.last)
        self._start_over("loading a dump")
        self._fetch, fetch.loading, self.rank.doubt = fetch, True, None

    def dumped(self, fetch: Fetch, events: Sequence[Hashed]) -> None:
        if self.heard(fetch):
            self._progress_at = self._now
            self._filer.apply(self.rank, events)
            self._filer.anticipate(self.rank, growing=True)

    def dump_ends(self, fetch: Fetch, watermark: Watermark) -> None:
        if not self.heard(fetch):
            return
        fetch.loading, self._fresh = False, False
        self.sources.dumped(fetch.source, watermark)
        if not watermark.exact:
            self._filer.doubt(self.rank, f"{fetch.source.value} itself has a partial view")
        self._since = _NEVER if watermark.since is None else watermark.since
        if watermark.seq is not None:
            self.last, self._mark = watermark.seq, last_of(watermark)
        elif fetch.source is Source.PEER and self._held:
            # It may have any of the held batches in it, and a store must not count twice.
            for seq in sorted(self._held):
                self._filer.apply(
                    self.rank, [e for e in self._held[seq].events if not isinstance(e, Stored)]
                )
            self.last = self._high
        if self.last is None or self.last < self._high:
            self._high = max(self._held, default=self._high if fetch.start is None else -1)
        self._finish(fetch)

    def ended(self, fetch: Fetch) -> None:
        """The last replayed batch has come, or the source has none from the start on."""
        if not self.heard(fetch):
            return
        if not fetch.answering and fetch.overlap is not None:
            self._accused(fetch, f"no longer has batch {fetch.start}")
            return
        if not fetch.answering and fetch.start is None:
            self.sources.untried.discard(fetch.source)
            if self.last is None and not self._held and self._accuser is None:
                self._begin(0, None)
        elif not fetch.answering:
            self._verified = self._verified or self.last == -1
        self._finish(fetch)

    def too_new(self, fetch: Fetch, newest: int) -> None:
        """The journal is behind, or that of a restarted engine. Its newest batch tells which."""
        if not self.heard(fetch):
            return
        if not self._verified:
            self._accused(fetch, f"no longer has batch {fetch.start}")
        elif fetch.start == self.last and (ours := self._remembered(newest)) is not None:
            self._fetch = Fetch(fetch.source, newest, ours)
        else:
            self._finish(fetch)

    def failed(self, fetch: Fetch, why: str) -> None:
        urgent = fetch is not self.background and (
            self.blocked is not None or fetch.start is not None
        )
        if fetch is self.background:
            self.background = None
        elif fetch is self._fetch:
            self._cancel()
        else:
            return
        reason = f"{fetch.source.value} failed: {why}"
        self._filer.counts.failed_fetches += 1
        if (
            self.sources.failed(fetch.source, self._now, urgent=urgent)
            and urgent
            and not self.blocked
        ):
            self._block(reason)  # an idle stream has no other sign of life
        self._report(reason)
        if not self.sources:
            self._settle()

    # For dumps:

    def watermark(self) -> Watermark:
        digest = None if self._mark is None else digest_of(self._mark)
        since = None if self._since == _NEVER else self._since
        labels = None if self._mark is None else labels_of(self._mark)
        return Watermark(self.last, digest, since, self.rank.doubt is None, labels)

    def _is_news(self, batch: Batch) -> bool:
        """Of a live batch that is not simply the next. Notices a restart."""
        seq, before = batch.seq, self.seen
        self.connected()
        if self._accuser is not None and before is None and seq == self._accuser[1] + 1:
            self._acquit(self._accuser[0])
        self._accuser = None
        if before is not None and seq <= before.seq:
            stale = (batch.timestamp or 0) < (before.timestamp or 0) or same_batch(batch, before)
            if stale and before is not self._seen_before_break:  # sent twice, or overtaken
                return self.blocked is not None and seq > (-1 if self.last is None else self.last)
            self._drop_held()
            self._restarted(f"batch {seq} came after {before.seq}")
        elif self.last is not None and seq <= self.last:
            mark = self._mark or batch
            newer = mark.timestamp is not None and (batch.timestamp or 0) > mark.timestamp
            if self._verified and not newer and (seq < self.last or same_batch(batch, mark)):
                self.seen, self._mark = batch, batch if seq == self.last else self._mark
                return False  # a source has brought it already
            self._restarted(f"batch {seq} came after {self.last}")
        self.seen = batch
        return True

    def _begins_well(self, fetch: Fetch, batch: Batch) -> bool:
        """Of the first batch of an answer."""
        if fetch.start is None:
            self.sources.untried.discard(fetch.source)
            if self.last is not None and batch.seq >= self._since:
                self._finish(fetch)  # it does not reach further back than we do
                return False
            self._rebuild_from(fetch, batch)
        elif batch.seq < fetch.start:
            return False
        elif batch.seq == fetch.start and fetch.overlap is not None:
            if not same_batch(batch, fetch.overlap):
                self._accused(fetch, f"has another batch {batch.seq}")
                return False
            if not self._verified and None in (digest_of(batch), digest_of(fetch.overlap)):
                self._start_over("only a dump can tell whether the engine has restarted")
                return False
            if self._mark is fetch.overlap and not batch.lost and not fetch.overlap.frames:
                self._mark = batch
            self._verified = True
        elif self.last == -1 and batch.seq == 0:
            self._verified = True
        else:
            # Without the overlap, only an unbroken connection vouches that it is the same engine.
            doubtful = not self._verified or (
                self.blocked and Source.RECOVER in self.sources.untried
            )
            if doubtful and not self._jump(fetch, batch):
                return False
        fetch.answering = True
        return True

    def _jump(self, fetch: Fetch, batch: Batch) -> bool:
        """An answer does not join on to what we have. Returns whether to go on with it."""
        self._high = max(self._high, batch.seq)
        if self.blocked is None:
            self.sources.renew()
        if Source.RECOVER in self.sources.untried:
            self._start_over(f"{fetch.source.value} does not reach back to batch {fetch.start}")
            return False
        self._rebuild_from(fetch, batch)
        return True

    def _rebuild_from(self, fetch: Fetch, batch: Batch) -> None:
        if self.last is not None and self._verified:
            self._high = max(self._high, self.last)
        self._start_over("replaying the worker's history")
        late = f"{fetch.source.value} only reaches back to batch {batch.seq}"
        self._begin(batch.seq, late if batch.seq else None)
        self._fetch = fetch

    def _knows_as_much_as(self, dump: Watermark) -> bool:
        if self.last is None or not self._verified or self.last < max(self._high, dump.seq or -1):
            return False
        if dump.exact:  # then it counts, unless we have seen its last batch go by
            ours = self._mark if dump.seq == self.last else self._remembered(dump.seq or 0)
            return self.rank.doubt is None and ours is not None and same_batch(ours, last_of(dump))
        return dump.since is None or self._since <= dump.since

    def _choose(self, now: float) -> Fetch | None:
        sources, due = self.sources, self.blocked or now - self._active_at >= IDLE_SECONDS
        if self.last is None:
            source = sources.for_everything(now, untried_only=True)
            source = source or (sources.for_everything(now, untried_only=False) if due else None)
            if source is None:
                return None
            return Fetch(
                source, None, stall=STALL_SECONDS if self.hopeful else sources.patience(source)
            )
        improvable = self.rank.doubt and self._since and not self.blocked and not self.background
        if improvable and (source := sources.for_everything(now, untried_only=True)):
            self.background, self._asked_at = (
                Fetch(source, None, stall=sources.patience(source)),
                now,
            )
        if not due or (source := sources.for_catching_up(now)) is None:
            return None
        if self.last < 0:
            return Fetch(source, 0)
        return Fetch(source, self.last, self._mark or Batch(self.last, None, ()))

    def _finish(self, fetch: Fetch) -> None:
        self._fetch, self._active_at = None, self._now
        self.sources.answered(fetch.source)
        was_blocked = self.blocked is not None
        self._settle()
        if self.blocked is not None:
            self.sources.pause(fetch.source, self._now + 0.05)
        elif was_blocked:
            self._filer.counts.recoveries += 1

    def _settle(self) -> None:
        """Apply what has been held as far as it joins on, and unblock if that is all."""
        self.draining, fetch = False, self._fetch
        if not self._verified or (fetch and (fetch.loading or fetch.source is Source.PEER)):
            return
        if self.last is None and self._held:
            if (
                0 in self._held
                and not self.rank.size()
                and (self.sources or self._fresh or self.observer)
            ):
                self._begin(0, None)
            elif not self.sources.untried:
                self._begin(self._held.run_up_to(self._high), self.rank.doubt)
        if self._mark and (live := self._held.pop(self._mark.seq, None)):
            if not same_batch(live, self._mark):
                self._held.add(live)
                self._start_over("a journal has given only a part of a batch")
                return
            self._mark = live
        left = _SLICE_BYTES
        while self.last is not None and self.last + 1 in self._held:
            if left < 0 and self.sources:
                self.draining, self._progress_at = True, self._now
                return
            left -= size_of(self._held[self.last + 1])
            self._apply(self._held.pop(self.last + 1))
        if self._high <= (-1 if self.last is None else self.last):
            if self.last is not None or not self.sources.untried:
                self._unblock()
        elif not self.sources:
            self._give_up()

    def _run_out_of_patience(self) -> None:
        if self._fetch is not None and self._fetch.source is Source.PEER:
            return
        if self._held or self._high > (-1 if self.last is None else self.last):
            self._give_up()
        elif self.hopeful:  # the blocks stay hidden until there is a sign of life
            self.hopeful = False
            self._report(None)

    def _give_up(self) -> None:
        reason, first = self.blocked, self._held.run_up_to(self._high)
        self._start_over(reason or "")
        self._begin(first, reason)
        self._progress_at = self._now
        self._settle()

    def _apply(self, batch: Batch) -> None:
        self.last, self._mark = batch.seq, batch
        if self._next >= 0:
            self._next = batch.seq + 1
        filer = self._filer
        filer.counts.batches += 1
        if self._recent is not None:
            self._recent.append(stub_of(batch))
        if self.observer is None and not (
            batch.unknown or batch.lost or batch.incomplete or batch.unconfirmed
        ):
            filer.apply(self.rank, batch.events)
            return
        filer.counts.unknown_events += batch.unknown
        if batch.unconfirmed:
            filer.counts.unconfirmed_batches += 1
            if filer.counts.unconfirmed_batches == 1:
                self._report(_UNCONFIRMED)
        if batch.lost:
            self._clear(f"batch {batch.seq} is malformed, and may have held removals")
            self._since = batch.seq + 1
            self.sources.renew()
            self.sources.untried.discard(Source.REPLAY)  # which has just these bytes
            return
        if batch.incomplete:
            filer.doubt(self.rank, "a journal has left out blocks that it could not place")
        if self.observer is None:
            filer.apply(self.rank, batch.events)
            return
        skipped = filer.counts.skipped_blocks
        events = filer.apply_recording(self.rank, batch.events)
        self.observer.applied(batch, events, complete=skipped == filer.counts.skipped_blocks)

    def _drop_held(self) -> None:
        self._held, self.draining = Held(), False

    def _fault(self, reason: str) -> None:
        self.sources.renew()
        self._block(reason)
        self._report(reason)

    def _block(self, reason: str) -> None:
        if self.blocked is None or not self.hopeful:
            self._progress_at = self._now
            if self._fetch is not None and not self._fetch.answering:
                self._fetch = None  # it was made before this was known
        self.background = None
        self.blocked, self.hopeful, self._next = reason, bool(self.sources) or self.hopeful, -1
        self._report(None)

    def _unblock(self) -> None:
        self._drop_held()
        self._next = -1 if self.last is None else self.last + 1
        if self.blocked is not None:
            self.blocked, self.hopeful, self._fetch = None, False, None
            self._filer.anticipate(self.rank, growing=False)
            self._report(None)

    def _restarted(self, sign: str) -> None:
        self._filer.counts.restarts += 1
        reason = f"the engine restarted: {sign}"
        self._start_over(reason)
        self.seen = self._held[max(self._held)] if self._held else None
        self._high, self._fresh = max(self._held, default=-1), False
        self._fault(reason)

    def _accused(self, fetch: Fetch, sign: str) -> None:
        """A source suggests a restart. If the connection is unbroken, it may itself be at fault."""
        last = self.last if self._verified and self.seen and self.seen.seq == self.last else None
        self._restarted(f"{fetch.source.value} {sign}")
        self._accuser = None if last is None else (fetch.source, last)

    def _acquit(self, accuser: Source) -> None:
        """The live stream has gone on just where it was."""
        reason = f"{accuser.value} does not agree with the live stream, so it is not used"
        self.sources.distrust(accuser)
        self._start_over(reason)
        self._high = -1
        self._fault(reason)

    def _remembered(self, seq: int) -> Batch | None:
        return next((batch for batch in self._recent or () if batch.seq == seq), None)

    def _forget(self, reason: str) -> None:
        """With nothing to recover from."""
        self._start_over(reason)
        self._high, self._fresh = -1, False
        self._unblock()
        self._report(reason)

    def _start_over(self, reason: str) -> None:
        self._block(reason)
        self._clear(reason)
        self._fetch, self.last, self._mark, self._since = None, None, None, _NEVER
        self._verified, self.draining, self.background = True, False, None
        if self._recent is not None:
            self._recent.clear()

    def _begin(self, seq: int, doubt: str | None) -> None:
        self.last, self._since, self._fresh = seq - 1, min(seq, self._since), False
        self.rank.doubt = doubt
        self._report(None)

    def _clear(self, doubt: str) -> None:
        self._filer.clear(self.rank, doubt)
        if self.observer is not None:
            self.observer.forgot()

    def _cancel(self) -> None:
        """Half a dump is worth nothing."""
        fetch, self._fetch = self._fetch, None
        if fetch is not None and fetch.loading:
            self.sources.renew()
            self._start_over(f"a dump from {fetch.source.value} broke off")
