import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hpcflow import qcd
from hpcflow.errors import InputError
from hpcflow.kernel import get_device
from hpcflow.lattice import compute
from hpcflow.lattice.algebra.plain_arrays import plain_array
from hpcflow.lattice.kernels.philox import philox
from hpcflow.program import Checkpoint, Program, Repeat, Restore, run
from hpcflow.program.driver.in_process import run_inline
from hpcflow.qcd.gauge.heatbath import overrelax
from hpcflow.qcd.plain_layout import each_site, launch_on_sites
from tests.qcd import twins

DIMS = (2, 4, 2, 6)


def words(thread, count, out, key, counter):
    for index, _ in each_site(thread, count):
        for k, word in enumerate(philox(key, counter)):
            out[4 * index + k] = word


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [  # The known answers that come with Random123.
        (0, (0, 0, 0, 0), "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        (0x299F31D0A4093822, (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344), "d16cfe09 94fdcceb 5001e420 24126ea1"),
    ],
)
def test_philox_gives_the_published_words(device, key, counter, expected):
    out = device.zeros(4, np.uint64)
    launch_on_sites(device, words, 1, out, key, counter)
    assert " ".join(f"{word:08x}" for word in out.tolist()) == expected


def test_a_hot_start_has_the_moments_of_the_haar_measure():
    traces = np.trace(np.asarray(qcd.generate((8, 8, 8, 8), 1, "hot")), 0, -1, -2)
    moments = [traces.mean(), (traces**2).mean(), (abs(traces) ** 2).mean(), (traces**3).mean()]
    assert_allclose(moments, [0, 0, 1, 1], atol=0.07)


def test_cold_and_weak_starts_are_smooth():
    assert qcd.plaquette(qcd.generate(DIMS)).mean == 1
    assert 0.9 < qcd.plaquette(qcd.generate(DIMS, 1, "weak")).mean < 0.99


def test_overrelaxation_matches_its_twin_and_keeps_the_action(device):
    links = twins.random_links(DIMS)
    new = np.asarray(run_inline(compute.job(plain_array(overrelax(qcd.Gauge(links)))), device))
    assert_allclose(new, twins.overrelaxed(links), atol=1e-9)
    assert sum(twins.plaquettes(new)) == pytest.approx(sum(twins.plaquettes(links)), rel=1e-12)


@pytest.mark.parametrize("beta", [0.5, 5.7])
def test_the_field_is_the_same_for_any_blocks_and_close_on_any_device(device, beta):
    def field(device, sweeps, reflections, blocks=None):
        return np.asarray(run_inline(qcd.generate.job(DIMS, 3, "hot", beta, sweeps, reflections, blocks), device))

    whole = field(device, 2, 1)
    for blocks in [(1, 1, 1, 2), (2, 3, 1, 1), (1, 1, 2, 4)]:
        assert_array_equal(field(device, 2, 1, blocks), whole)
    # On a rough field each pass of overrelaxation magnifies a last bit of the maths library a thousandfold.
    assert_allclose(field(device, 1, 0), field(get_device("cpu"), 1, 0), atol=1e-11, rtol=0)
    assert_allclose(whole @ twins.dagger(whole), np.broadcast_to(np.eye(3), whole.shape), atol=1e-14)


@pytest.mark.parametrize("lowering", ["graph", "gang"])
def test_workers_give_the_same_field(two_workers, lowering):
    alone = qcd.generate(DIMS, 3, "weak", 5.7, 1, 0)
    with two_workers.as_current():
        assert_array_equal(run(lambda: qcd.generate.job(DIMS, 3, "weak", 5.7, 1, 0, (1, 1, 1, 2)), lowering), alone)


def strong(beta):
    return beta / 18 + beta**2 / 216 - 5 * beta**4 / 93312


def weak(beta):
    return 1 - 2 / beta - 1.2208 / beta**2 - 2.96 / beta**3


@pytest.mark.parametrize(
    ("beta", "expected", "error"), [(0, 0, 6e-4), (1, strong(1), 6e-4), (2, strong(2), 6e-4), (20, weak(20), 1e-4)]
)
def test_the_plaquette_follows_its_expansions(beta, expected, error):
    field, values = qcd.generate((6, 6, 6, 6), 1, "cold", beta, 25, 1), []
    for _ in range(30):
        values.append(qcd.plaquette(field := qcd.generate(None, 1, field, beta, 2, 1)).mean)
    assert np.mean(values) == pytest.approx(expected, abs=3 * error)


