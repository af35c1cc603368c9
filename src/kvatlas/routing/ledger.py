"""The work in flight on each target.

A request changes the ledger when it is reserved, when its prefill ends, and when it is released.
The workers' own load reports add the requests that others have sent them. Each target has a slot,
which is its place in the array from which scoreboards are filled.
"""

import itertools
import struct
from array import array
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvatlas.routing.in_flight import InFlightPrefixes, sampled_keys
from kvatlas.routing.prefill import PrefillRate, prefill_cost

REPORT_LIFETIME_SECONDS = 60.0
"""A load report stands while scrapes fail, but not for ever, or a full worker would stay full."""

Floats = NDArray[np.float64]


class LoadArrays(NamedTuple):
    """The load of some targets, with one element for each."""

    requests: Floats
    """The requests in flight, whoever sent them."""
    queued_tokens: Floats
    """The prompt tokens that the target has yet to compute."""
    last_chosen: Floats
    """A number that is higher for a target that was chosen more recently."""
    queued_cost: Floats
    """The queued tokens as a prefill cost."""
    prefills: Floats
    """The requests whose prefill has not ended."""
    active_tokens: Floats
    """The tokens of the prompts in flight, counting a shared prefix once."""
    prefill_rate: Floats
    oldest_prefill_start: Floats
    oldest_prefill_cost: Floats

    def backlog(self, now: float) -> Floats:
        """Return the prefill cost that each target has left at this moment.

        Elapsed time is taken off the oldest prefill alone. So an error in the rate is bounded, and
        a worker that has stopped answering does not come to look idle.
        """
        done = np.maximum(now - self.oldest_prefill_start, 0.0) * self.prefill_rate
        return self.queued_cost - np.minimum(done, self.oldest_prefill_cost)


_FIELDS = len(LoadArrays._fields)
_SLOT = struct.Struct(f"{_FIELDS}d")


class Work(NamedTuple):
    """A request as the ledger counts it. Replicas send each other this tuple as it is."""

    target: str
    tokens: int
    uncached_tokens: int
    keys: bytes
    """The routing keys of its prompt, if the prompt is known."""


@dataclass(slots=True)
class TargetLoad:
    """The load of one target. Only the ledger changes it."""

    slot: int
    requests: int = 0
    """The reserved requests, from this gateway and its replicas."""
    external_requests: int = 0
    """The requests from others, as far as the worker's last report shows."""
    reported_at: float | None = None
    peak_requests: int = 0
    """The most reserved requests since the last report. The next report may count that many."""
    queued_tokens: int = 0
    queued_cost: int = 0
    active_tokens: int = 0
    last_chosen: int = 0
    prefilling: dict["Reservation", None] = field(default_factory=dict)
    """The reservations whose prefill has not ended, the oldest first."""
    rate: PrefillRate = field(default_factory=PrefillRate)


@dataclass(slots=True, eq=False)
class Reservation:
    """The load of one request on one target."""

    work: Work
    load: TargetLoad
    sampled_keys: bytes
    cost: int
    reserved_at: float
    is_local: bool
    """This gateway sent the request, and not one of its replicas."""
    is_open: bool = True
    shows_rate: bool = True
    """The time until the first token is all prefill. It is not if blocks are fetched first."""

    @property
    def is_prefilling(self) -> bool:
        return self in self.load.prefilling


