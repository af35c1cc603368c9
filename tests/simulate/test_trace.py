import gzip
import json

import pytest

from kvatlas.simulate import trace
from kvatlas.simulate.requests import TraceError, TraceRequest
from kvatlas.simulate.trace import read_trace

LINES = [
    '{"timestamp": 500, "input_length": 600, "output_length": 5, "hash_ids": [70, 71]}',
    '{"timestamp": 2000, "input_length": 512, "output_length": 0, "hash_ids": [70]}',
]
CLEAN = "\n".join(LINES) + "\n"
EMPTY = '{"timestamp": 0, "input_length": 0, "output_length": 1, "hash_ids": []}\n'


@pytest.fixture
def read(tmp_path):
    def read(content, count=None):
        path = tmp_path / "trace"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(path, count).requests

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.strip(),
        CLEAN.upper(),
        CLEAN.replace("\n", "\r\n \r\n"),
        CLEAN.encode("utf-8-sig"),
        gzip.compress(CLEAN.encode("utf-8-sig"), mtime=0),
        "\n".join(reversed(LINES)),
        CLEAN.replace("{", '{"note": "café", ').encode("latin-1"),
        CLEAN.replace("600", '"600"').replace("512", "512.0"),
        CLEAN.replace("71", '"9f3a"').replace("70", str(1 << 70)),
        EMPTY + CLEAN,
    ],
    ids=range(11),
)
def test_variants_read_like_the_clean_file(read, content):
    assert read(content) == [TraceRequest(0, 600, 5, [0, 1]), TraceRequest(1.5, 512, 0, [0])]


def test_a_count_keeps_the_earliest_requests(read):
    assert read("\n".join(reversed(LINES)), 1) == [TraceRequest(0, 600, 5, [0, 1])]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (LINES[0][:30], "JSON"),
        (f"[{LINES[0]}]", "a line of its own"),
        (LINES[0].replace("timestamp", "time"), "missing required field `timestamp`"),
        (LINES[0].replace("600", "-1"), "input_length"),
        (LINES[0].replace("600", "2000"), "one hash id for each 512 tokens"),
        (LINES[0].replace("500", '"nan"'), "timestamp"),
        (LINES[0].replace("71", "null"), "hash_ids"),
        ('{"a":' * 100_000, "recursion"),
        ("x" * 2_000_000, "longer than"),
    ],
    ids=range(9),
)
def test_an_error_names_its_line_and_cause(read, monkeypatch, line, cause):
    monkeypatch.setattr(trace, "MAX_RECORD_LENGTH", 1 << 20)
    with pytest.raises(TraceError, match=f"line 4: .*{cause}"):
        read(f"{CLEAN}\n{line}\n")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("\n", "no requests"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (gzip.compress(CLEAN.encode())[:-12], "ended before"),
        (json.dumps([*map(json.loads, LINES)], indent=1), "line 1: .* JSON object on each line"),
        (CLEAN * 2, "more than 3 requests"),
    ],
    ids=range(5),
)
def test_a_file_that_cannot_be_used_says_why(read, monkeypatch, content, cause):
    monkeypatch.setattr(trace, "MAX_REQUESTS", 3)
    with pytest.raises(TraceError, match=cause):
        read(content)
