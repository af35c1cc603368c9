"""The fuzz targets, and their seed inputs. The first byte of an input chooses its target.

A target fails if it raises anything but the errors that its subject documents, or if one of its
assertions fails.
"""

import contextlib
import json
from array import array

import msgspec

from kvatlas import Media, Prompt, _native
from kvatlas.api import ROUTES, multipart
from kvatlas.api.request import BodyError, require_object
from kvatlas.engines import ENGINES
from kvatlas.events.model import MalformedError
from kvatlas.events.trtllm import split_events
from kvatlas.tenants.isolation import isolate_body
from tests.fuzz import http_connection
from tests.support import trtllm
from tests.support.journals import journalled, recovered
from tests.support.wire import CLEARED, PLAIN, FedWorker, message, removed, scope, stored, tokens

T = tokens(4)
QUERIES = [
    Prompt([*T, 0], PLAIN),
    Prompt(T[:11], scope(adapter="a", salt="s"), [Media("cat", 2, 4)]),
]
PART_HASHER = _native.PartHasher(
    [("tools", 0), ("messages", 1), ("input", 2)], ["type"], "data", ["a", "<b>"]
)
FORM_TYPE = "multipart/form-data; boundary=b"
FORM = (
    b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nm\r\n'
    b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\nRIFF\r\n--b--\r\n'
)


def query(index):
    """Check that the index never predicts more cached tokens than a prompt has."""
    for prompt in QUERIES:
        assert 0 <= index.match(prompt)["w"].cached_tokens <= len(prompt)


def events(engine, data):
    """Apply a message twice, so that it meets its own blocks, and then restore from a dump."""
    worker = FedWorker(engine=engine)
    relay, journal = journalled(engine=engine)
    for fed in worker, relay:
        for seq in range(2):
            fed.index.feed("w", [data] if data[:1] == b"[" else [b"", seq.to_bytes(8), data])
    query(worker.index)
    dumps(b"".join(journal.recover(None, None)), engine)


def dumps(data, engine="vllm"):
    """Restore an index from an answer of `/kv_recover`, and query it."""
    with contextlib.suppress(MalformedError):
        query(recovered([data], engine=engine).index)


def arrays(data):
    """Check that the native JSON readers agree with msgspec, and stay within their input."""
    for read, code in (_native.tokens_from_json, "I"), (_native.hashes_from_json, "Q"):
        with contextlib.suppress(ValueError):
            packed, length = read(data)
            values = msgspec.json.decode(data[:length])
            assert array(code, packed).tolist() == [value % (1 << 64) for value in values]
    assert 0 <= _native.json_end(data, 0) <= len(data)
    assert max(_native.json_shape(data)) <= len(data)
    keys, ends, _, _ = PART_HASHER.hash(data, 0)
    assert len(keys) == len(ends)
    assert array("Q", ends).tolist() == sorted(array("Q", ends))
    with contextlib.suppress(ValueError):
        _native.pack_batch(data)
    with contextlib.suppress(MalformedError):
        list(split_events(data))


def bodies(data):
    """Check that any request body gets the tenant's salt, and that every route can parse it."""
    with contextlib.suppress(BodyError):
        require_object(data)
        isolated = isolate_body(data, lambda *_: "tenant-salt").body
        text = isolated.decode(errors="replace")
        assert json.loads(text, parse_int=str, parse_float=str)["cache_salt"] == "tenant-salt"
        for route in ROUTES.values():
            route.parse_body(isolated)


def forms(data):
    """Check that a form's model can be replaced, or that the form is refused."""
    try:
        model = multipart.model_of(data, FORM_TYPE)
    except BodyError:
        return
    if model is not None:
        replaced = multipart.with_model(data, FORM_TYPE, "other")
        assert multipart.model_of(replaced, FORM_TYPE) == "other"


TARGETS = [
    *(lambda data, engine=engine: events(engine, data) for engine in ENGINES),
    dumps,
    arrays,
    bodies,
    forms,
    http_connection.check,
]


def run(data):
    if data:
        TARGETS[data[0] % len(TARGETS)](data[1:])


def seeds():
    """Return well-formed inputs for every target."""
    requests = [_input_for(http_connection.check, seed) for seed in http_connection.SEEDS]
    return [*structured_seeds(), _input_for(forms, FORM), *requests]


def _input_for(target, data):
    return bytes([TARGETS.index(target)]) + data


def structured_seeds():
    """Return the seeds whose data is JSON or MessagePack."""
    hybrid = [
        stored([4], T, group_idx=0, kv_cache_spec_kind="mamba"),
        stored(
            [1, 2, 3, 4],
            T,
            group_idx=1,
            extra_keys=[["a", ["cat", 2], "s"]],
            lora_name="a",
            lora_id=1,
        ),
        stored(
            [3, 4],
            T,
            group_idx=2,
            kv_cache_spec_kind="sliding_window",
            kv_cache_spec_sliding_window=9,
        ),
        stored([9], T[:2], 8, block_size=2, group_idx=1),
        stored([1], [], medium="CPU", block_size=0, group_idx=1),
        removed(4, group_idx=1),
    ]
    plain = [stored([1, 2, 3, 4], T), removed(4), removed(3), stored([5], T[:4], 2, medium="CPU")]
    others = [
        [["BlockStored", [b"12345678"], None, T[:4], 4, None, "GPU", {"cache_salt": "s"}], CLEARED],
        [stored([1], [[1, 2], [2, 1 << 61], [1 << 61, 4], [4, 5]])],
        [stored([1, 2], T[:8], lookahead_token_ids=[[5], [9]])],
    ]
    payloads = [message(0, *batch)[2] for batch in (hybrid, plain, *others)]
    first = trtllm.hashes(Prompt(T, PLAIN))[0]
    queue = (
        trtllm.CREATED,
        trtllm.stored(T[:6], PLAIN),
        trtllm.moved(first, 0, 1),
        trtllm.removed(first),
    )
    payloads.append(msgspec.json.encode(trtllm.Numbered()(*queue)))
    found = [bytes([number]) + payload for number in range(len(ENGINES)) for payload in payloads]
    for batch in hybrid, plain:
        relay, journal = journalled()
        relay.send(*batch)
        found += [_input_for(dumps, b"".join(journal.recover(at, None))) for at in (None, 0)]
    numbers = json.dumps([n**3 for n in range(300)]).encode(), b"[0,-5, 18446744073709551615]"
    found += [_input_for(arrays, text) for text in (*numbers, payloads[0])]
    parts = [
        {"type": "image_url", "image_url": {"url": "data:"}, "uuid": "x"},
        {"type": "text", "text": "a"},
    ]
    body = {
        "messages": [{"role": "user", "content": parts}],
        "cache_salt": "a",
        "input": [[1, 2]],
        "tools": [],
    }
    text = json.dumps({**body, "vllm_xargs": {"a": 1}}).encode()
    return [*found, _input_for(bodies, text), _input_for(arrays, text)]
