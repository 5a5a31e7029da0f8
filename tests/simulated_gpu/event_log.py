"""What the simulated cards of all processes did, in the file that `SIMULATED_GPU_LOG` names."""

import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

_noted = set()


class Entry(NamedTuple):
    """`caller` is the innermost module of the product that was running."""

    event: str
    card: str
    caller: str
    detail: str


def note(event, card, detail=""):
    """Each process notes an entry once."""
    frame = sys._getframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("hpcflow."):
        frame = frame.f_back
    entry = Entry(event, card, frame.f_globals["__name__"] if frame else "", detail)
    if (path := os.environ.get("SIMULATED_GPU_LOG")) and (path, entry) not in _noted:
        _noted.add((path, entry))
        with Path(path).open("a") as file:
            file.write(json.dumps(entry) + "\n")


def read(path):
    return [Entry(*json.loads(line)) for line in path.read_text().splitlines()] if path.exists() else []


def faults(path):
    """What CUDA leaves undefined, at places where it reports no error."""
    return [entry for entry in read(path) if entry.event == "fault"]
