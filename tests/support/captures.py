"""These helpers read the recorded traffic of real engines, which tests/data/README.md describes."""

import base64
import gzip
import json
from typing import NamedTuple

from kvatlas import Media, Prompt
from tests.support.wire import DATA, scope

# These are the ids and offsets of the images in each request of the capture `image`, as vLLM's
# render route gives them.
RED = "c839c35b4fddec62968eeae0113a089888b6e1e6f1d96eea7d87b18806780616"
BLUE = "e6c6016c43db1b7dee20150d024d07d225e131d038b3eb59845c0fb4173f47c6"
IMAGE_TOKENS = 67
IMAGES = [[(RED, 3)]] * 2 + [[(BLUE, 3)], [(RED, 3)], [(RED, 49), (BLUE, 116)]]
IMAGES += [[("client-id-1", 3)]] * 2


class RecordedRequest(NamedTuple):
    """This is a recorded request, with the cached tokens that the engine reported for it."""

    prompt: Prompt
    cached: int
    line: dict


def lines_of(name):
    text = gzip.decompress((DATA / f"{name}.jsonl.gz").read_bytes())
    return [json.loads(line) for line in text.splitlines()]


def frames_of(line):
    return [base64.b64decode(frame) for frame in line["frames"]]


def vllm_capture(name):
    """Return a capture's block size, and its messages and requests in the recorded order."""
    meta, *lines = lines_of(f"vllm/{name}")
    steps = []
    images = iter(IMAGES)
    for line in lines:
        if line["kind"] == "frames":
            steps.append(frames_of(line))
            continue
        cached = line.get("metric_hits", line.get("cached_tokens"))
        if cached is None:
            continue
        model = line["body"].get("model", "m")
        owner = scope(adapter=None if model == "m" else model, salt=line["body"].get("cache_salt"))
        if name == "image":
            media = [Media(image, offset, IMAGE_TOKENS) for image, offset in next(images)]
        else:
            media = [Media(*fields) for fields in line.get("media", ())]
        steps.append(RecordedRequest(Prompt(line["prompt_token_ids"], owner, media), cached, line))
    return meta["block_size"], steps
