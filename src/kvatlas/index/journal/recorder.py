"""What the filer has done, as a journal keeps it: hashed, so without tokens or scope."""

from array import array

from msgspec.structs import replace

from kvatlas._native import Chain, Table
from kvatlas.events.model import Hashed, Run, Stored
from kvatlas.index.layout import PLAIN, Layout
from kvatlas.keys.dynamo import extra_id


class Recorder:
    def __init__(self, table: Table, layout: Layout, root: int) -> None:
        self.events: list[Hashed] = []
        self._table, self._layout, self._root = table, layout, root

    def chained(self, event: Stored, chain: Chain, seed: int, adapter: int) -> None:
        run = self._run(event)
        run.labels, run.hashes = event.labels[: 8 * len(chain)], chain.hashes()
        self._anchor(run, event.parent, int.from_bytes(chain.keys()[:8], "little"), seed, adapter)
        if event.scope.adapter is not None and event.scope.adapter.engine_id:
            run.loaded_as = [event.scope.adapter.engine_id]
        run.extras = [(block, extra_id(identity)) for block, identity in event.media]

    def copied(self, event: Stored, holder: int, labels: bytes) -> None:
        if not labels:
            self.events.append(self._run(event))  # that the group exists matters too
        runs, previous = list[tuple[Run, list[int], list[int]]](), None
        for label in array("Q", labels):
            found = self._table.describe(holder, label)
            assert found is not None
            parent, block_hash, key, seed, adapter = found
            if previous is None or parent != previous:
                self._anchor(run := self._run(event), parent, key, seed, adapter)
                runs.append((run, [], []))
            runs[-1][1].append(previous := label)
            runs[-1][2].append(block_hash)
        for run, *columns in runs:
            run.labels, run.hashes = (array("Q", column).tobytes() for column in columns)

    def loose(self, event: Stored, labels: bytes, tails: bytes) -> None:
        self.events.append(replace(self._run(event), labels=labels, hashes=tails, loose=True))

    def _anchor(self, run: Run, parent: int | None, key: int, seed: int, adapter: int) -> None:
        run.parent, run.salt_seed, run.adapter = parent, seed, adapter
        run.key = None if parent is None else key ^ self._root
        self.events.append(run)

    def _run(self, event: Stored) -> Run:
        geometry, layers = self._layout.geometry, self._layout.groups.get(event.group, PLAIN)
        run = Run(b"", b"", None, event.tier, layers, geometry.block_size, geometry.bigram)
        run.lookahead, run.lasting = geometry.lookahead, self._layout.chunk_of(event)
        return run