def test_seeds_and_starts_give_their_own_random_numbers():
    first = qcd.generate(DIMS, 1, "cold", 0.0, 1, 0)
    assert abs(np.asarray(first) - qcd.generate(DIMS, 2, "cold", 0.0, 1, 0)).mean() > 0.3
    # At a large beta a field is led by its random numbers: the same ones would draw two chains together.
    a, b = (qcd.generate(None, 7, qcd.generate(DIMS, seed, "cold", 1e8, 1), 50.0, 1, 0) for seed in (1, 2))
    assert abs(np.asarray(a) - b).mean() > 0.01


def interrupted(job, state, kept):
    """Pause the job after each sweep, as a driver may, and keep its checkpoints."""
    answer = None
    while True:
        try:
            request = job.send(answer)
        except StopIteration as stop:
            return stop.value
        if isinstance(request, Checkpoint):
            kept.append(request.state)
        if isinstance(request, Program):
            phases = [Repeat(p.body, limit=1) if isinstance(p, Repeat) and p.pausable else p for p in request.phases]
            request = Program(**vars(request) | {"phases": phases})
        answer = state if isinstance(request, Restore) else (yield request)


def test_a_chain_resumes_from_any_checkpoint():
    arguments, kept = (None, 5, qcd.generate(DIMS, 1, "hot"), 5.7, 3), []
    expected = qcd.generate(*arguments)
    assert_array_equal(run_inline(interrupted(qcd.generate.job(*arguments), None, kept)), expected)
    assert [state["done"] for state in kept] == [1, 2]
    later = []
    assert_array_equal(run_inline(interrupted(qcd.generate.job(*arguments, 4, (2, 1, 1, 1)), kept[1], later)), expected)
    assert not later


def test_a_point_that_goes_on_without_a_seed_resumes_from_its_checkpoint():
    arguments, kept = (None, None, qcd.generate(DIMS, 1, "hot", 5.7, 2), 5.7, 2), []
    run_inline(interrupted(qcd.generate.job(*arguments), None, kept))
    resumed = run_inline(interrupted(qcd.generate.job(*arguments), kept[0], []))
    assert_array_equal(qcd.generate(start=resumed, beta=5.7, sweeps=1), qcd.generate(DIMS, 1, "hot", 5.7, 5))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dims": DIMS, "start": "hot"}, "needs a seed"),
        ({"dims": DIMS, "seed": 1, "sweeps": 1}, "need a beta"),
        ({"dims": (3, 4, 4, 4), "seed": 1, "sweeps": 1, "beta": 6}, "even extents"),
        ({"dims": DIMS, "start": "wek"}, "weak"),
        ({"dims": (4, 4, 4)}, "four positive integers"),
        ({"dims": (2**20,) * 4}, "limit"),
        ({}, "needs dims"),
        ({"dims": 4}, "four positive integers"),
        ({"dims": DIMS, "seed": 1, "beta": 5.7}, "no effect without sweeps"),
        ({"dims": DIMS, "seed": 1.0, "start": "hot"}, "seed is an integer"),
        ({"dims": DIMS, "blocks": (3, 1, 1, 1)}, "a count from 1"),
    ],
)
def test_senseless_arguments_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        qcd.generate(**arguments)


def test_without_a_seed_a_chain_goes_on_as_one_long_run():
    gauge = qcd.generate((2, 2, 2, 4), seed=3, start="hot")
    for sweeps, blocks in [(2, None), (0, None), (1, (1, 1, 1, 2))]:
        gauge = qcd.generate(start=gauge, beta=5.7, sweeps=sweeps, blocks=blocks)
    assert np.array_equal(gauge, qcd.generate((2, 2, 2, 4), seed=3, start="hot", beta=5.7, sweeps=3))
    for other in (qcd.stout(gauge, 0.1), qcd.Gauge(np.asarray(gauge)), qcd.generate((2, 2, 2, 4))):
        with pytest.raises(InputError, match="give a seed"):
            qcd.generate(start=other, beta=5.7, sweeps=1)
