"""These tests feed the index SGLang's events, both recorded and built by hand."""

import pytest

from kvatlas import Prompt
from kvatlas.keys import sglang
from tests.support.captures import frames_of, lines_of
from tests.support.journals import journalled, recovered
from tests.support.wire import FedWorker, load_json, removed, scope, stored, tokens

T = tokens(3)
WIDE = 1_000_000 + (1 << 61)
# Each capture lists the requests that cannot be predicted from its events.
CAPTURES = {
    "page16-salted": [],
    "page1-salted": [],
    "page4-eagle": [],
    "page16-classic": [],
    "page16-lora": [],
    "extra-key-dynamo": [],
    "extra-key-default": [1],  # The events do not show an extra_key.
    "swa-silent-eviction": [2],  # The events do not show that a window was evicted.
}


@pytest.mark.parametrize("name", CAPTURES)
@pytest.mark.parametrize("through_dumps", [False, True])
def test_requests_are_predicted_exactly(name, through_dumps):
    relay, journal = journalled(engine="sglang")
    worker = FedWorker(engine="sglang")
    results = []
    for line in lines_of(f"sglang/{name}"):
        if line["kind"] == "frames":
            for fed in relay, worker:
                fed.index.feed("w", frames_of(line))
            continue
        if through_dumps and len(results) % 10 == 1:
            worker = recovered(journal.recover(None, None), engine="sglang")
        owner = scope(adapter=line.get("lora_name"), salt=line["cache_salt"])
        # The gateway predicts nothing for a request with an extra_key.
        predicted = (
            0
            if "extra_key" in line
            else worker.match(line["prompt_token_ids"], owner).cached_tokens
        )
        results.append(predicted == line["cached_tokens"])
    assert [n for n, right in enumerate(results) if not right] == CAPTURES[name]
    assert worker.status.view == "exact"


@pytest.mark.parametrize(
    "vector",
    [item for item in load_json("sglang/hashes.json.gz")["vectors"] if "events" in item],
    ids=lambda vector: vector["name"],
)
def test_each_vectors_events_match_their_own_scope_alone(vector):
    given = vector["input"]
    worker = FedWorker(engine="sglang")
    worker.send(*vector["events"])
    owner = {"adapter": "sql-lora" if given["lora_id"] else None, "salt": given["cache_salt"]}
    apart = given["extra_key"] and given["format"] == "dynamo" and not given["lora_id"]
    expected = 0 if apart else len(vector["expected"]) * given["page_size"]
    assert worker.matched(given["tokens"], scope(**owner)) == expected
    assert worker.matched(given["tokens"], scope(**{**owner, "salt": "stranger"})) == 0


@pytest.mark.parametrize("bigram", [False, True])
def test_wide_tokens_match_only_themselves(bigram):
    ids = [*T[:4], WIDE, WIDE, WIDE + 1, *T[7:], 0]
    worker = FedWorker(engine="sglang")
    labels = sglang.event_hashes(Prompt(ids, scope()), 4, bigram=bigram)
    worker.send(stored(labels, [ids[n : n + 2] for n in range(12)] if bigram else ids[:12]))
    assert worker.matched(ids) == 12
    for other in WIDE + (1 << 32), WIDE % (1 << 32), (1 << 32) - 1:
        changed = [other if token == WIDE else token for token in ids]
        assert worker.matched(changed) == (0 if bigram else 4)


def test_an_older_array_has_its_salt_in_a_map():
    worker = FedWorker(engine="sglang")
    fields = ["BlockStored", [1, 2, 3], None, T, 4, None, "GPU"]
    worker.send([*fields, {"cache_salt": "s"}], ["BlockStored", [9], None, T[:4], 4, None])
    assert (worker.matched(T, scope(salt="s")), worker.matched(T)) == (12, 4)
    assert "malformed" in worker.send([*fields, {"a new part of the scope": 1}])


def test_a_host_backup_states_its_own_scope():
    worker = FedWorker(engine="sglang")
    owner = scope(salt="s")
    labels = sglang.event_hashes(Prompt(T, owner), 4)
    worker.send(
        stored(labels, T, medium="CPU_PINNED", cache_salt="s"),
        removed(labels[2], medium="CPU_PINNED"),
    )
    assert (worker.match(T, owner).ranks[0].loaded, worker.matched(T)) == ((8, 0, 0), 0)


def test_hashes_that_cannot_be_recomputed_are_reported_once():
    worker = FedWorker(engine="sglang")
    assert "extra_key" in worker.send(stored([1], T[:4]))
    assert (worker.send(stored([2], T[4:8])), worker.matched(T)) == (None, 0)


@pytest.mark.parametrize("place", [1, 9])
def test_an_image_does_not_hide_an_extra_key(place):
    ids = [*T[:place], WIDE, *T[place + 1 :]]
    worker = FedWorker(engine="sglang")
    labels = sglang.event_hashes(Prompt(ids, scope()), 4, extra_key="k", event_format="dynamo")
    worker.send(stored(labels, ids))
    assert worker.matched(ids) == 0
    worker.send(stored(sglang.event_hashes(Prompt(ids, scope()), 4), ids))
    assert worker.matched(ids) == 12
