"""These tests compare the index's predictions with what real vLLM servers reported."""

import msgspec
import pytest

from kvatlas import Index, Prompt
from kvatlas.keys import block_hashes, vllm
from tests.support.captures import RecordedRequest, vllm_capture
from tests.support.journals import journalled, recovered
from tests.support.wire import DATA, scope

# Each capture lists the requests that no reader of its events can predict.
UNPREDICTABLE = {
    "bytes_hashes_dp_rank2": [],
    "cache_salt": [],
    "chat_tools": [],
    "duplicates": [],
    "eviction": [],
    "image": [],
    "lora": [8],  # The adapter was reloaded under its old name.
    "mamba2_checkpoint_partial": [],
    "mamba_align": [],
    "mamba_align_partial": [],
    "multi_turn": [],
    "offload_cpu_default": [8],  # The clear event does not say that the CPU tier went too.
    "offload_cpu_self_describing": [8],
    "replay": [],
    "report_modes": [2, 4, 6],  # These have prompt_logprobs, a cold n=2, and two prompts.
    "reset_prefix_cache": [2],  # The clear event comes only with the next step.
    "restart": [4],  # The first sign of a restart comes only with the next step.
    "routes_salt": [],
    "shared_prefix": [],
    "sliding_window": [],
    "v0_23_array_encoding": [],
    "v0_32_basic": [],
}
LAYOUTS = sorted(path.name.split(".")[0] for path in (DATA / "vllm").glob("layout_*"))
UNPREDICTABLE |= {name: [] for name in LAYOUTS}
PARTIAL_BLOCKS = ["mamba_align_partial", "mamba2_checkpoint_partial", "layout_partial_cbor"]


def cached_tokens(index, prompt):
    return index.match(prompt)["w"].cached_tokens


def replay(name, predict=cached_tokens, change=lambda frames: frames, **options):
    """Replay a capture, and return each request's predicted and reported tokens, and the index."""
    size, steps = vllm_capture(name)
    index = Index()
    results = []
    index.add_worker("w", model="m", **{"block_size": size, **options})
    for step in steps:
        if isinstance(step, RecordedRequest):
            results.append((predict(index, step.prompt), step.cached))
        else:
            index.feed("w", change(step))
    assert index.status("w").counts.malformed_messages == 0
    assert len(results) >= 3
    return results, index


def mispredicted(results):
    return [n for n, (predicted, reported) in enumerate(results) if predicted != reported]


def with_events(change):
    def changed(frames):
        timestamp, events, rank = msgspec.msgpack.decode(frames[2])
        return [*frames[:2], msgspec.msgpack.encode([timestamp, change(events), rank])]

    return changed


@pytest.mark.parametrize("name", UNPREDICTABLE)
def test_requests_are_predicted_exactly(name):
    results, index = replay(name)
    assert mispredicted(results) == UNPREDICTABLE[name]
    assert index.status("w").counts.skipped_blocks == 0


def test_chunked_embeddings_are_predicted_piece_by_piece():
    results, _ = replay(
        "embeddings_chunked",
        lambda index, all_: sum(cached_tokens(index, p) for p in all_.pieces(512)),
    )
    assert results == [(0, 0), (0, 0), (7616, 7616), (480, 480)]


def test_blocks_of_prompt_embeddings_match_no_token_prompt():
    results, index = replay("prompt_embeds")
    assert index.status("w").blocks == 3
    assert {predicted for predicted, _ in results} == {0}


@pytest.mark.parametrize("name", [*PARTIAL_BLOCKS, "sliding_window", *LAYOUTS])
@pytest.mark.parametrize("order", [1, -1])
def test_the_order_of_groups_within_a_batch_does_not_matter(name, order):
    by_group = with_events(lambda events: sorted(events, key=lambda e: order * e["group_idx"]))
    assert mispredicted(replay(name, change=by_group)[0]) == []


