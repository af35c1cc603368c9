"""The gateway before hybrid and vision models. Our own needs nothing; the rest need real vLLM."""

import base64
import contextlib
import json
import random
import secrets
import struct
import urllib.request
import zlib

import pytest
from anthropic import Anthropic
from openai import OpenAI

from tests.live.servers import running_gateway
from tests.support.net import kvatlas_process

WORDS = "harbour boat rope tide gull crate lantern map storm anchor net dock sail".split()  # noqa: SIM905


@contextlib.contextmanager
def gateway_before(request, kind):
    with contextlib.ExitStack() as stack:
        if kind == "ours":
            flags = "--model=tiny-hybrid", "--block-size=64", "--prefix-match-unit=16"
            url = stack.enter_context(kvatlas_process("worker", *flags))[1][0]
        elif not (url := request.config.getoption(f"--{kind}")):
            pytest.skip(f"needs a real vLLM server: --{kind}=URL")
        public, admin, _ = stack.enter_context(running_gateway(request, [url]))
        client = stack.enter_context(OpenAI(base_url=f"{public}/v1", api_key="-", max_retries=0))
        yield client, admin


def text(rng, low, high):
    return " ".join(rng.choices(WORDS, k=rng.randint(low, high)))


def chat(client, messages, salt):
    """The predicted and the reported tokens."""
    raw = client.chat.completions.with_raw_response.create(
        model=client.models.list().data[0].id,
        messages=messages,
        max_tokens=3,
        extra_body={"cache_salt": salt},
    )
    cached = raw.parse().usage.prompt_tokens_details.cached_tokens
    return int(raw.headers["x-kvatlas-predicted-tokens"]), cached


def judge(results, admin):
    wrong, hits = [pair for pair in results if pair[0] != pair[1]], sum(c > 0 for _, c in results)
    with urllib.request.urlopen(f"{admin}/metrics") as response:
        sources = [line for line in response.read().decode().split("\n") if "source=" in line]
    print(f"\n{len(results) - len(wrong)} of {len(results)} exact, {hits} hits", wrong, *sources)
    assert len(wrong) <= len(results) // 100, wrong
    assert hits > len(results) / 2


@pytest.mark.parametrize("kind", ["ours", "hybrid", "window"])
def test_conversations_that_grow_repeat_and_branch(request, kind):
    rng, run, results, seen = random.Random(0), secrets.token_hex(4), [], []
    with gateway_before(request, kind) as (client, admin):
        for _ in range(100):
            messages, salt = [], rng.choice([None, "a", "b"])
            if seen and rng.random() < 0.9:
                messages, salt = rng.choice(seen[-10:])
                messages = messages[: rng.choice([6, 6, 6, 1, 2])]
            if not messages or rng.random() < 0.7:
                messages = [*messages, {"role": "user", "content": f"{run} {text(rng, 10, 60)}"}]
            seen.append((messages, salt))
            results.append(chat(client, messages, salt))
        judge(results, admin)


def picture(rng):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    rows = zlib.compress((b"\0" + rng.randbytes(3) * 32) * 32)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 32, 32, 8, 2, 0, 0, 0))
    png = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    url = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def test_images(request):
    rng, results = random.Random(0), []
    one, two = (picture(random.Random()) for _ in range(2))  # the server may have seen others
    with gateway_before(request, "vision") as (client, admin):
        questions = [{"type": "text", "text": text(rng, 20, 40)} for _ in range(4)]
        for number in range(20):
            images = rng.choice([[one], [one], [two], [two, one]])
            messages = [{"role": "user", "content": [*images, rng.choice(questions)]}]
            results.append(chat(client, messages, "a" if number % 7 == 6 else None))
        judge(results, admin)


def test_responses_and_messages(request):
    rng, run, results = random.Random(0), secrets.token_hex(4), []
    with gateway_before(request, "hybrid") as (client, admin):
        items = []
        for turn in range(8):
            items.append({"role": "user", "content": text(rng, 20, 60)})
            raw = client.responses.with_raw_response.create(
                model="m", instructions=run, input=items, max_output_tokens=2, stream=turn % 2 == 1
            )
            answer = list(raw.parse())[-1].response if turn % 2 else raw.parse()
            predicted = int(raw.headers["x-kvatlas-predicted-tokens"])
            results.append((predicted, answer.usage.input_tokens_details.cached_tokens))
            items.append({"role": "assistant", "content": text(rng, 2, 5)})
            if turn == 4:
                call = {"call_id": "c", "name": "tide", "arguments": json.dumps({"port": "a"})}
                items.append({"type": "function_call", **call})
                items.append({"type": "function_call_output", "call_id": "c", "output": "low"})

        messages, base = [], str(client.base_url).removesuffix("/v1/")
        with Anthropic(base_url=base, api_key="-", max_retries=0) as anthropic:
            for turn in range(8):
                messages.append(
                    {"role": "user", "content": [{"type": "text", "text": text(rng, 20, 60)}]}
                )
                asked = {"model": "m", "system": f"{run}.", "messages": messages}
                raw = anthropic.messages.with_raw_response.create(
                    **asked, max_tokens=2, stream=turn % 2 == 1
                )
                usage = (list(raw.parse())[-2] if turn % 2 else raw.parse()).usage
                predicted = int(raw.headers["x-kvatlas-predicted-tokens"])
                results.append((predicted, usage.cache_read_input_tokens))
                messages.append({"role": "assistant", "content": text(rng, 2, 5)})
            assert anthropic.messages.count_tokens(**asked).input_tokens > results[-1][1]
        judge(results, admin)


def test_a_mixed_fleet(request):
    if not (urls := request.config.getoption("--worker")):
        pytest.skip("needs a real vLLM server whose model is named m: --worker=URL")
    rng, run, results, homes = random.Random(0), secrets.token_hex(4), [], {}
    with contextlib.ExitStack() as stack:
        for flags in ([], ["--trtllm-events=v1_block_key"]):
            ours = kvatlas_process("worker", "--model=tiny", "--served-model-name=m", *flags)
            urls = [*urls, stack.enter_context(ours)[1][0]]
        public, admin, _ = stack.enter_context(running_gateway(request, urls))
        prompt, lengths = [rng.randrange(200) for _ in range(900)], dict.fromkeys(range(6), 100)
        for _ in range(120):
            tenant = rng.randrange(6)
            lengths[tenant] += rng.randint(0, 30)
            body = {"model": "m", "prompt": prompt[: lengths[tenant]], "max_tokens": 2}
            sent = json.dumps({**body, "cache_salt": f"{run}-{tenant}"}).encode()
            with urllib.request.urlopen(f"{public}/v1/completions", sent) as raw:
                cached = json.load(raw)["usage"]["prompt_tokens_details"]["cached_tokens"]
            results.append((int(raw.headers["x-kvatlas-predicted-tokens"]), cached))
            assert (cached > 0) == (tenant in homes)
            assert (
                homes.setdefault(tenant, raw.headers["x-kvatlas-worker"])
                == raw.headers["x-kvatlas-worker"]
            )
        assert set(homes.values()) == set(urls)
        judge(results, admin)
