"""Compares the speed of the worker's engine with transformers: one sequence, one core, float32."""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

PROMPT_TOKENS = 512
DECODE_TOKENS = 64

Generate = Callable[[list[int]], Iterator[int]]
"""Takes a prompt, and yields each greedy token as soon as it has been computed."""


def _load_kvatlas(model: str) -> Generate:
    from kvatlas import Prompt, Scope
    from kvatlas.worker.engine import EngineSequence
    from kvatlas.worker.loader import load_model
    from kvatlas.worker.sampling import Sampler, SamplingParams
    from kvatlas.worker.settings import WorkerSettings

    engine = load_model(WorkerSettings(model=model)).engine

    def generate(tokens: list[int]) -> Iterator[int]:
        sampler = Sampler(SamplingParams(max_tokens=DECODE_TOKENS + 1, temperature=0), tokens)
        sequence = EngineSequence(prompt=Prompt(tokens, Scope(model, None, None)), sampler=sampler)
        engine.add(sequence)
        while engine.busy:
            engine.step()
            if sequence.generated:
                yield sequence.tokens[-1]

    return generate


def _load_transformers(model: str) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_grad_enabled(False)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def generate(tokens: list[int]) -> Iterator[int]:
        past = None
        for _ in range(DECODE_TOKENS + 1):
            output = network(torch.tensor([tokens]), past_key_values=past, logits_to_keep=1)
            past = output.past_key_values
            tokens = [int(output.logits[0, -1].argmax())]
            yield tokens[0]

    return generate


IMPLEMENTATIONS = {"kvatlas": _load_kvatlas, "transformers": _load_transformers}


def _measure(generate: Generate) -> dict[str, object]:
    """Return the tokens per second of prefill and decode, and the generated tokens."""
    rng = random.Random(0)
    for _ in range(2):  # The first run only warms up.
        answer = generate([rng.randrange(1000, 40_000) for _ in range(PROMPT_TOKENS)])
        began = time.perf_counter()
        first = next(answer)
        prefilled = time.perf_counter()
        tokens = [first, *answer]
        decode = DECODE_TOKENS / (time.perf_counter() - prefilled)
    return {"Prefill": PROMPT_TOKENS / (prefilled - began), "Decode": decode, "tokens": tokens}


def _measure_in_subprocess(python: str, side: str) -> dict:
    command = [python, "-m", "benchmarks.worker", *sys.argv[1:], "--side", side]
    one_core = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    result = subprocess.run(command, env=one_core, capture_output=True, text=True, check=False)
    if result.returncode:
        sys.exit(f"{side} failed: {result.stderr.strip()}")
    return json.loads(result.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.worker", description=__doc__)
    add = parser.add_argument
    add("--torch-python", required=True, help="a Python that has torch and transformers")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add(
        "--rounds",
        type=int,
        default=5,
        help="how often each of the two is measured, in turn (default: 5)",
    )
    add("--side", choices=IMPLEMENTATIONS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        print(json.dumps(_measure(IMPLEMENTATIONS[args.side](args.model))))
        return
    rounds = [
        (
            _measure_in_subprocess(sys.executable, "kvatlas"),
            _measure_in_subprocess(args.torch_python, "transformers"),
        )
        for _ in range(max(args.rounds, 1))
    ]
    if any(worker["tokens"] != peer["tokens"] for worker, peer in rounds):
        sys.exit("kvatlas and transformers generated different tokens")
    print("| Tokens per second | kvatlas (range) | transformers | Ratio |\n|---|---|---|---|")
    for phase in ("Prefill", "Decode"):
        worker_rates = [worker[phase] for worker, _ in rounds]
        peer_rates = [peer[phase] for _, peer in rounds]
        ratio = statistics.median(a / b for a, b in zip(worker_rates, peer_rates, strict=True))
        print(
            f"| {phase} | {statistics.median(worker_rates):.1f} "
            f"({min(worker_rates):.1f}-{max(worker_rates):.1f}) "
            f"| {statistics.median(peer_rates):.1f} | {ratio:.2f}x |"
        )
    print("\nBoth generated the same tokens.")


if __name__ == "__main__":
    main()
