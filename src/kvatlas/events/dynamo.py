"""Dynamo's `RouterEvent` JSON, as in a dump.

What its format cannot say goes into fields that its readers ignore: `copies` on a block that is
held more than once, the first `key` of a run that has a parent, any inherited `salt_seed`, and a
`block_size` that is not the dump's.
"""

from kvatlas.events.model import Run, Tier

_TIER_NAMES = {
    Tier.DEVICE: "device",
    Tier.HOST: "host_pinned",
    Tier.DISK: "disk",
    Tier.EXTERNAL: "external",
}


def encode_run(
    run: Run, *, worker_id: int, rank: int, tier: Tier, event_id: int, block_size: int | None
) -> bytes:
    """Every value is an integer or a fixed word, so formatting is safe, and faster than a dict."""
    blocks = ",".join(
        f'{{"block_hash":{label},"tokens_hash":{block_hash},"mm_extra_info":null'
        + ("}" if copies == 1 else f',"copies":{copies}}}')
        for label, block_hash, copies in run.blocks
    )
    parent = "null" if run.parent is None else run.parent
    additions = "" if run.parent is None else f',"key":{run.key}'
    if run.salt_seed:
        additions += f',"salt_seed":{run.salt_seed}'
    if block_size is not None:
        additions += f',"block_size":{block_size}'
    return (
        f'{{"worker_id":{worker_id},"storage_tier":"{_TIER_NAMES[tier]}",'
        f'"residency_domain":"worker","event":{{"event_id":{event_id},"data":{{"stored":'
        f'{{"parent_hash":{parent},"start_position":null,"blocks":[{blocks}]{additions}}}}},'
        f'"dp_rank":{rank}}}}}'
    ).encode()
