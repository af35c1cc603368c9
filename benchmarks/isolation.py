"""Runs a benchmark in a network namespace that has only the loopback interface.

Dynamo's indexer listens on every interface, and would otherwise be reachable from the network.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

_IN_NAMESPACE_VARIABLE = "KVATLAS_BENCHMARK_ISOLATED"
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 0x1


def isolate() -> None:
    """Restart this program in a new network namespace. Once inside, bring loopback up."""
    if os.environ.get(_IN_NAMESPACE_VARIABLE):
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
        return
    unshare = ["unshare", "--net"]
    if os.geteuid() != 0:
        unshare.append("--map-root-user")
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], check=False).returncode:
        sys.exit(
            "Dynamo's indexer listens on every interface, and `unshare --net` is not available "
            "to contain it. Run as root, or pass --no-isolation to let it listen there."
        )
    os.execvpe("unshare", [*unshare, *sys.orig_argv], {**os.environ, _IN_NAMESPACE_VARIABLE: "1"})
