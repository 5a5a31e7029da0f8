"""How long hpcflow waits for a cluster. Dask's configuration changes each, under `hpcflow.timeouts`."""

import dask
from dask.utils import parse_timedelta

DEFAULTS = {
    "notice": "10s",  # A worker, link or scheduler that is silent for this long is reported.
    "silence": "60s",  # After this long it is given up.
    "handshake": "2m",  # A worker has this long to import what a run needs, and to find its store.
    "no-workers": "25s",  # Work waits this long for a worker, when nothing is known to be starting one.
    "first-worker": "10m",  # The same, on a scheduler that has never had a worker.
}


def timeout(name: str) -> float:
    """The timeout of that name, in seconds."""
    return float(parse_timedelta(dask.config.get(f"hpcflow.timeouts.{name}", DEFAULTS[name])))
