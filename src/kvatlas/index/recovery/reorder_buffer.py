"""A `ReorderBuffer` keeps live batches until the batches before them have been recovered."""

from kvatlas.events.model import Batch

MAX_BYTES = 16 << 20


def estimated_bytes(batch: Batch) -> int:
    """Estimate the memory that a batch takes, including its decoded events."""
    return 512 + 2 * len(batch.frames[-1])


class ReorderBuffer(dict[int, Batch]):
    """This maps sequence numbers to the live batches that cannot be applied yet.

    Beyond MAX_BYTES the older half is dropped, since a recovery source can supply it again.
    """

    _bytes = 0
    """This is an upper bound, since it is not lowered when a caller pops a batch."""

    def add(self, batch: Batch) -> None:
        self[batch.seq] = batch
        self._bytes += estimated_bytes(batch)
        if self._bytes > MAX_BYTES:
            self._bytes = sum(map(estimated_bytes, self.values()))
            for seq in sorted(self)[:-1]:
                if self._bytes > MAX_BYTES // 2:
                    self._bytes -= estimated_bytes(self.pop(seq))

    def start_of_run(self, last: int) -> int:
        """Return where the consecutive batches that end at `last` begin, or else `last + 1`."""
        while last in self:
            last -= 1
        return last + 1