@pytest.mark.parametrize("name", [*PARTIAL_BLOCKS[:2], "mamba_align", "sliding_window"])
@pytest.mark.parametrize("block_size", [16, 48])
def test_a_hybrids_events_correct_its_stated_block_size(name, block_size):
    results, index = replay(name, block_size=block_size)
    assert mispredicted(results) == []
    assert index.status("w").block_size == vllm_capture(name)[0]


@pytest.mark.parametrize(
    "name", [*PARTIAL_BLOCKS, "sliding_window", "offload_cpu_default", "lora", *LAYOUTS]
)
@pytest.mark.parametrize("start", [0, None], ids=["replay", "dump"])
def test_predictions_are_the_same_after_a_recovery(name, start):
    """The client recovers at every fifth request, and then goes on with the live stream."""
    size, steps = vllm_capture(name)
    results = []
    relay, journal = journalled(10_000, block_size=size)
    client = None
    for step in steps:
        if isinstance(step, RecordedRequest):
            if journal.newest_seq is not None and (client is None or len(results) % 5 == 3):
                client = recovered(journal.recover(start, None))
            results.append((cached_tokens(client.index, step.prompt) if client else 0, step.cached))
        else:
            for fed in filter(None, [relay, client]):
                fed.index.feed("w", step)
    assert mispredicted(results) == UNPREDICTABLE[name]


def by_hash(index, prompt):
    hashes = block_hashes(prompt, index.status("w").block_size)
    return index.match_hashes(hashes, model="m")["w"].cached_tokens


def another_seed(events):
    for event in events:
        event["block_hashes"] = [label ^ 1 for label in event["block_hashes"]]
        if event.get("parent_block_hash"):
            event["parent_block_hash"] ^= 1
    return events


def under_an_adapter(events):
    return [{**event, "lora_name": "a"} for event in events]


def with_that_adapter(index, prompt):
    return cached_tokens(index, Prompt(prompt.tokens, scope(adapter="a", salt=prompt.scope.salt)))


@pytest.mark.parametrize(
    "options",
    [
        {"change": with_events(another_seed)},
        {"change": with_events(under_an_adapter), "predict": with_that_adapter},
    ],
    ids=["seed", "adapter"],
)
def test_labels_that_cannot_be_recomputed_give_the_whole_block_bound(options):
    results, _ = replay("mamba_align_partial", **options)
    assert all(predicted <= reported and predicted % 128 == 0 for predicted, reported in results)
    assert results[:4] == [(0, 0), (256, 288), (256, 288), (256, 336)]


def test_a_query_by_hash_gives_a_whole_block_bound():
    results, _ = replay("mamba_align_partial", by_hash)
    assert all(predicted <= reported and predicted % 128 == 0 for predicted, reported in results)
    assert (256, 336) in results


def test_a_whole_block_bound_has_a_partial_view():
    def view(index, prompt):
        return index.match(prompt)["w"].view

    assert replay("mamba_align_partial", view)[0][1][0] == "exact"
    assert replay("mamba_align_partial", view, with_events(another_seed))[0][1][0] == "partial"


def test_labels_are_recomputed_only_where_a_partial_block_could_lengthen_the_hit(monkeypatch):
    hashed = []
    digests = vllm.digests

    def counting_digests(prompt, unit, algorithm, parent, start, end):
        hashed.append(end - start)
        return digests(prompt, unit, algorithm, parent, start, end)

    monkeypatch.setattr(vllm, "digests", counting_digests)
    _, index = replay("mamba_align_partial")
    last = [
        step for step in vllm_capture("mamba_align_partial")[1] if isinstance(step, RecordedRequest)
    ][-1]
    hashed.clear()
    assert cached_tokens(index, Prompt([*last.prompt.tokens[:256], *[5] * 100], scope())) == 256
    assert hashed == []
    assert cached_tokens(index, last.prompt) == 288
    # One block confirms the algorithm, and the digest before the partial block is cached.
    assert hashed == [128, 32]
