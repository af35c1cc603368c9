"""Dynamo's indexer listens on every interface, so the benchmark runs where there is only one."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

_MARK = "KVATLAS_BENCHMARK_ISOLATED"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 0x1


def isolate() -> None:
    """Start this program again in a new network namespace, and there bring loopback up."""
    if os.environ.get(_MARK):
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        return
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], check=False).returncode:
        sys.exit(
            "Dynamo's indexer listens on every interface, and `unshare --net` is not available "
            "to contain it. Run as root, or accept that with --no-isolation."
        )
    os.execvpe("unshare", [*unshare, *sys.orig_argv], {**os.environ, _MARK: "1"})