class Ledger:
    def __init__(self) -> None:
        self.in_flight = InFlightPrefixes()
        self.on_change: Callable[[Reservation], None] | None = None
        """Called when a local reservation is made, ends its prefill, or is released."""
        self._loads: dict[str, TargetLoad] = {}
        self.fields = array("d")
        """For each slot in turn, the fields of LoadArrays."""
        self.total_requests = 0
        """The requests in flight on all targets, whoever sent them."""
        self._choices = itertools.count(1)

    def load(self, target: str) -> TargetLoad:
        """Return a target's load, giving the target a slot if it has none."""
        if target not in self._loads:
            load = self._loads[target] = TargetLoad(self.in_flight.add_slot())
            if load.slot * _FIELDS == len(self.fields):
                self.fields.frombytes(bytes(_SLOT.size))
            self._publish(load)
        return self._loads[target]

    def requests(self, slots: NDArray[np.int64]) -> Floats:
        """Return the requests in flight in these slots, whoever sent them."""
        return np.array(self.fields)[slots * _FIELDS]

    def keep_only(self, targets: Container[str]) -> None:
        """Free the slots of all other targets, unless they still have requests."""
        for name, load in list(self._loads.items()):
            if name not in targets and not load.requests:
                del self._loads[name]
                self._publish(TargetLoad(load.slot))
                self.in_flight.remove_slot(load.slot)

    def report(self, target: str, requests: int, now: float) -> None:
        """Take in a worker's own count of its requests.

        A report lags, so it may count as many of the reserved requests as there have been at any
        time since the last report. Only the rest are external.
        """
        load = self.load(target)
        load.external_requests = max(requests - load.peak_requests, 0)
        load.peak_requests = load.requests
        load.reported_at = now
        self._publish(load)

    def expire_reports(self, now: float) -> None:
        for load in self._loads.values():
            if load.external_requests and now - (load.reported_at or 0) > REPORT_LIFETIME_SECONDS:
                load.external_requests = 0
                self._publish(load)

    def reserve(self, work: Work, now: float, *, is_local: bool = True) -> Reservation:
        load = self.load(work.target)
        cached_tokens = work.tokens - work.uncached_tokens
        cost = prefill_cost(cached_tokens, work.tokens)
        reservation = Reservation(work, load, sampled_keys(work.keys), cost, now, is_local)
        shared_tokens = self.in_flight.add(load.slot, reservation.sampled_keys, cached_tokens)
        load.active_tokens += work.tokens - shared_tokens
        load.requests += 1
        load.peak_requests = max(load.peak_requests, load.requests)
        load.queued_tokens += work.uncached_tokens
        load.queued_cost += cost
        load.prefilling[reservation] = None
        if work.tokens:
            load.last_chosen = next(self._choices)
        self._changed(reservation)
        return reservation

    def reserve_decode(self, work: Work, now: float) -> Reservation:
        """Reserve the second leg of a handoff, which has nothing to prefill."""
        reservation = self.reserve(Work(work.target, work.tokens, 0, b""), now)
        self._dequeue(reservation)
        self._changed(reservation)
        return reservation

    def backlog(self, load: TargetLoad, now: float) -> float:
        """Return the prefill cost that one target has left at this moment."""
        fields = np.array(_SLOT.unpack_from(self.fields, load.slot * _SLOT.size))
        return float(LoadArrays._make(fields).backlog(now))

    def end_prefill(self, reservation: Reservation, now: float) -> None:
        """Note that a request's first token has come, or that the events show its whole prompt."""
        if not self._dequeue(reservation):
            return
        rate = reservation.load.rate
        # News of another replica's request may be very late.
        if reservation.is_local and reservation.shows_rate:
            rate.learn(reservation.cost, now - rate.start_of(reservation.reserved_at))
        rate.last_finished = now
        self._changed(reservation)

    def release(self, reservation: Reservation) -> None:
        """Take a request's load off its target. Releasing it again does nothing."""
        if not reservation.is_open:
            return
        reservation.is_open = False
        self._dequeue(reservation)
        load = reservation.load
        work = reservation.work
        cached_tokens = work.tokens - work.uncached_tokens
        shared_tokens = self.in_flight.remove(load.slot, reservation.sampled_keys, cached_tokens)
        load.active_tokens -= work.tokens - shared_tokens
        load.requests -= 1
        self._changed(reservation)

    def _dequeue(self, reservation: Reservation) -> bool:
        """Take a prefill off its target's queue, and tell whether it was still there."""
        load = reservation.load
        if reservation not in load.prefilling:
            return False
        del load.prefilling[reservation]
        load.queued_tokens -= reservation.work.uncached_tokens
        load.queued_cost -= reservation.cost
        return True

    def _changed(self, reservation: Reservation) -> None:
        self._publish(reservation.load)
        if self.on_change is not None and reservation.is_local:
            self.on_change(reservation)

    def _publish(self, load: TargetLoad) -> None:
        """Copy a target's load into its slot of `fields`."""
        oldest_start = oldest_cost = 0.0
        if load.prefilling:
            oldest = next(iter(load.prefilling))
            oldest_start = load.rate.start_of(oldest.reserved_at)
            oldest_cost = oldest.cost
        requests = load.requests + load.external_requests
        self.total_requests += requests - int(self.fields[load.slot * _FIELDS])
        _SLOT.pack_into(
            self.fields,
            load.slot * _SLOT.size,
            requests,
            load.queued_tokens,
            load.last_chosen,
            load.queued_cost,
            len(load.prefilling),
            load.active_tokens,
            load.rate.per_second,
            oldest_start,
            oldest_cost,
        )
