"""The worker's engine beside transformers: one sequence, on one core, in float32."""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

PROMPT, ANSWER = 512, 64

Generate = Callable[[list[int]], Iterator[int]]


def _kvatlas(model: str) -> Generate:
    from kvatlas import Prompt, Scope
    from kvatlas.worker.engine import Sequence
    from kvatlas.worker.sampling import Sampler, Sampling
    from kvatlas.worker.served import load
    from kvatlas.worker.settings import WorkerSettings

    engine = load(WorkerSettings(model=model)).engine

    def generate(tokens: list[int]) -> Iterator[int]:
        sampler = Sampler(Sampling(max_tokens=ANSWER + 1, temperature=0), tokens)
        sequence = Sequence(prompt=Prompt(tokens, Scope(model, None, None)), sampler=sampler)
        engine.add(sequence)
        while engine.busy:
            engine.step()
            if sequence.generated:
                yield sequence.tokens[-1]

    return generate


def _transformers(model: str) -> Generate:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_grad_enabled(False)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def generate(tokens: list[int]) -> Iterator[int]:
        past = None
        for _ in range(ANSWER + 1):
            output = network(torch.tensor([tokens]), past_key_values=past, logits_to_keep=1)
            past, tokens = output.past_key_values, [int(output.logits[0, -1].argmax())]
            yield tokens[0]

    return generate


SIDES = {"kvatlas": _kvatlas, "transformers": _transformers}


def _measure(generate: Generate) -> dict[str, object]:
    rng = random.Random(0)
    for _ in range(2):  # the first warms up
        answer = generate([rng.randrange(1000, 40_000) for _ in range(PROMPT)])
        began, first, prefilled = time.perf_counter(), next(answer), time.perf_counter()
        tokens = [first, *answer]
        decode = ANSWER / (time.perf_counter() - prefilled)
    return {"Prefill": PROMPT / (prefilled - began), "Decode": decode, "tokens": tokens}


def _run(python: str, side: str) -> dict:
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
    add("--rounds", type=int, default=5, help="in which the two take turns (default: 5)")
    add("--side", choices=SIDES, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        print(json.dumps(_measure(SIDES[args.side](args.model))))
        return
    rounds = [
        (_run(sys.executable, "kvatlas"), _run(args.torch_python, "transformers"))
        for _ in range(max(args.rounds, 1))
    ]
    if any(ours["tokens"] != theirs["tokens"] for ours, theirs in rounds):
        sys.exit("the two generated different tokens")
    print("| Tokens per second | kvatlas (range) | transformers | Ratio |\n|---|---|---|---|")
    for phase in ("Prefill", "Decode"):
        ours, theirs = ([side[phase] for side in sides] for sides in zip(*rounds, strict=True))
        ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
        print(
            f"| {phase} | {statistics.median(ours):.1f} ({min(ours):.1f}-{max(ours):.1f}) "
            f"| {statistics.median(theirs):.1f} | {ratio:.2f}x |"
        )
    print("\nBoth generated the same tokens.")


if __name__ == "__main__":
    main()
