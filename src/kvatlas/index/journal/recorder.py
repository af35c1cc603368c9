"""`JournalRecorder` turns the stores that the index applies into runs for a journal.

A run has block hashes in place of tokens and scope, so a journal holds no prompt and no salt.
"""

from array import array

from kvatlas._native import Chain, Table
from kvatlas.events.model import Hashed, Run, Stored
from kvatlas.index.cache_layout import DEFAULT_LAYERS, CacheLayout
from kvatlas.keys.dynamo import extra_id


class JournalRecorder:
    """This collects the hashed events of one batch, while `EventApplier` applies that batch."""

    def __init__(self, table: Table, layout: CacheLayout, model_root: int) -> None:
        self.events: list[Hashed] = []
        self._table = table
        self._layout = layout
        self._model_root = model_root

    def stored_by_tokens(self, event: Stored, chain: Chain, seed: int, adapter: int) -> None:
        """Record a store whose keys were computed from its tokens."""
        first_key = int.from_bytes(chain.keys()[:8], "little")
        run = self._add_keyed_run(event, event.parent, first_key, seed, adapter)
        run.labels = event.labels[: 8 * len(chain)]
        run.hashes = chain.hashes()
        if event.scope.adapter is not None and event.scope.adapter.engine_id:
            run.loaded_as = [event.scope.adapter.engine_id]
        run.extras = [(block, extra_id(identity)) for block, identity in event.media]

    def stored_by_label(self, event: Stored, holder: int, labels: bytes) -> None:
        """Record blocks that took their keys from another holder, with a run for each sequence."""
        if not labels:
            self._add_run(event)  # Even an empty run tells a reader that the group exists.
        runs: list[tuple[Run, array[int], array[int]]] = []
        previous = None
        for label in array("Q", labels):
            description = self._table.describe(holder, label)
            assert description is not None
            parent, block_hash, key, seed, adapter = description
            if previous is None or parent != previous:
                run = self._add_keyed_run(event, parent, key, seed, adapter)
                run_labels = array("Q")
                run_hashes = array("Q")
                runs.append((run, run_labels, run_hashes))
            run_labels.append(label)
            run_hashes.append(block_hash)
            previous = label
        for run, run_labels, run_hashes in runs:
            run.labels = run_labels.tobytes()
            run.hashes = run_hashes.tobytes()

    def stored_label_only(self, event: Stored, labels: bytes, tail_hashes: bytes) -> None:
        """Record blocks that have no key, with the hashes of their last tokens."""
        run = self._add_run(event)
        run.labels = labels
        run.hashes = tail_hashes
        run.loose = True

    def _add_keyed_run(
        self, event: Stored, parent: int | None, first_key: int, seed: int, adapter: int
    ) -> Run:
        run = self._add_run(event)
        run.parent = parent
        run.salt_seed = seed
        run.adapter = adapter
        if parent is not None:
            run.key = first_key ^ self._model_root
        return run

    def _add_run(self, event: Stored) -> Run:
        """Add a run without blocks, which has the tier, group and block spec of a store."""
        block_spec = self._layout.block_spec
        run = Run(
            labels=b"",
            hashes=b"",
            parent=None,
            tier=event.tier,
            layers=self._layout.groups.get(event.group, DEFAULT_LAYERS),
            block_size=block_spec.block_size,
            bigram=block_spec.bigram,
            lookahead=block_spec.lookahead,
            lasting=self._layout.chunk_blocks_of(event),
        )
        self.events.append(run)
        return run
