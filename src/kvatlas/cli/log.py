"""The servers' log, which never makes a request wait."""

import atexit
import contextlib
import logging
import logging.handlers
import os
import queue
import sys
import threading

_MAX_WAITING_LINES = 10_000
_FLUSH_SECONDS = 1.0


class _DroppingHandler(logging.handlers.QueueHandler):
    def enqueue(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(queue.Full):
            self.queue.put_nowait(record)


def log_to_stderr(level: str) -> None:
    """Write the log from a thread, and drop lines while nobody reads standard error.

    The thread writes to the descriptor itself, because a thread that is stuck in `sys.stderr` holds
    a lock which the interpreter needs in order to exit.
    """
    logging.getLogger("kvatlas").setLevel(level)
    if logging.root.handlers:
        return
    records = queue.Queue[logging.LogRecord | None](_MAX_WAITING_LINES)
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s",
        level=logging.WARNING,
        handlers=[_DroppingHandler(records)],
    )

    def write_all() -> None:
        while (record := records.get()) is not None:
            with contextlib.suppress(OSError):
                os.write(sys.stderr.fileno(), f"{record.msg}\n".encode(errors="backslashreplace"))

    def flush() -> None:
        with contextlib.suppress(queue.Full):
            records.put(None, timeout=_FLUSH_SECONDS)
        writer.join(_FLUSH_SECONDS)

    writer = threading.Thread(target=write_all, name="log", daemon=True)
    writer.start()
    atexit.register(flush)
