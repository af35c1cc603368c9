"""Runs the targets under libFuzzer. `make fuzz` first builds the core with ASan and UBSan."""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["kvatlas"]):
    from tests.fuzz import targets

corpus = Path(sys.argv[1])
corpus.mkdir(parents=True, exist_ok=True)
for number, seed in enumerate(targets.seeds()):
    (corpus / f"seed-{number}").write_bytes(seed)
atheris.Setup(sys.argv, targets.run)
atheris.Fuzz()
