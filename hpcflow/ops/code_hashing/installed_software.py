"""Tells installed software, which counts in no key, from the user's own files."""

from __future__ import annotations

import re
import sys
from pathlib import Path

import hpcflow

_PREFIXES = {"", "/usr", "/usr/local", sys.prefix, sys.base_prefix}
_PARTS = ("bin", "etc", "include", "lib", "lib32", "lib64", "libexec", "sbin", "share", "ssl")
_FOLDERS = (*(f"{top}/{part}/" for top in _PREFIXES for part in _PARTS if top or part != "share"), "/proc/", "/sys/")
_HPCFLOW = f"{Path(hpcflow.__file__).parent}/"
_ELSEWHERE = re.compile(r"^/dev/(?!shm/)|/(site|dist)-packages/")


def is_installed(name: str) -> bool:
    """Whether an absolute path belongs to the system, to Python, to an installed package or to hpcflow.

    Not everything under /usr and /dev does: users keep data in folders such as /usr/workspace and /dev/shm.
    """
    return f"{name}/".startswith((*_FOLDERS, _HPCFLOW)) or bool(_ELSEWHERE.search(f"{name}/"))
