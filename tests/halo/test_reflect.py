from itertools import product

import numpy as np
import pytest

from hpcflow import halo
from hpcflow.errors import InputError
from hpcflow.field import Distribution, Field
from hpcflow.halo import Schedule, Shadow, Shadowed
from hpcflow.kernel import to_host
from hpcflow.program import Fetch, Finish, Program, Run, Start, read, run
from hpcflow.program.driver.in_process import run_inline
from tests.halo.padding import pad, random_boundary, random_chunks


def random_case(seed):
    rng = np.random.default_rng(seed)
    rank = 1 + seed % 4
    shape, most = rng.integers(1, 7, rank).tolist(), [15, 8, 4, 3][rank - 1]
    shadow = Shadow(Distribution(random_chunks(rng, shape)), rng.integers(0, most, (rank, 2)).tolist())
    return rng, rng.random((*shape, *[2] * (seed % 5 == 0))), shadow, random_boundary(rng, rank)


def padded_blocks(array, shadow, boundary):
    whole = pad(array, shadow.widths, boundary)
    for block in range(len(shadow.distribution)):
        yield whole[
            tuple(slice(k, k + n) for k, n in zip(shadow.distribution.origin(block), shadow.shape(block), strict=True))
        ]


def reflected(array, schedule, transport=None):
    shadow = schedule.shadow
    phases = [Run(shadow.pad, read("plain"), makes="x"), *schedule.phases("x")]
    inputs = {"plain": Field.from_numpy(array, shadow.distribution).blocks}
    outcome = yield Program("reflect", len(shadow.distribution), phases, inputs, ["x"], transport=transport)
    return [to_host(block) for block in (yield Fetch(outcome.outputs["x"]))]


def check(seed, runner, transport=None):
    _, array, shadow, boundary = random_case(seed)
    blocks = runner(lambda: reflected(array, Schedule(shadow, boundary=boundary), transport))
    for found, expected in zip(blocks, padded_blocks(array, shadow, boundary), strict=True):
        np.testing.assert_array_equal(found, expected)


def test_reflect_is_numpy_pad(device):
    for seed in range(120 if device.kind == "cpu" else 16):
        check(seed, lambda start: run_inline(start(), device))


@pytest.mark.parametrize(
    ("lowering", "transport"), [("graph", None), ("gang", "shared-memory"), ("gang", "connections")]
)
def test_reflect_is_numpy_pad_under_every_lowering_and_transport(client, lowering, transport):
    for seed in range(8):
        check(seed, lambda start: run(start, lowering), transport)


@pytest.mark.parametrize("orthogonal", [False, True])
def test_a_narrower_width_and_orthogonal_leave_the_rest_alone(orthogonal):
    for seed in range(40):
        rng, array, shadow, boundary = random_case(seed)
        widths = rng.integers(0, np.add(shadow.widths, 1)).tolist()
        blocks = run_inline(reflected(array, Schedule(shadow, widths, boundary, orthogonal)))
        for block, (found, full) in enumerate(zip(blocks, padded_blocks(array, shadow, boundary), strict=True)):
            indices = list(zip(np.indices(shadow.shape(block)), shadow.owned(block), widths, strict=True))
            outside = sum((k < own.start) | (k >= own.stop) for k, own, _ in indices)
            too_far = sum((k < own.start - below) | (k >= own.stop + above) for k, own, (below, above) in indices)
            expected = full.copy()
            expected[(too_far > 0) | (orthogonal & (outside > 1))] = 0
            np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("seed", range(24))
def test_reduce_shadow_is_the_adjoint_of_reflect(seed):
    rng, array, shadow, _ = random_case(seed)
    how = {"boundary": random_boundary(rng, len(shadow.widths), ("edge", "symmetric", "antisymmetric", None))}
    how["orthogonal"] = seed % 3 == 0
    x = halo.reflect(Field.from_numpy(array, shadow.distribution), shadow.widths, **how)
    y = Shadowed(Field.from_numpy(rng.random(x.padded.shape), x.padded.distribution), x.widths)
    back = halo.crop(halo.reduce_shadow(y, **how))
    assert np.vdot(x.padded, y.padded) == pytest.approx(np.vdot(array, back), rel=1e-12, abs=1e-12)


def test_a_result_stands_for_the_padded_whole_and_can_be_reflected_again(client):
    array = np.arange(20).reshape(4, 5)
    first = halo.reflect(array, [1, (2, 0)], blocks=[2, 3])
    np.testing.assert_array_equal(first, np.pad(array, [(1, 1), (2, 0)]))
    second = halo.reflect(first, periodic=[False, True])
    np.testing.assert_array_equal(second, np.pad(np.pad(array, [(0, 0), (2, 0)], "wrap"), [(1, 1), (0, 0)]))
    assert second.shape == (6, 7)
    np.testing.assert_array_equal(halo.crop(second), array)
    assert np.asarray(first)[1, 0] == 0


