"""Recorded traffic of real engines; tests/data/README.md describes it."""

import base64
import gzip
import json
from typing import NamedTuple

from kvatlas import Media, Prompt
from tests.support.wire import DATA, scope

# The ids and places of the images in that capture, as vLLM's render route gives them.
RED = "c839c35b4fddec62968eeae0113a089888b6e1e6f1d96eea7d87b18806780616"
BLUE = "e6c6016c43db1b7dee20150d024d07d225e131d038b3eb59845c0fb4173f47c6"
IMAGES = [[(RED, 3)]] * 2 + [[(BLUE, 3)], [(RED, 3)], [(RED, 49), (BLUE, 116)]]
IMAGES += [[("client-id-1", 3)]] * 2


class Asked(NamedTuple):
    prompt: Prompt
    cached: int
    line: dict


def lines_of(name):
    text = gzip.decompress((DATA / f"{name}.jsonl.gz").read_bytes())
    return [json.loads(line) for line in text.splitlines()]


def frames_of(line):
    return [base64.b64decode(frame) for frame in line["frames"]]


def vllm_capture(name):
    """Its block size, and its messages and requests in order."""
    meta, *lines = lines_of(f"vllm/{name}")
    steps, images = [], iter(IMAGES)
    for line in lines:
        if line["kind"] == "frames":
            steps.append(frames_of(line))
        elif (cached := line.get("metric_hits", line.get("cached_tokens"))) is not None:
            model, salt = line["body"].get("model", "m"), line["body"].get("cache_salt")
            owner = scope(adapter=None if model == "m" else model, salt=salt)
            media = (
                [(*one, 67) for one in next(images)] if name == "image" else line.get("media", ())
            )
            prompt = Prompt(line["prompt_token_ids"], owner, [Media(*one) for one in media])
            steps.append(Asked(prompt, cached, line))
    return meta["block_size"], steps
