"""Traces in the formats in which people publish them. The values here are made up."""

import gzip
import json

import pytest
from typer.testing import CliRunner

from kvatlas.cli import app
from kvatlas.simulate.requests import TraceError
from kvatlas.simulate.trace import read_trace


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def turn(t, tokens, ids, **fields):
    return {"t": t, "type": "n", "in": tokens, "out": 9, "hash_ids": ids, **fields}


TESTER = {
    "id": "trace_1",
    "block_size": 64,
    "hash_id_scope": "local",
    "requests": [
        turn(0.0, 140, [1, 2], think_time=0.0),
        {"t": 5.0, "type": "subagent", "requests": [turn(1.0, 64, [1])]},
        turn(12.0, 200, [1, 2, 3], think_time=7.0),
    ],
}
_CHAT = {"output_length": 9, "type": "text"}
BAILIAN = lines(
    {"chat_id": 0, "parent_chat_id": -1, "timestamp": 0.5, "input_length": 20, "hash_ids": [0, 1]}
    | _CHAT,
    {"chat_id": 1, "parent_chat_id": -1, "timestamp": 1.0, "input_length": 9, "hash_ids": [2]}
    | _CHAT,
    {"chat_id": 2, "parent_chat_id": 0, "timestamp": 8.5, "input_length": 33, "hash_ids": [0, 3, 4]}
    | _CHAT,
)
_SESSION = {"session_id": "s", "output_length": 100}
AIPERF = lines(
    {"input_length": 600, "hash_ids": [0, 1], "timestamp": 0.0} | _SESSION,
    {"input_length": 400, "hash_ids": [2], "delay": 1500.0} | _SESSION,
    {"input_length": 10, "hash_ids": [3], "delay": 500} | _SESSION,
)
LMCACHE = lines(
    {"timestamp": 1760000000_000000, "input": "a" * 70, "output": "b" * 9, "session_id": "s"},
    {"timestamp": 1760000002_500000, "input": "a" * 64 + "c" * 64, "output": "", "session_id": "s"},
)
# Each request has its arrival, its input, its segments, the number of its session, and its pause.
EXPECTED = {
    lines(TESTER): (
        64,
        [(0, 140, [0, 1, 2], 0, 0), (6, 64, [0], 1, None), (12, 200, [0, 1, 3, 4], 0, 7)],
    ),
    BAILIAN: (16, [(0, 20, [0, 1], 0, None), (0.5, 9, [2], 1, None), (8, 33, [0, 3, 4], 0, None)]),
    AIPERF: (
        512,
        [(0, 600, [0, 1], 0, None), (1.5, 1100, [0, 2, 3], 0, 1.5), (2, 1210, [0, 2, 4], 0, 0.5)],
    ),
    LMCACHE: (16, [(0, 18, [0, 1], 0, None), (2.5, 32, [0, 2], 0, None)]),
}
VARIANTS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf and blank lines": lambda text: ("\n" + text).replace("\n", "\r\n\r\n").encode(),
    "upper case": lambda text: text.upper().encode(),
    "gzip": lambda text: gzip.compress(text.strip().encode()),
}


def shapes(path):
    requests = read_trace(path).requests
    segments = {}
    sessions = {}
    return requests[0].segment_tokens, [
        (
            one.arrival,
            one.input_length,
            [segments.setdefault(segment, len(segments)) for segment in one.segments],
            sessions.setdefault(one.session, len(sessions)),
            one.pause,
        )
        for one in requests
    ]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("text", EXPECTED, ids=["kv-cache-tester", "bailian", "aiperf", "lmcache"])
def test_a_published_format_is_recognised_and_read(tmp_path, text, variant):
    (tmp_path / "trace").write_bytes(VARIANTS[variant](text))
    assert shapes(tmp_path / "trace") == EXPECTED[text]


def test_a_folder_of_indented_sessions_keeps_their_local_ids_apart(tmp_path):
    for name in "a.json", "b.JSON":
        (tmp_path / name).write_text(json.dumps(TESTER, indent=2))
    (tmp_path / "README.md").write_text("This is no trace.")
    _, requests = shapes(tmp_path)
    assert [(one[2], one[3]) for one in requests[:2]] == [([0, 1, 2], 0), ([3, 4, 5], 1)]
    (tmp_path / "c.json").write_text(BAILIAN)
    with pytest.raises(TraceError, match="mixes hash ids for 16 and for 64 tokens"):
        read_trace(tmp_path)


def test_an_aiperf_turn_that_repeats_its_history_is_taken_whole(tmp_path):
    (tmp_path / "trace").write_text(
        AIPERF.replace('400, "hash_ids": [2]', '900, "hash_ids": [0, 2]')
    )
    assert [one[1] for one in shapes(tmp_path / "trace")[1]] == [600, 900, 1010]


SHAREGPT = [{"id": "1", "conversations": [{"from": "human", "value": "Hello"}]}]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps(SHAREGPT, indent=2), "ShareGPT's format.* no times.*--record-trace"),
        (json.dumps(SHAREGPT), "ShareGPT's format"),
        (lines(*SHAREGPT), "ShareGPT's format"),
        (lines({"custom_id": "1", "method": "POST", "body": {}}), "OpenAI batch file.* no times"),
        (lines({"prefix_tokens": 5, "output_tokens": 1}), "TraceLab's format.* no hash ids"),
        ("version https://git-lfs.github.com/spec/v1\r\nsize 5\r\n", "LFS pointer.*git lfs pull"),
    ],
    ids=range(6),
)
def test_a_file_that_is_no_trace_is_named_with_what_it_lacks(tmp_path, text, cause):
    (tmp_path / "trace").write_text(text)
    with pytest.raises(TraceError, match=cause):
        read_trace(tmp_path / "trace")


@pytest.mark.parametrize(("last", "is_doubted"), [(2, True), (90.5, True), (2000, False)])
def test_times_that_may_be_seconds_are_doubted_and_a_flag_sets_the_unit(tmp_path, last, is_doubted):
    request = {"input_length": 9, "output_length": 1, "hash_ids": [1]}
    (tmp_path / "trace").write_text(lines(*(request | {"timestamp": t} for t in (0, last))))
    command = ["simulate", str(tmp_path / "trace"), "--policy=kvatlas"]
    result = CliRunner().invoke(app, command)
    assert "with times in milliseconds; --time-unit" in result.stdout
    assert ("pass --time-unit s" in result.stderr) == is_doubted
    result = CliRunner().invoke(app, [*command, "--time-unit=S", "--json"])
    assert json.loads(result.stdout)["rate"] == 1 / last
    assert "--time-unit" not in result.stderr
