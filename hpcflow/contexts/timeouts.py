"""How long hpcflow waits for a cluster. Dask's configuration changes each, under `hpcflow.timeouts`."""

import dask
from dask.utils import parse_timedelta

DEFAULTS = {
    "notice": "10s",  # until a worker, a link or the scheduler that does not answer is named
    "silence": "60s",  # until it is given up
    "handshake": "2m",  # for a worker to import what a run needs, and to find its store
    "no-workers": "25s",  # for a worker to come, when the work has none and nothing is known to be starting one
    "first-worker": "10m",  # the same, on a scheduler that has never had a worker
}


def timeout(name: str) -> float:
    """In seconds."""
    return float(parse_timedelta(dask.config.get(f"hpcflow.timeouts.{name}", DEFAULTS[name])))
