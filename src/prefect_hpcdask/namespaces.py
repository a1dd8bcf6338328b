"""Tells whether two processes, perhaps on different machines, share a Linux namespace."""

import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Literal


def namespace_id(kind: Literal["pid", "net"]) -> str:
    """Equal for two processes only if a process id, or loopback, means the same to both."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        parts.append(os.readlink(f"/proc/self/ns/{kind}"))
    return " ".join(parts)
