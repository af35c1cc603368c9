"""Tests of `kvatlas serve` with local workers, which run as real processes."""

import contextlib
import json
import os
import random
import re
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import urlopen

import aiohttp
import pytest
from typer.testing import CliRunner

from kvatlas.cli import app
from tests.support.models import FOLDER, with_tokenizer
from tests.support.net import kvatlas_process, until


async def fetch(url, body=None):
    async with aiohttp.request("POST" if body else "GET", url, json=body) as response:
        assert response.status == 200
        return await response.json(), response.headers


def listens(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", urlsplit(url).port)) == 0


async def wait_for_events(admin, worker_url):
    """Wait until the gateway has applied the last batch that a worker has published."""
    dump, _ = await fetch(f"{worker_url}/kv_recover")

    async def applied():
        workers, _ = await fetch(f"{admin}/workers")
        [[listener]] = [worker["listeners"] for worker in workers if worker["url"] == worker_url]
        return listener["last_seq"] == dump["TreeDump"]["last_event_id"]

    await until(applied)


async def converse(gateway, admin, models, count):
    """Send chat turns under several scopes, and return each turn's predicted and reported hit."""
    rng = random.Random(0)
    chats = {}
    pairs = []
    for _ in range(count):
        model = rng.choice(models)
        salt = rng.choice([None, "a", "b"])
        messages = chats.setdefault(
            (model, salt), [{"role": "system", "content": "Be brief. " * 6}]
        )
        del messages[rng.choice([1, 3, 5, 5]) :]
        messages.append({"role": "user", "content": f"Question {rng.random()}?"})
        body = {"model": model, "cache_salt": salt, "messages": messages, "max_tokens": 20}
        answer, headers = await fetch(f"{gateway}/v1/chat/completions", {**body, "seed": 0})
        messages.append(answer["choices"][0]["message"])
        cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
        pairs.append((int(headers["x-kvatlas-predicted-tokens"]), cached))
        await wait_for_events(admin, headers["x-kvatlas-worker"])
    return pairs


async def test_predictions_equal_what_the_default_workers_report():
    with kvatlas_process("serve", "--model", "tiny", "--admin-port", "0") as (_, [url, admin], log):
        assert [worker["up"] for worker in (await fetch(f"{admin}/workers"))[0]] == [True, True]
        predicted, cached = zip(*await converse(url, admin, ["tiny"], 40), strict=True)
        assert predicted == cached
        assert sum(map(bool, cached)) == 37
        assert "WARNING" not in log.read_text()


async def test_predictions_hold_with_adapters_eviction_and_hits_within_blocks(tmp_path):
    flags = ["--model", with_tokenizer("llama", tmp_path), "--served-model-name", "m"]
    flags += ["--block-size=32", "--prefix-match-unit=4", "--num-gpu-blocks-override=24"]
    with (
        kvatlas_process("worker", *flags, f"--lora-modules=sql={FOLDER / 'llama-lora'}") as worker,
        kvatlas_process("serve", "--worker", worker[1][0], "--admin-port", "0") as (
            _,
            [url, admin],
            _,
        ),
    ):
        predicted, cached = zip(*await converse(url, admin, ["m", "sql"], 40), strict=True)
    assert predicted == cached
    assert cached.count(0) > 6
    assert sum(hit % 32 > 0 for hit in cached) > 5


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
async def test_the_workers_end_however_the_gateway_does(how):
    flags = "--model", "tiny-hybrid", "--local-workers", "1", "--admin-port", "0"
    with kvatlas_process("serve", *flags) as (process, [_, admin], log):
        [worker], _ = await fetch(f"{admin}/workers")
        assert listens(worker["url"])
        process.send_signal(how)
        await until(lambda: process.poll() is not None and not listens(worker["url"]))
        assert "Traceback" not in log.read_text()


def test_the_gateway_ends_with_its_last_worker():
    flags = "--model", "tiny", "--local-workers", "1", "--admin-port", "0"
    with kvatlas_process("serve", *flags) as (process, _, log):
        status = re.compile(rf"^PPid:\s+{process.pid}$", re.M)
        for entry in Path("/proc").glob("[0-9]*/status"):
            with contextlib.suppress(OSError):
                if status.search(entry.read_text()):
                    os.kill(int(entry.parent.name), signal.SIGKILL)
        assert process.wait(10) == 1
        assert "worker 1 ended with status -9" in log.read_text()


def test_the_printed_curl_line_is_a_request_that_works(tmp_path):
    model = with_tokenizer("qwen2", tmp_path).rename(tmp_path / "it's $HOME")
    command = [sys.executable, "-m", "kvatlas", "serve", "--port=0", "--admin-port=0"]
    with subprocess.Popen([*command, f"--model={model}"], stdout=subprocess.PIPE, text=True) as run:
        try:
            _, _, url, *_, data = shlex.split(next(x for x in run.stdout if x.startswith("curl ")))
            with urlopen(url, data.encode()) as response:
                assert json.load(response)["model"] == str(model)
        finally:
            run.terminate()


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ("serve --model ./missing", "no such folder on this machine. --model tiny needs no"),
        ("worker --model ~nobody-at-all/m", "no such folder"),
        ("worker --model tiny --max-model-len 40000", "beyond the model's 32768"),
        ("worker --model tiny --max-model-len 99 --num-gpu-blocks-override 2", "the 32 tokens"),
        ("worker --model tiny --kv-cache-memory-bytes 9", "no room for one block"),
        ("worker --model tiny --lora-modules a=./missing", "cannot load the adapter ./missing"),
    ],
)
def test_what_cannot_start_says_why(arguments, says):
    result = CliRunner().invoke(app, arguments.split())
    assert result.exit_code == 1
    assert says in result.output


def test_a_model_that_cannot_be_downloaded_says_so(tmp_path):
    offline = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    command = [sys.executable, "-m", "kvatlas", "serve"]
    result = subprocess.run(command, env=offline, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert "config.json cannot be downloaded from Hugging Face" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("flag", "header"),
    [("--remote-prefill", "x-kvatlas-prefill-worker"), ("--pull", "x-kvatlas-pulled-from")],
)
async def test_a_transfer_flag_sets_the_local_workers_up_for_it(flag, header):
    body = {"prompt": "a harbour " * 10, "max_tokens": 2, "temperature": 0}
    with kvatlas_process("serve", "--model=tiny", "--admin-port=0", flag, "ALWAYS") as (_, urls, _):
        gateway, admin = urls
        first, headers = await fetch(f"{gateway}/v1/completions", body)
        await wait_for_events(admin, headers["x-kvatlas-worker"])
        second, headers = await fetch(f"{gateway}/v1/completions", body)
    assert headers[header] != headers["x-kvatlas-worker"]
    assert second["choices"] == first["choices"]
