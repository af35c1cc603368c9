"""TensorRT-LLM's event JSON, written by hand from its documented shapes."""

from kvatlas import Prompt
from kvatlas.keys import trtllm

FULL = 4096


def hashes(prompt, algorithm="v1_block_key", **options):
    if algorithm == "v1_block_key":
        return trtllm.v1_hashes(prompt, 4, **options)
    keys = trtllm.v2_hashes(prompt, 4, **options)
    return [key.hex() if algorithm == "v2_sha256" else int.from_bytes(key[:8]) for key in keys]


def stored(token_ids, scope, *, media=(), start=0, shows_salt=True, level=0, **options):
    """The blocks of a prompt from the one numbered `start` on."""
    named = hashes(Prompt(token_ids, scope, media), **options)
    blocks = [
        {
            "type": "stored_block",
            "block_hash": named[n],
            "tokens": [
                {"type": "unique_token", "token_id": one, "token_extra_id": 0}
                for one in token_ids[4 * n : 4 * n + 4]
            ],
            "cache_level": level,
            "priority": 35,
            "cache_salt": scope.salt if shows_salt else None,
            "mm_keys": [
                {"type": "mm_key", "hash": digest.hex(), "start_offset": at}
                for digest, at in trtllm.media_keys(media, 4 * n, 4 * n + 4)
            ],
        }
        for n in range(start, len(named))
    ]
    return {"type": "stored", "parent_hash": named[start - 1] if start else None, "blocks": blocks}


def removed(*block_hashes):
    return {"type": "removed", "block_hashes": [*block_hashes]}


def moved(block_hash, old, new):
    change = {"type": "event_diff", "old_value": old, "new_value": new}
    return {"type": "updated", "block_hash": block_hash, "cache_level": change, "priority": None}


CREATED = {"type": "created", "num_blocks_per_cache_level": [100, 0]}


class Numbered:
    """Puts events into envelopes."""

    def __init__(self):
        self.next = {}

    def __call__(self, *events, rank=None, window=FULL, **fields):
        first = self.next.get(rank, 0)
        self.next[rank] = first + len(events)
        fields |= {} if rank is None else {"attention_dp_rank": rank}
        return [
            {"event_id": first + n, "data": data, "window_size": window, **fields}
            for n, data in enumerate(events)
        ]
