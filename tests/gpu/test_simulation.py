"""The simulated GPU is as strict as a real one, where the product could go wrong."""

import numpy as np
import pytest

from hpcflow.errors import DeviceError
from hpcflow.kernel import get_device, par
from hpcflow.program import Program, Run
from hpcflow.program.driver.in_process import execute

pytestmark = [pytest.mark.gpu, pytest.mark.simulated]


@pytest.fixture
def cupy():
    return get_device("gpu").xp


@pytest.mark.parametrize(
    ("misuse", "error"),
    [
        (lambda cupy: np.asarray(cupy.ones(3)), "Implicit conversion"),
        (lambda cupy: np.zeros(3).__setitem__(..., cupy.ones(3)), "Implicit conversion"),
        (lambda cupy: cupy.ones(3) + np.ones(3), "Unsupported type"),
        (lambda cupy: np.ones(3) * cupy.ones(3), "Unsupported type"),
        (lambda cupy: cupy.concatenate([cupy.ones(3), np.ones(3)]), "Unsupported type"),
        (lambda cupy: cupy.ones(3).__setitem__(..., np.ones(3)), "cannot be used for fill"),
        (lambda cupy: cupy.vecdot, "no attribute"),
        (lambda cupy: np.insert(cupy.ones(3), 0, 1), "no implementation found"),
        (lambda cupy: cupy.einsum("i->i", cupy.ones(3), out=cupy.ones(3)), "Wrong arguments"),
        (lambda cupy: cupy.ones(3).flags.writeable, "writeable"),
        (lambda cupy: cupy.cuda.runtime.memcpyAsync(np.ones(3).ctypes.data, cupy.ones(3).data.ptr, 8, 4, 0), "Illegal"),
    ],
)
def test_it_refuses_what_cupy_refuses(cupy, misuse, error):
    with pytest.raises(Exception, match=error):
        misuse(cupy)


def test_new_memory_is_rubbish_and_limited(cupy):
    assert all(np.isnan(cupy.empty(5, dtype).get()).all() for dtype in "efd")
    hoard = Run(lambda block: block.device.empty(block.device.memory() + 1, "u1"), label="hoard")
    with pytest.raises(DeviceError, match="GPU ran out of memory in 'hoard'"):
        execute(Program("greedy", 1, [hoard]), get_device("gpu"))


def increment(thread, values):
    values[0] = values[0] + 1


@pytest.mark.parametrize("waits", [True, False])
def test_a_stream_sees_anothers_work_only_if_it_waits(cupy, waits):
    values, other = cupy.asarray([1.0], blocking=True), cupy.cuda.Stream(non_blocking=True)
    with other:
        get_device("gpu").launch(increment, par(1), values)
    if waits:
        cupy.cuda.get_current_stream().wait_event(other.record())
    assert (10 * values).item() == (20 if waits else 10)
    other.synchronize()
    assert values.item() == 2


def test_memory_that_is_freed_under_another_stream_is_overwritten(cupy):
    values, other = cupy.asarray([1.0], blocking=True), cupy.cuda.Stream(non_blocking=True)
    with other:
        copied = values.copy()
    del values
    cupy.cuda.get_current_stream().synchronize()
    assert np.isnan(copied.get(other))


@pytest.mark.parametrize("action", [lambda values: values.copy(), lambda values: values.get()])
def test_a_capture_may_neither_allocate_nor_synchronise(cupy, action):
    values = cupy.ones(3)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        with pytest.raises(RuntimeError, match="when stream is capturing"):
            action(values)
        stream.end_capture()


def test_a_process_cannot_use_a_card_that_it_does_not_see(cupy, simulation):
    assert "cudaErrorInsufficientDriver" in simulation.python("", "-c", "import cupy; cupy.ones(1)", expect=1).stderr
    values = cupy.asarray([7.0], blocking=True)
    handle = cupy.cuda.runtime.ipcGetMemHandle(values.data.ptr)
    opening = f"import cupy; cupy.cuda.runtime.ipcOpenMemHandle({handle!r})"
    simulation.python("1,0", "-c", opening)
    assert "cudaErrorInvalidValue" in simulation.python("1", "-c", opening, expect=1).stderr
