"""A cluster that hpcflow did not start."""

import logging
from contextlib import contextmanager

import dask
import distributed


@contextmanager
def plain_cluster(workers=2, config=None, **options):
    """Dask as anyone starts it, in this process, checking its own state at every step."""
    checks = {"distributed.scheduler.validate": True, "distributed.worker.validate": True}
    options = {"threads_per_worker": 1, "dashboard_address": "127.0.0.1:0", "host": "127.0.0.1"} | options
    with (
        dask.config.set(checks | {"distributed.worker.profile.enabled": False} | (config or {})),
        distributed.LocalCluster(
            n_workers=workers,
            processes=False,
            protocol="tcp",
            silence_logs=logging.CRITICAL,
            scheduler_kwargs={"dashboard": False},
            **options,
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
        client.as_current(),
    ):
        yield client
        scheduler = cluster.scheduler
        client.sync(_validate, scheduler)


async def _validate(scheduler):
    scheduler.validate_state()
    assert not [event for _, event in scheduler.get_events("transitions")]
    assert not scheduler.get_events("invalid-worker-transition")


def where(*_):
    return distributed.get_worker().address
