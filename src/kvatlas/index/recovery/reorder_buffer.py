"""Live batches that wait for those before them."""

from kvatlas.events.model import Batch

MAX_BYTES = 16 << 20


def size_of(batch: Batch) -> int:
    """Roughly, with its decoded events."""
    return 512 + 2 * len(batch.frames[-1])


class Held(dict[int, Batch]):
    """By their numbers. Beyond MAX_BYTES the older half goes, since a source can bring it."""

    _bytes = 0

    def add(self, batch: Batch) -> None:
        self[batch.seq] = batch
        self._bytes += size_of(batch)
        if self._bytes > MAX_BYTES:
            self._bytes = sum(map(size_of, self.values()))
            for seq in sorted(self)[:-1]:
                if self._bytes > MAX_BYTES // 2:
                    self._bytes -= size_of(self.pop(seq))

    def run_up_to(self, last: int) -> int:
        """Where those begin that lead up to `last` without a hole."""
        while last in self:
            last -= 1
        return last + 1
