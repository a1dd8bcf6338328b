"""Tells a worker how close it is to the flow: the same process, the same loopback, or neither."""

import os
import socket
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

# Process ids repeat between containers; this does not.
_INTERPRETER = uuid.uuid4().hex


@dataclass(frozen=True)
class Whereabouts:
    process: str
    loopback: str

    @classmethod
    def here(cls) -> "Whereabouts":
        loopback = [socket.gethostname()]
        with suppress(OSError):
            loopback.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
            loopback.append(os.readlink("/proc/self/ns/net"))
        return cls(process=f"{_INTERPRETER}-{os.getpid()}", loopback=" ".join(loopback))

    def is_this_process(self) -> bool:
        return self.process == self.here().process

    def shares_loopback(self) -> bool:
        return self.loopback == self.here().loopback
