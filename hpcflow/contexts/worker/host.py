"""Telling whether two processes run on the same host, as the same user."""

from __future__ import annotations

import os
import socket
import sys
from functools import cache
from pathlib import Path


@cache
def process_space() -> str:
    """A text that is the same in two processes if each can inspect and signal the other by its process id."""
    if sys.platform != "linux":
        return f"{socket.gethostname()} {os.getuid()}"
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {Path('/proc/self/ns/pid').readlink()} {os.getuid()}"
