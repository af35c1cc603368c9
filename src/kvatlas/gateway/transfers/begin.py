"""Choosing the kind of attempt that carries out a transfer."""

from kvatlas.engines.transfers import ConcurrentHandoff
from kvatlas.gateway.transfers.attempt import TransferAttempt, TransferParties
from kvatlas.gateway.transfers.concurrent import ConcurrentAttempt
from kvatlas.gateway.transfers.sequential import SequentialAttempt
from kvatlas.routing.types import TransferKind


def attempt_for(parties: TransferParties) -> TransferAttempt:
    protocol = parties.pool.engine.handoff
    if parties.order.kind is TransferKind.PULL:
        return TransferAttempt(parties)
    if isinstance(protocol, ConcurrentHandoff):
        return ConcurrentAttempt(parties, protocol)
    assert protocol is not None
    return SequentialAttempt(parties, protocol)
