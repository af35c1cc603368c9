"""Write tests/data/released with the installed kvatlas. Run this only on a release.

    python -m tests.released.record surface    # Pins all that this release has.
    python -m tests.released.record files      # Writes the stored files that do not exist yet.

The stored files stand for what users have on disk, so an existing one is never replaced.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

from tests.released import meanings
from tests.released.driving import DATA, Gateway, Server, run_command, wait_for
from tests.released.library import describe_library
from tests.released.stand_in import StandIn
from tests.released.surveys import SURVEYS, completion
from tests.support.programs import Valkey


def write(name, value):
    (DATA / name).write_text(json.dumps(value, indent=2) + "\n", "utf-8")


def record_surface():
    surface = {"library": describe_library()}
    for name, survey in SURVEYS.items():
        with tempfile.TemporaryDirectory() as folder:
            surface[name] = survey(Path(folder))
    write("surface.json", surface)


def record_configuration():
    write("kvatlas.expected.json", meanings.configuration())


def record_replicas():
    with Valkey() as server:
        write("replicas.expected.json", meanings.replicas(f"redis://127.0.0.1:{server.port}"))


def record_tenants():
    add = ["tenants", "add", f"--file={DATA / 'tenants.json'}"]
    limits = ["--model=sound", "--adapter=sql", "--max-in-flight=1"]
    keys = {"alice": run_command(*add, "alice"), "bob": run_command(*add, "bob", *limits)}
    keys = {name: key.strip() for name, key in keys.items()}
    write("tenants.expected.json", meanings.tenants(keys))


def record_logs():
    """Send two conversations of three turns each, and one request that fails."""
    logs = [f"--request-log={DATA / 'requests.jsonl'}", f"--record-trace={DATA / 'trace.jsonl'}"]
    with Gateway("--model=tiny", *logs) as gateway:
        gateway.ready()
        for length in 600, 1200, 1800:
            for first in 1000, 5000:
                prompt = list(range(first, first + length))
                gateway.post("/v1/completions", completion("tiny", prompt, max_tokens=4))
        gateway.post("/v1/completions", completion("unknown"))
        gateway.process.terminate()
        gateway.process.wait()
    write("trace.expected.json", meanings.trace())


def _stored(labels, first_token, *, size=16, parent=None, medium="GPU", **fields):
    """Return the events of a model with a full-attention group and a sliding-window group."""
    event = {
        "type": "BlockStored",
        "block_hashes": labels,
        "parent_block_hash": parent,
        "token_ids": list(range(first_token, first_token + size * len(labels))),
        "block_size": size,
        "medium": medium,
        **fields,
    }
    window = {"kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 32}
    return [
        {**event, "group_idx": 0, "kv_cache_spec_kind": "full_attention"},
        {**event, "group_idx": 1, **window},
    ]


def record_dumps():
    """Publish the blocks that `meanings.QUERIES` ask for, to a gateway and a relay."""
    partial_block, _ = _stored([15], 164, size=4, parent=14)
    batches = [
        _stored([41, 42], 400) + _stored([41, 42], 400, medium="CPU"),
        [{"type": "AllBlocksCleared"}],
        [*_stored([11, 12, 13, 14], 100), partial_block],
        _stored([21, 22], 200, extra_keys=[["owner"], None]),
        _stored([31, 32], 300, lora_name="sql", lora_id=7, extra_keys=[["sql"], ["sql"]]),
        _stored([51, 52], 500) * 3,
        [{"type": "BlockRemoved", "block_hashes": [51, 52], "medium": "GPU", "group_idx": 0}],
    ]
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(StandIn("m", adapters=["sql"]))
        engine.pages["/kv_event_sources"] = lambda _: {0: {"endpoint": engine.events}}
        gateway = stack.enter_context(Gateway(f"--worker={engine.url}"))
        relay = stack.enter_context(Server("relay", f"--source={engine.url}"))
        gateway.ready()
        relay.ready()
        engine.publish(batches, subscribers=2)
        last = len(batches) - 1
        wait_for(lambda: relay.get("/status").json()["last_seq"] == last)
        wait_for(
            lambda: gateway.admin.get("/workers").json()[0]["listeners"][0]["last_seq"] == last
        )
        (DATA / "gateway_dump.json").write_text(gateway.admin.get("/dump").text)
        (DATA / "kv_recover_dump.json").write_text(relay.get("/kv_recover").text)
        (DATA / "kv_recover_events.json").write_text(relay.get("/kv_recover?start=0").text)
        expected = {"worker": engine.url, "predictions": meanings.predictions(gateway)}
        write("dumps.expected.json", expected)


RECORDERS = {
    "kvatlas.expected.json": record_configuration,
    "replicas.expected.json": record_replicas,
    "tenants.json": record_tenants,
    "trace.jsonl": record_logs,
    "gateway_dump.json": record_dumps,
}

if __name__ == "__main__":
    if sys.argv[1:] == ["surface"]:
        record_surface()
    elif sys.argv[1:] == ["files"]:
        for name, recorder in RECORDERS.items():
            if not (DATA / name).exists():
                recorder()
    else:
        sys.exit(__doc__)
