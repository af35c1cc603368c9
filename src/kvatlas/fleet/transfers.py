"""The part that a worker plays in transfers, from what it says and what the operator says."""

from msgspec.structs import replace

from kvatlas.engines.adapter import EngineAdapter
from kvatlas.engines.transfers import ConcurrentHandoff, Role, SequentialHandoff, TransferSetup
from kvatlas.fleet.settings import WorkerSpec
from kvatlas.routing.transfers.rules import TransferMode, TransferRules
from kvatlas.routing.types import Abilities


def merged_setup(spec: WorkerSpec, stated: TransferSetup) -> TransferSetup:
    """Return a worker's set-up, in which the operator's options override what it has stated."""
    return replace(
        stated,
        role=spec.role or stated.role,
        pulls=stated.pulls or spec.peer is not None,
        peer=spec.peer or stated.peer,
    )


def without_transfers(abilities: Abilities) -> Abilities:
    return Abilities(generates=abilities.generates, serves_alone=abilities.serves_alone)


def setup_problem(setup: TransferSetup) -> str | None:
    """Return the reason why a worker cannot do all that it seems to be meant for."""
    if setup.role is not Role.BOTH and setup.has_handoffs is False:
        return f"it has the role {setup.role}, but was not started for handoffs that kvatlas knows"
    if setup.pulls and setup.peer is None:
        return "it can pull, but others cannot pull from it until peer=HOST:PORT names its address"
    return None


def abilities_of(
    setup: TransferSetup, engine: EngineAdapter, rules: TransferRules, *, may_hand_off: bool
) -> Abilities:
    """Return what the router may ask of a worker. `may_hand_off` is False once that has failed."""
    handoff = engine.handoff
    has_role = setup.role is not Role.BOTH
    has_handoffs = has_role if setup.has_handoffs is None else setup.has_handoffs
    needs_partner = has_role and has_handoffs and isinstance(handoff, ConcurrentHandoff)
    is_sequential = isinstance(handoff, SequentialHandoff)
    uses_handoffs = needs_partner or (
        has_handoffs and is_sequential and rules.remote_prefill is not TransferMode.NEVER
    )
    uses_pulls = setup.pulls and engine.pull is not None and rules.pull is not TransferMode.NEVER
    is_prefiller = setup.role is Role.PREFILL
    is_source = uses_pulls and setup.peer is not None
    hands_off = uses_handoffs and is_prefiller and may_hand_off
    quirks = handoff if hands_off and isinstance(handoff, SequentialHandoff) else None
    return Abilities(
        generates=not is_prefiller,
        serves_alone=not needs_partner,
        hands_off=hands_off,
        takes_handoffs=uses_handoffs and not is_prefiller,
        pulls=uses_pulls,
        is_source=is_source,
        host_tier_only=is_source and engine.pull is not None and engine.pull.host_tier_only,
        skips_last_token=quirks is not None and quirks.skips_last_token,
        loses_window_edge=quirks is not None and quirks.loses_window_edge,
    )
