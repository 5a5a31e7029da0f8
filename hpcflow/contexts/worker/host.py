"""A worker's host: giving one task more cores than its worker has, and telling which processes share the host."""

from __future__ import annotations

import os
import socket
import sys
from functools import cache
from pathlib import Path


@cache
def process_space() -> str:
    """The same in two processes if each can look at the other, and signal it, by its process id."""
    if sys.platform != "linux":
        return f"{socket.gethostname()} {os.getuid()}"
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {Path('/proc/self/ns/pid').readlink()} {os.getuid()}"
