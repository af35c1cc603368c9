"""These tests check that the benchmarks import and read traces. They measure no speed."""

import json
import pkgutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import benchmarks
from benchmarks import cache, trace

ROOT = Path(__file__).parents[1]


def write_trace(path, segment_tokens):
    """Write two prompts of three segments, which share the first two."""
    fields = {"timestamp": 0, "input_length": 3 * segment_tokens, "output_length": 1}
    lines = [
        {**fields, "block_size": segment_tokens, "hash_ids": ids} for ids in ([7, 8, 9], [7, 8, 10])
    ]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def test_every_benchmark_imports():
    names = [module.name for module in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")]
    assert "benchmarks.scale.tables" in names
    code = f"import {', '.join(names)}"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("segment_tokens", [512, 16])
def test_the_prompts_of_a_trace_share_what_their_ids_share(tmp_path, segment_tokens):
    requests = trace.read_trace(write_trace(tmp_path / "trace", segment_tokens), None)
    first, second = (request.tokens() for request in requests)
    assert len(first) == len(second) == 3 * segment_tokens
    assert np.flatnonzero(first != second)[0] == 2 * segment_tokens


def test_the_cache_benchmark_passes_its_requests_to_a_subprocess(tmp_path, monkeypatch):
    requests = trace.read_trace(write_trace(tmp_path / "trace", 512), None)
    monkeypatch.chdir(ROOT)
    assert cache._measure_in_subprocess(sys.executable, "kvatlas", requests)["hits"] == 1024
