"""Measure the gateway and the index with large fleets of mock workers, and check every answer."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.isolation import isolate
from benchmarks.mock_fleet import DEFAULT_TOKENIZER
from benchmarks.processes import raise_file_limit
from benchmarks.scale import gateway, idle, query, tables
from benchmarks.scale.rows import Rows, Settings
from benchmarks.server import WrongAnswerError
from kvatlas.tokenization.tokenizer import load_tokenizer

_CASES: dict[str, Callable[[Settings], Rows]] = {
    "fleet-size": gateway.fleet_size,
    "idle": idle.idle_gateway,
    "small-chats": gateway.small_chats,
    "open-streams": gateway.open_streams,
    "stream-memory": gateway.stream_memory,
    "processes": gateway.processes,
    "burst": gateway.burst,
    "admin-pages": idle.admin_pages,
    "query": query.plain_fleets,
    "query-shapes": query.other_fleets,
    "ingest": tables.ingest,
    "memory": tables.memory,
    "pauses": tables.pauses,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    add = parser.add_argument
    add("--peers", type=Path, required=True, help="the folder that has smg")
    add("--dynamo-python", required=True, help="a Python that has Dynamo installed")
    add("--only", action="append", choices=_CASES, help="run only this case; may be repeated")
    add("--rounds", type=int, default=5, help="rounds of each measure (default: 5)")
    add("--no-isolation", action="store_true", help="let Dynamo listen on every interface")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be 1 or more")
    load_tokenizer(DEFAULT_TOKENIZER)  # The download needs the network, which isolation removes.
    os.environ["HF_HUB_OFFLINE"] = "1"
    if not args.no_isolation:
        isolate()
    raise_file_limit()
    settings = Settings(args.peers / "smg", args.dynamo_python, args.rounds)
    print("| Measure, by CPU time | Median (range) |\n|---|---|")
    try:
        for name in args.only or _CASES:
            for wording, figure in _CASES[name](settings):
                print(f"| {wording} | {figure} |", flush=True)
    except (WrongAnswerError, OSError) as error:
        sys.exit(str(error))
    print("\nEvery answer was right.")


if __name__ == "__main__":
    main()
