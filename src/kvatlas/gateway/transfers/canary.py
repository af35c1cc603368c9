"""The canary of one worker on a transfer path, which needs another worker as a partner."""

from collections.abc import Sequence

from kvatlas.engines.models import ServedModel
from kvatlas.fleet.fleet import Fleet
from kvatlas.fleet.worker import Worker
from kvatlas.probing.prober import ProbeBudget, ProbeError
from kvatlas.probing.transfer_isolation import TransferIsolationTest
from kvatlas.probing.variants import ProbeVariant
from kvatlas.probing.verdict import IsolationOutcome, Verdict
from kvatlas.routing.types import TransferKind


def has_both_ends(workers: Sequence[Worker]) -> bool:
    """Tell whether some of these workers could send blocks, and another could receive them."""
    abilities = [worker.abilities for worker in workers]
    has_sender = any(one.hands_off or one.is_source for one in abilities)
    return len(workers) > 1 and has_sender and any(one.generates for one in abilities)


async def run_transfer_canary(
    fleet: Fleet,
    worker: Worker,
    model: ServedModel,
    variant: ProbeVariant,
    path: TransferKind,
    budget: ProbeBudget,
    tries: int,
) -> tuple[Verdict, bool]:
    """Test a worker at each end of a transfer that it can take. Each try has another partner.

    Return the verdict, and whether the workers take such requests at all.
    """
    verdict = Verdict(IsolationOutcome.INCONCLUSIVE, "no worker for the other end is up")
    for sender, receiver in pairs_around(fleet, worker, path, tries):
        test = TransferIsolationTest(
            sender.pair_with(receiver, budget),
            variant,
            model.id,
            model.max_model_len,
            receiver.info.match_unit or receiver.info.block_size,
            sender.info.omits_zero_hits,
        )
        if path is TransferKind.PULL:
            verdict = await test.of_pull()
        elif worker is receiver and worker.abilities.serves_alone:
            verdict = await test.of_decoder()
        else:
            verdict = await test.of_prefiller()
        if verdict.outcome is not IsolationOutcome.ISOLATED:
            break
    return verdict, not ProbeError(verdict.reason, verdict.status).declined


def pairs_around(
    fleet: Fleet, worker: Worker, path: TransferKind, tries: int
) -> list[tuple[Worker, Worker]]:
    """Return a sender and a receiver for each end at which the worker can be."""
    workers = [
        one
        for one in fleet.workers.values()
        if one.is_up and (one.base_model, one.engine) == (worker.base_model, worker.engine)
    ]
    if path is TransferKind.PULL:
        senders = [one for one in workers if one.abilities.is_source]
        receivers = [one for one in workers if one.abilities.pulls]
    else:
        senders = [one for one in workers if one.abilities.hands_off]
        receivers = [one for one in workers if one.abilities.takes_handoffs]
    pairs = []
    # Starting at the worker's own position spreads a fleet's canaries over all the partners.
    turn = tries + (workers.index(worker) if worker in workers else 0)
    if worker in senders and (others := [one for one in receivers if one is not worker]):
        pairs.append((worker, others[turn % len(others)]))
    if worker in receivers and (others := [one for one in senders if one is not worker]):
        pairs.append((others[turn % len(others)], worker))
    return pairs
