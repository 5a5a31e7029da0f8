import contextvars
import functools
import os
import shutil
import time
from contextlib import ExitStack
from pathlib import Path

import dask
import distributed
import pytest
from hypothesis import settings

from hpcflow.errors import DeviceError
from hpcflow.kernel import get_device

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent
os.environ.setdefault("HPCFLOW_CACHE", str(ROOT / ".kernel_cache"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


@functools.cache
def has_gpu():
    try:
        return bool(get_device("gpu"))
    except DeviceError:
        return False


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a CUDA device")


def pytest_terminal_summary(terminalreporter):
    from tests.cuda_shim import COMPILED

    if COMPILED:
        terminalreporter.section("kernels compiled by NVRTC: most registers, and bytes spilled")
        for (name, architecture), (registers, spilled) in sorted(COMPILED.items()):
            terminalreporter.line(f"{name:32} {architecture} {registers:4} {spilled:6}")


@pytest.fixture(scope="session")
def shared():
    if "HPCFLOW_SHARED" not in os.environ:
        pytest.skip("HPCFLOW_SHARED does not name the folder of reference files")
    return Path(os.environ["HPCFLOW_SHARED"])


@pytest.fixture(scope="session", params=["cpu", "shim", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """Each back end: LLVM, CUDA C on the host, and CUDA C on a GPU. Run a job on it with `run_inline(job, device)`."""
    if request.param != "shim":
        return get_device(request.param)
    if not shutil.which("g++"):
        pytest.skip("running CUDA C on the host needs g++")
    from tests.cuda_shim import ShimGpu

    return ShimGpu()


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

    apart, stack = contextvars.Context(), ExitStack()
    client = apart.run(stack.enter_context, local_cluster(workers=2, device=device, dashboard=False))
    distributed.client._del_global_client(client)
    yield client
    apart.run(stack.close)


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
