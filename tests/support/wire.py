"""These helpers build vLLM's event messages, and feed them to an index."""

import gzip
import itertools
import json
from pathlib import Path

import msgspec

from kvatlas import Adapter, Index, Prompt, Scope

DATA = Path(__file__).parent.parent / "data"
BLOCK = 4
CLEARED = {"type": "AllBlocksCleared"}
PLAIN = Scope("m", None, None)

_clock = itertools.count()


def load_json(name):
    return json.loads(gzip.decompress((DATA / name).read_bytes()))


def tokens(blocks, first=1):
    """Return enough consecutive token ids to fill a number of blocks."""
    return list(range(first, first + blocks * BLOCK))


def stored(labels, token_ids, parent=None, **fields):
    return {
        "type": "BlockStored",
        "block_hashes": labels,
        "parent_block_hash": parent,
        "token_ids": token_ids,
        "block_size": BLOCK,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": None,
        **fields,
    }


def removed(*labels, **fields):
    return {"type": "BlockRemoved", "block_hashes": list(labels), "medium": "GPU", **fields}


def extra_keys(adapter, image, salt):
    """Return the `extra_keys` of one block, in vLLM's order. Any argument may be None."""
    keys = [adapter, None if image is None else [image, 0], salt]
    return [key for key in keys if key is not None]


def message(seq, *events, rank=0):
    """Return the frames of a batch. Each message has a later timestamp than the one before."""
    batch = [float(next(_clock)), list(events), rank]
    return [b"kv", seq.to_bytes(8), msgspec.msgpack.encode(batch)]


def scope(*, model="m", adapter=None, salt=None):
    return Scope(model, Adapter(adapter) if adapter else None, salt)


class FedWorker:
    """This is one worker in an index. `send` feeds it batches, and numbers them consecutively."""

    def __init__(self, index=None, name="w", model="m", **options):
        self.index = index or Index()
        self.name = name
        self.seq = 0
        self.index.add_worker(name, model=model, **{"block_size": BLOCK, **options})

    def send(self, *events, rank=0):
        self.seq += 1
        return self.index.feed(self.name, message(self.seq - 1, *events, rank=rank))

    def match(self, token_ids, scope=PLAIN, media=()):
        return self.index.match(Prompt(token_ids, scope, media))[self.name]

    def matched(self, token_ids, scope=PLAIN, media=()):
        return self.match(token_ids, scope, media).longest_matched

    @property
    def status(self):
        return self.index.status(self.name)
