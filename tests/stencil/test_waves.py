import numpy as np
import pytest
from scipy.special import hankel2

from hpcflow.stencil import evolve, ricker

WAVE = "u, old = 2 * u - old + c * laplace(u, order={}), u"


def standing_wave_error(cells, steps, order, duration):
    """Of sin(2 pi x) cos(2 pi y), between free surfaces in x and periodic in y."""
    x = (np.arange(cells) + 0.5) / cells
    mode, omega, dt = np.outer(np.sin(2 * np.pi * x), np.cos(2 * np.pi * x)), 2 * np.pi * 2**0.5, duration / steps
    fields = {
        "u": {"init": mode, "boundary": ["antisymmetric", "periodic"]},
        "old": mode * np.cos(omega * dt),
        "c": (dt * cells) ** 2,
    }
    found = np.asarray(evolve(fields=fields, update=WAVE.format(order), steps=steps, blocks=[2, 1])["u"])
    return np.linalg.norm(found - mode * np.cos(omega * duration)) / np.linalg.norm(mode)


@pytest.mark.parametrize("order", [2, 4, 8])
def test_the_wave_converges_at_its_order_in_space(order):
    coarse, fine = (standing_wave_error(cells, 4000, order, 0.05) for cells in (12, 24))
    assert np.log2(coarse / fine) == pytest.approx(order, abs=0.2)


def test_the_wave_converges_at_second_order_in_time():
    coarse, fine = (standing_wave_error(48, steps, 8, 0.2) for steps in (25, 50))
    assert np.log2(coarse / fine) == pytest.approx(2, abs=0.05)


def test_a_point_source_is_heard_as_greens_function_says():
    dt, steps, distance = 0.2, 450, 40
    signal = ricker(np.arange(8 * steps) * dt - 30, 0.05)
    result = evolve(
        shape=[161, 161],
        fields={"u": 0, "old": 0, "c": dt**2},
        update=WAVE.format(8),
        sources=[{"at": [80, 80], "signal": dt**2 * signal}],
        receivers={"heard": {"at": [80, 80 + distance]}},
        steps=steps,
    )
    omega = 2 * np.pi * np.fft.rfftfreq(len(signal), dt)
    expected = np.fft.irfft(np.fft.rfft(signal) * np.r_[0, -0.25j * hankel2(0, omega[1:] * distance)])[1 : steps + 1]
    assert abs(result["heard"] - expected).max() < 0.02 * abs(expected).max()


def test_the_wave_agrees_with_devito():
    dv = pytest.importorskip("devito")
    shape, steps, source, heard = (30, 26, 34), 40, [12.5, 10, 20.25], [[4, 5.5, 6], [20.75, 20, 9.5]]
    c, signal = np.random.default_rng(0).uniform(0.05, 0.15, shape), ricker(np.arange(steps) - 12.0, 0.08)
    grid = dv.Grid(shape, tuple(n - 1.0 for n in shape), dtype=np.float64)
    u, speed = dv.TimeFunction(name="u", grid=grid, space_order=8, time_order=2), dv.Function(name="c", grid=grid)
    shot = dv.SparseTimeFunction(name="shot", grid=grid, npoint=1, nt=steps, coordinates=np.array([source]))
    record = dv.SparseTimeFunction(name="record", grid=grid, npoint=2, nt=steps, coordinates=np.array(heard))
    speed.data[:], shot.data[:, 0] = c, signal
    step = dv.Eq(u.forward, 2 * u - u.backward + speed * u.laplace)
    dv.Operator([step, shot.inject(u.forward, shot), record.interpolate(u.forward)]).apply(time_m=0, time_M=steps - 1)
    result = evolve(
        fields={"u": 0, "old": 0, "c": c},
        update=WAVE.format(8),
        sources=[{"at": source, "signal": signal}],
        receivers={"record": {"at": heard}},
        steps=steps,
        blocks=[2, 1, 2],
    )
    # Devito rounds its weights to nine digits.
    np.testing.assert_allclose(result["u"], u.data[steps % 3], atol=1e-6 * abs(u.data).max())
    np.testing.assert_allclose(result["record"], record.data, atol=1e-6 * abs(record.data).max())
