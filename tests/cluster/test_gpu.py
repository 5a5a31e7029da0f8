import os

import pytest

import hpcflow
from hpcflow.cluster import describe, local_cluster
from hpcflow.contexts import annotate, workers_of
from hpcflow.errors import DeviceError
from hpcflow.kernel import get_device
from hpcflow.kernel.self_test import try_device
from tests.contexts.plain import where

pytestmark = pytest.mark.gpu

WHICH_MULTIPROCESSOR = 'unsigned id; asm volatile("mov.u32 %0, %%smid;" : "=r"(id)); found = id'


def multiprocessors():
    """Those on which a large launch on the current stream really runs."""
    import cupy

    found = cupy.empty(1 << 24, "int32")
    cupy.ElementwiseKernel("", "int32 found", WHICH_MULTIPROCESSOR, "which_multiprocessor")(found)
    return set(cupy.asnumpy(found).tolist())


@pytest.fixture(scope="module")
def mixed():
    with local_cluster(workers=2, device="gpu", cpu_workers=1, dashboard=False) as client:
        yield client


def test_auto_takes_the_gpus_and_says_so():
    with local_cluster(dashboard=False) as client:
        description = describe(client)
        assert description.device == "gpu" and not description.cpus and "GPU worker" in str(description)
        assert client.submit(lambda: try_device(get_device("gpu"))).exception() is None
        assert client.submit(os.getenv, "HPCFLOW_THREADS").result() == "1"


def test_cpu_and_gpu_workers_share_a_cluster_and_count_apart(mixed):
    with hpcflow.context("both", client=mixed, workers=1, gpus=1):
        devices = {worker.address: worker.device for worker in mixed.sync(workers_of, mixed, "both")}
        assert sorted(devices.values()) == ["cpu", "gpu"]
        for device in ("cpu", "gpu"):
            with annotate("both", device=device):
                assert {devices[address] for address in mixed.gather(mixed.map(where, range(6), pure=False))} == {
                    device
                }


@pytest.mark.hardware
def test_contexts_own_separate_parts_of_a_gpu(mixed):
    def used(name):
        with annotate(name, device="gpu"):
            return mixed.submit(multiprocessors, pure=False).result()

    with (
        hpcflow.context("first", client=mixed, multiprocessors=16),
        hpcflow.context("second", client=mixed, multiprocessors=20),
        hpcflow.context("greedy", client=mixed, multiprocessors=10_000),
    ):
        first, second, whole = used("first"), used("second"), used("default")
        assert (len(first), len(second)) == (16, 24) and len(whole) > 40 and not first & second
        with pytest.raises(DeviceError, match="asks for 10000 multiprocessors"):
            used("greedy")