def test_work_runs_between_start_and_finish(client):
    field = Field.from_numpy(np.arange(6.0), Distribution.even([6], [2]))
    shadow = Shadow(field.distribution, 1)
    exchange = Schedule(shadow, boundary="periodic").exchange("x")

    def overlapping():
        phases = [Run(shadow.pad, read("x"), makes="x"), Start(exchange)]
        phases += [Run(lambda _, x: x[1:-1].sum(), read("x"), makes="own"), Finish(exchange)]
        phases += [Run(lambda _, x, own: own + x[0] + x[-1], read("x"), read("own"), makes="all")]
        return (yield Program("overlap", 2, phases, {"x": field.blocks}, scalars=["all"])).scalars["all"]

    assert run(overlapping) == (11, 14)


def test_one_block_and_nothing_periodic_is_nothing_to_do():
    field = halo.pad(np.ones((3, 3)), 2)
    assert halo.reflect(field) is field
    assert halo.reduce_shadow(field) is field
    assert Schedule(field.shadow).phases("x") == []


def test_an_antisymmetric_boundary_needs_signs():
    with pytest.raises(InputError, match="uint8 cannot hold"):
        halo.reflect(np.ones(3, np.uint8), 1, boundary="antisymmetric")


def test_a_schedule_prints_its_messages_and_bytes():
    schedule = Schedule(Shadow(Distribution.even([8, 6], [2, 1]), [(1, 2), 0]))
    rows = [line.split() for line in schedule.table(cell_bytes=4).splitlines()[1:]]
    assert rows == [["0", "1", "1", "6", "24"], ["1", "0", "1", "12", "48"], ["all", "2", "18", "72"]]
    assert "144" in str(schedule)


def test_every_block_has_one_message_for_each_neighbour():
    shadow = Shadow(Distribution.even([8] * 3, [2] * 3), 2)
    for orthogonal, block in product([False, True], range(8)):
        transfers = Schedule(shadow, boundary="periodic", orthogonal=orthogonal).transfers
        assert sum(transfer.target == block for transfer in transfers) == (6 if orthogonal else 26)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shadow": 1, "width": 2}, r"width of \[2, 2\] on axis 0, where the shadow is \[1, 1\]"),
        ({"shadow": [1, 1, 1]}, "a list of 2"),
        ({"shadow": -1}, "0 or more"),
        ({"shadow": 1.5}, "0 or more"),
        ({"shadow": 1, "periodic": [True]}, "a list of 2"),
        ({"shadow": 1, "boundary": "perodic"}, "did you mean 'periodic'"),
        ({"shadow": 1, "boundary": [("periodic", 0), 0]}, "both sides"),
        ({"shadow": 1, "boundary": 0.5}, "cannot hold the boundary value 0.5"),
        ({"shadow": 1, "blocks": [2]}, "each of the 2 axes"),
        ({}, "how wide"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        halo.reflect(np.ones((3, 3), int), **arguments)


@pytest.mark.parametrize(("dtype", "value"), [("u1", -1), ("i1", 300), ("?", 2), ("f4", 1e300), ("i8", float("nan"))])
def test_a_boundary_value_that_the_array_cannot_hold_is_refused(dtype, value):
    with pytest.raises(InputError, match="cannot hold the boundary value"):
        halo.reflect(np.zeros(3, dtype), 1, boundary=value)


@pytest.mark.parametrize(("dtype", "value"), [("i8", 2**62 + 1), ("i8", 2**63 - 1), ("f4", -np.inf), ("?", 1)])
def test_a_boundary_value_arrives_exactly(dtype, value):
    assert np.asarray(halo.reflect(np.zeros(1, dtype), 1, boundary=value)).tolist() == [value, 0, value]


def test_the_adjoint_refuses_what_reflect_does():
    with pytest.raises(InputError, match="needs negative numbers"):
        halo.reduce_shadow(halo.pad(np.ones(3, "u1"), 1), boundary="antisymmetric")
    for function in (halo.crop, halo.reduce_shadow):
        with pytest.raises(InputError, match="expected a field with a shadow"):
            function(np.ones(3))


def test_masked_cells_are_refused_but_an_empty_mask_is_not():
    with pytest.raises(InputError, match="masked"):
        halo.reflect(np.ma.masked_greater([1.0, 2.0, 1e9], 10), 1)
    np.testing.assert_array_equal(halo.reflect(np.ma.masked_greater([1.0, 2.0], 10), 1, periodic=True), [2, 1, 2, 1])


def test_a_copy_of_a_result_of_one_block_is_the_callers_own():
    field = halo.reflect(np.arange(2.0), 1, periodic=True)
    np.array(field)[:] = 7
    np.testing.assert_array_equal(field, [1, 0, 1, 0])


def test_padding_a_result_again_is_refused_before_it_is_gathered(client):
    with pytest.raises(InputError, match=r"found a Shadowed: pass numpy\.asarray"):
        halo.reflect(halo.reflect(np.arange(4.0), 1, blocks=[2]), 1)
