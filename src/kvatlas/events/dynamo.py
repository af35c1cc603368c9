"""This module writes Dynamo's `RouterEvent` JSON, for dumps and for answers to `/kv_recover`.

Whatever Dynamo's format cannot express goes into additional fields, which Dynamo's readers ignore.
docs/recovery.md lists those fields.
"""

from array import array
from collections import defaultdict

import msgspec

from kvatlas.events.model import Hashed, Layers, Removed, Run, Tier, Watermark

TIER_NAMES = {
    Tier.DEVICE: "device",
    Tier.HOST: "host_pinned",
    Tier.DISK: "disk",
    Tier.EXTERNAL: "external",
}

_OPTIONAL_LAYER_FIELDS = ("block_size", "unit", "groups")
_BLOCK = b'{"block_hash":%d,"tokens_hash":%d,"mm_extra_info":null}'


def encode_event(
    event: Hashed, worker_id: int, rank: int, event_id: int, additions: bytes = b""
) -> bytes:
    """Return one event as JSON. `additions` holds more top-level fields, each after a comma.

    Nearly all values are integers, so formatting the text is much faster than encoding a dict.
    """
    if isinstance(event, Run):
        tier = event.tier
        data = b'{"stored":{%b}}' % _stored_fields(event)
    elif isinstance(event, Removed):
        labels = msgspec.json.encode(array("Q", event.labels).tolist())
        group = b',"group":%d' % event.group if event.group else b""
        tier = event.tier
        data = b'{"removed":{"block_hashes":%b%b}}' % (labels, group)
    else:
        tier = Tier.DEVICE
        data = b'"cleared"'
    return (
        b'{"worker_id":%d,"storage_tier":"%b","residency_domain":"worker",'
        b'"event":{"event_id":%d,"data":%b,"dp_rank":%d}%b}'
    ) % (worker_id, TIER_NAMES[tier].encode(), event_id, data, rank, additions)


def watermark_fields(watermark: Watermark) -> dict[str, object]:
    """Return the JSON fields that state a dump's watermark.

    Dynamo's `last_event_id` cannot say that there has been no event, so it is 0 in that case.
    """
    return {
        "last_event_id": max(watermark.seq or 0, 0),
        "view": "exact" if watermark.exact else "partial",
        "watermark": {
            name: getattr(watermark, name) for name in ("seq", "digest", "labels", "since")
        },
    }


def _stored_fields(run: Run) -> bytes:
    parent = b"null" if run.parent is None else b"%d" % run.parent
    text = b'"parent_hash":%b,"start_position":null,"blocks":[%b]' % (parent, _encode_blocks(run))
    if run.key is not None:
        text += b',"key":%d' % run.key
    if run.salt_seed:
        text += b',"salt_seed":%d' % run.salt_seed
    if run.block_size:
        text += b',"block_size":%d' % run.block_size
        if run.bigram:
            text += b',"bigram":true'
    if run.adapter:
        text += b',"adapter":%d' % run.adapter
    if run.loaded_as:
        text += b',"loaded_as":' + msgspec.json.encode(run.loaded_as)
    if run.lasting:
        text += b',"lasting":%d' % run.lasting
    if run.lookahead:
        text += b',"lookahead":true'
    if run.loose:
        text += b',"loose":true'
    if run.outlasted:
        text += b',"outlasted":true'
    if run.layers != Layers():
        text += b',"layers":' + msgspec.json.encode(_layer_fields(run.layers))
    return text


def _layer_fields(layers: Layers) -> dict[str, object]:
    fields = msgspec.structs.asdict(layers)
    return {
        name: value for name, value in fields.items() if value or name not in _OPTIONAL_LAYER_FIELDS
    }


def _encode_blocks(run: Run) -> bytes:
    """Join a template for each block, and then fill in all labels and hashes in one step."""
    count = len(run.labels) // 8
    values = array("Q", bytes(16 * count))
    values[0::2] = array("Q", run.labels)
    values[1::2] = array("Q", run.hashes)
    templates = [_BLOCK] * count
    extras = defaultdict(list)
    for block, identity in run.extras:
        extras[block].append({"mm_hash": identity, "offsets": []})
    for block in extras.keys() & range(count):
        info = msgspec.json.encode({"mm_objects": extras[block]})
        templates[block] = _BLOCK.replace(b"null", info)
    for block, copies in enumerate(array("I", run.copies)):
        if copies > 1:
            templates[block] = b'%b,"copies":%d}' % (templates[block][:-1], copies)
    return b",".join(templates) % tuple(values)
