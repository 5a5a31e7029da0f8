"""Where standing and batch clusters keep their keys and logs."""

from __future__ import annotations

import os
from pathlib import Path

from platformdirs import user_state_path


def state_folder(section: str) -> Path:
    """A folder that only this user can enter, under HPCFLOW_STATE or the user's state directory."""
    folder = Path(os.environ.get("HPCFLOW_STATE") or user_state_path("dask-hpcflow")).absolute() / section
    folder.mkdir(0o700, parents=True, exist_ok=True)
    folder.chmod(0o700)
    return folder
