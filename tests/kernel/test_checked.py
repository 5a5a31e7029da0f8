import numpy as np
import pytest

from hpcflow.errors import InputError
from hpcflow.kernel import OutOfBounds, TraceError, con, launch, loop, mem, par, to_host
from hpcflow.kernel.checked_launch import launch_on
from tests.kernel.test_language import total


def shift(thread, out, x, by):
    for i in thread.partition(20):
        out[i] += x[i + by]


def test_a_kernel_within_bounds_runs_once(device):
    out, x = device.zeros(20, "c16"), device.copy(np.arange(23) * 1j)
    launch_on(device, shift, par(par()), out, x, 3)
    np.testing.assert_array_equal(to_host(out), np.arange(3, 23) * 1j)


@pytest.mark.parametrize(("by", "index"), [(4, 23), (-1, -1)])
def test_a_load_out_of_bounds_is_an_error(device, by, index):
    with pytest.raises(OutOfBounds, match=f"shift used index {index} of its array x, which has 23 elements"):
        launch_on(device, shift, par(), device.zeros(20, "c16"), device.zeros(23, "c16"), by)


def test_a_store_out_of_bounds_touches_nothing():
    memory = np.zeros(30)
    with pytest.raises(OutOfBounds, match="array out"):
        launch(shift, par(), memory[:10], np.ones(20), 0)
    assert memory.tolist() == [1] * 10 + [0] * 20


def test_scratch_memory_is_checked(device):
    out, x = device.zeros(1, "f8"), device.copy(np.ones(100))
    launch_on(device, total, con(2, con(8, mem(64)), mem(16)), out, x, 100)
    assert to_host(out) == 100
    with pytest.raises(OutOfBounds, match="index 7 of its scratch memory"):
        launch_on(device, total, con(2, con(8, mem(56)), mem(16)), out, x, 100)


@pytest.mark.parametrize("step", [0, -2])
def test_a_loop_that_would_never_end_is_an_error(device, step):
    def every(thread, out, step):
        for i in loop(0, 10, step):
            out[i] = 1

    with pytest.raises(InputError, match=f"one in every was {step}"):
        launch_on(device, every, par(1, par(1)), device.zeros(10, "f8"), step)


def test_an_array_that_is_not_contiguous_is_named(device):
    with pytest.raises(TraceError, match="the array x of shift is not C-contiguous"):
        launch_on(device, shift, par(), device.zeros(4, "f8"), device.zeros((3, 2), "f8").T, 0)
