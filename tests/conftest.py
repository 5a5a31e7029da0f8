import functools
import os
import time
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import dask
import distributed
import pytest
from hypothesis import settings

from hpcflow.errors import DeviceError
from hpcflow.kernel import get_device
from tests.simulated_gpu import event_log

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent
os.environ.setdefault("HPCFLOW_CACHE", str(ROOT / ".kernel_cache"))
EVENT_LOG = os.environ.get("SIMULATED_GPU_LOG")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "cli"), os.environ.get("PYTHONPATH")]))


@functools.cache
def has_gpu():
    try:
        return bool(get_device("gpu"))
    except DeviceError:
        return False


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not EVENT_LOG and not has_gpu():
        pytest.skip("needs a CUDA device; `make test` runs these again on a simulated one")
    if item.get_closest_marker("simulated") and not EVENT_LOG:
        pytest.skip("needs the simulated GPU")
    if item.get_closest_marker("hardware") and EVENT_LOG:
        pytest.skip("needs a real card")


def pytest_terminal_summary(terminalreporter):
    compiled = (
        [entry.detail.split() for entry in event_log.read(Path(EVENT_LOG)) if entry.event == "compile"]
        if EVENT_LOG
        else []
    )
    if compiled:
        terminalreporter.section("kernels compiled by NVRTC for sm_90: most registers, and bytes spilled")
    for name, usages in groupby(sorted(compiled), key=itemgetter(0)):
        registers, spilled = (max(map(int, column)) for column in list(zip(*usages, strict=True))[1:])
        terminalreporter.line(f"{name.removeprefix('hpcflow_'):32} {registers:4} {spilled:6}")


@pytest.fixture(scope="session")
def shared():
    if "HPCFLOW_SHARED" not in os.environ:
        pytest.skip("HPCFLOW_SHARED does not name the folder of reference files")
    return Path(os.environ["HPCFLOW_SHARED"])


@pytest.fixture(scope="session", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """Each back end. Run a job on it with `run_inline(job, device)`."""
    return get_device(request.param)


@pytest.fixture(autouse=True)
def _scheduler_follows_the_default_client():
    """Clients restore Dask's setting as they close, which goes wrong when fixtures' lives do not nest."""
    try:
        distributed.default_client()
        scheduler = "dask.distributed"
    except ValueError:
        scheduler = None
    dask.config.set(scheduler=scheduler)


def standing(device):
    """A cluster that is nobody's default, so that only tests which ask for it run there."""
    from hpcflow.cluster import local_cluster

    client = local_cluster(workers=2, device=device, dashboard=False)
    distributed.client._del_global_client(client)
    yield client
    client.close()


@pytest.fixture(scope="session")
def two_workers():
    """Tests must leave it as they found it."""
    yield from standing("cpu")


@pytest.fixture(scope="session")
def two_gpu_workers():
    """On one card, if there is only one."""
    yield from standing("gpu")


@pytest.fixture
def client(two_workers):
    """The session's cluster, as the current client: jobs that the test calls run there."""
    with two_workers.as_current():
        yield two_workers


@pytest.fixture
def eventually():
    """Waits for a condition that other processes bring about."""

    def wait(condition, seconds=20):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "the condition never held"
            time.sleep(0.02)

    return wait
