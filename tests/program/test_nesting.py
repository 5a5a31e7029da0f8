"""Scopes, branches, declared buffers, prepared values, and errors that reach the job."""

from functools import partial

import numpy as np
import pytest

from benchmarks import programs
from hpcflow.errors import InputError
from hpcflow.field import Distribution, Field
from hpcflow.halo import Schedule, Shadow
from hpcflow.kernel import get_device
from hpcflow.program import (
    AllReduce,
    If,
    Prepared,
    Program,
    Rename,
    Repeat,
    Run,
    create,
    footprint,
    gather,
    read,
    run,
    scope,
    update,
    zeros,
)
from hpcflow.program.control_flow import ControlFlow, PassEnd
from hpcflow.program.driver.in_process import run_inline

LOWERINGS = ["inline", "graph", "gang"]
CELLS, DIAGONAL = 12, 8.0
RHS = np.sin(np.arange(CELLS)) + 2
MATRIX = DIAGONAL * np.eye(CELLS) - np.roll(np.eye(CELLS), 1, 0) - np.roll(np.eye(CELLS), -1, 0)


@pytest.fixture(params=LOWERINGS)
def running(request, client):
    return (lambda start: run_inline(start())) if request.param == "inline" else partial(run, lowering=request.param)


def residual(block, r, norm, x, b):
    r[1:-1] = b[1:-1] - DIAGONAL * x[1:-1] + x[:-2] + x[2:]
    norm[0] = r[1:-1] @ r[1:-1]


def judge(block, norm, tolerance):
    return bool(norm[0] < tolerance**2)


def richardson(shadow, tolerance, correct):
    """Solves MATRIX x = b. The phases of `correct` turn the residual "r" into a correction "e"."""
    vector = partial(create, shape=shadow.shape, dtype=float)
    measure = [
        *Schedule(shadow, boundary="periodic").phases("x"),
        Run(residual, vector("r"), create("norm", (1,), float), read("x"), read("b")),
        AllReduce("norm"),
        Run(judge, read("norm"), tolerance, makes="done"),
    ]
    improve = Run(lambda block, x, e: x[1:-1].__iadd__(e[1:-1]), update("x"), read("e"))
    return [zeros(vector("x")), *measure, Repeat([*correct, improve, *measure], until="done")]


def nested_solves(blocks):
    """One solver at three places: twice inside itself, where it corrects for the residual and then for what is left."""
    field = Field.from_numpy(RHS, Distribution.even([CELLS], [blocks]))
    shadow = Shadow(field.distribution, 1)
    jacobi = [Run(lambda block, r: r / DIAGONAL, read("r"), makes="e")]
    inner = richardson(shadow, 1e-2, jacobi)
    twice = [
        *scope("first", inner, {"b": "r", "x": "rough"}),
        *Schedule(shadow, boundary="periodic").phases("rough"),
        Run(residual, create("left", shadow.shape, float), create("unused", (1,), float), read("rough"), read("r")),
        *scope("second", richardson(shadow, 1e-4, jacobi), {"b": "left", "x": "rest"}),
        Run(lambda block, rough, rest: rough + rest, read("rough"), read("rest"), makes="e"),
    ]
    phases = [
        Run(shadow.pad, read("b"), makes="b"),
        *richardson(shadow, 1e-4, twice),
        Run(shadow.crop, read("x"), makes="x"),
    ]
    outcome = yield Program("nested", blocks, phases, {"b": field.blocks}, ["x"])
    return (yield from gather.job(Field(field.distribution, outcome.outputs["x"], field.dtype)))


def nested_solves_by_numpy():
    def solve(b, tolerance, correct):
        x = np.zeros(CELLS)
        while np.linalg.norm(r := b - MATRIX @ x) >= tolerance:
            x = x + correct(r)
        return x

    def twice(r):
        rough = solve(r, 1e-2, lambda r: r / DIAGONAL)
        return rough + solve(r - MATRIX @ rough, 1e-4, lambda r: r / DIAGONAL)

    return solve(RHS, 1e-4, twice)


def test_an_iterative_program_runs_twice_inside_itself(running):
    found = running(partial(nested_solves, 3))
    np.testing.assert_allclose(found, nested_solves_by_numpy(), 1e-13)
    np.testing.assert_allclose(found, np.linalg.solve(MATRIX, RHS), atol=1e-4)


def assign(name, function, *names):
    return Run(lambda block, *values: function(*values), *map(read, names), makes=name)


def test_a_branch_in_a_scope_follows_its_condition(running):
    step = [
        assign("odd", lambda n: n % 2, "n"),
        If("odd", [assign("next", lambda n: 3 * n + 1, "n")], [assign("next", lambda n: n // 2, "n")]),
        Rename({"next": "n"}),
    ]
    count = [assign("odd", lambda steps: steps + 1, "odd"), assign("one", lambda n: n == 1, "value")]

    def collatz():
        phases = [Repeat([*scope("step", step, {"n": "value"}), *count], until="one")]
        inputs = {"value": [6, 6], "one": [False] * 2, "odd": [0, 0]}
        return (yield Program("collatz", 2, phases, inputs, scalars=["odd"])).scalars["odd"]

    assert running(collatz) == (8, 8)


def test_blocks_that_disagree_on_a_branch_are_an_error(running):
    def disagreeing():
        yield Program("branch", 2, [If("flag", [assign("x", lambda: 1)])], {"flag": [True, False]})

    with pytest.raises(InputError, match="disagree on 'flag'"):
        running(disagreeing)


def test_a_scope_refuses_two_names_for_one_value():
    with pytest.raises(InputError, match="two of its names to one value"):
        scope("inner", [], {"x": "v", "b": "v"})


def test_a_loop_inside_another_never_pauses():
    flow = ControlFlow(Program("loops", 1, [Repeat([Repeat([], limit=3, pausable=True)], limit=5, pausable=True)]))
    flow.pause = True
    assert sum(isinstance(event, PassEnd) for event in flow) == 3 + 1 and flow.paused


def refuse(block):
    if block.index == 1:
        raise InputError("not this block")


def test_a_job_can_catch_its_programs_error_and_go_on(running):
    def recovering():
        try:
            yield Program("failing", 2, [zeros(create("x", (1,), float)), Run(refuse), AllReduce("x")], scalars=["x"])
        except InputError as error:
            outcome = yield Program("other", 2, [assign("y", lambda: 7)], scalars=["y"])
            return str(error), outcome.scalars["y"]

    assert running(recovering) == ("not this block", (7, 7))


def test_the_footprint_follows_the_lives_of_the_declared_buffers():
    def made_from(name, size, *names):
        return Run(lambda *_: None, create(name, lambda block: (size * (block + 1),), np.uint8), *map(read, names))

    phases = [
        made_from("a", 1000, "input"),
        made_from("b", 200, "a"),
        Repeat([*scope("inner", [made_from("a", 1030, "b")], ["b"]), made_from("c", 4, "b")], limit=2),
        Rename({"c": "result"}),
    ]
    program = Program("chain", 2, phases, outputs=["result"])
    assert [footprint(program, block) for block in (0, 1)] == [(2264, 4), (4528, 8)]  # b, c, and each pass's a


def test_prepared_values_are_made_once_and_then_found_on_the_workers(running, tmp_path):
    def square(block, squares, values):
        with (tmp_path / f"calls {block.index}").open("a") as calls:
            calls.write("x")
        squares[...] = values**2

    def three_programs():
        inputs = {"values": [np.arange(2.0), np.arange(2.0, 4.0)]}
        prepared = Prepared("table", [Run(square, create("squares", (2,), float), read("values"))], inputs, ["squares"])
        totals = []
        for factor in (1, 2, 3):
            phases = [assign("sum", lambda s, f=factor: f * s.sum(keepdims=True), "squares"), AllReduce("sum")]
            totals.append(
                (yield from prepared.run(Program("sum", 2, phases, scalars=["sum"]))).scalars["sum"][0].item()
            )
        return totals

    assert running(three_programs) == [14, 28, 42]
    assert [(tmp_path / f"calls {block}").read_text() for block in (0, 1)] == ["x", "x"]


@pytest.mark.parametrize("phase", [AllReduce("x"), assign("x", lambda x: 2 * x, "x"), Rename({"y": "x"})])
def test_nothing_may_change_a_prepared_value(phase):
    prepared = Prepared("table", [zeros(create("x", (1,), float))], {}, ["x"])
    with pytest.raises(InputError, match="changes the prepared value 'x'"):
        prepared.before(Program("sum", 1, [phase]))


def increment(block, array):
    array += 1


def with_views(updated):
    phases = [assign("view", lambda x: x[:], "x"), Repeat([Run(increment, update(updated))], limit=2)]
    scalars = (yield Program("views", 1, phases, {"x": [np.zeros(1)]}, scalars=["x", "view"])).scalars
    return {name: values[0].item() for name, values in scalars.items()}


@pytest.mark.parametrize("updated", ["x", "view"])
def test_a_view_that_a_phase_returns_is_a_value_of_its_own(running, updated):
    assert running(partial(with_views, updated)) == {"x": 0, "view": 0, updated: 2}


@pytest.mark.gpu
def test_so_is_a_view_on_a_gpu():
    assert run_inline(with_views("x"), get_device("gpu")) == {"x": 2, "view": 0}


@pytest.mark.parametrize(
    ("phases", "scalars", "message"),
    [
        ([Repeat([assign("done", lambda: True)], until="done")], [], "uses the value 'done' before"),
        ([Run(increment, update("totl"))], [], "uses the value 'totl' before"),
        ([], ["sum"], "no phase of the program 'typo' makes 'sum'"),
    ],
)
def test_a_name_that_has_no_value_is_an_error(running, phases, scalars, message):
    def mistaken():
        yield Program("typo", 1, phases, {"total": [np.zeros(1)]}, scalars=scalars)

    with pytest.raises(InputError, match=message):
        running(mistaken)


def test_what_a_member_of_a_large_gang_is_sent_stays_small():
    sizes = {name: size for name, _, size in programs.measure()}
    assert sizes.keys() == {"evolve", "heatbath", "bicgstab"} and max(sizes.values()) < 100_000


def test_prepared_values_may_be_inputs_and_scalars_and_share_their_name_with_a_programs_value(running):
    def twice():
        prepared = Prepared("y", [assign("double", lambda x: 2 * x, "x")], {"x": [3]}, ["x", "double"])
        program = Program("sum", 1, [assign("y", lambda x: x + 1, "x")], scalars=["y", "double"])
        return [(yield from prepared.run(program)).scalars, (yield from prepared.run(program)).scalars]

    assert running(twice) == [{"y": (4,), "double": (6,)}] * 2


def test_the_footprint_of_a_branch_is_that_of_its_larger_side():
    large, small = (zeros(create("x", (size,), np.uint8)) for size in (1000, 1))
    phases = [If("flag", [large], [small]), Run(lambda *_: None, create("y", (1000,), np.uint8), read("x"))]
    assert footprint(Program("branch", 1, phases)).peak == 2000


def test_a_scope_refuses_half_of_an_exchange():
    start, _ = Schedule(Shadow(Distribution.even([4], [2]), 1), boundary="periodic").phases("x")
    with pytest.raises(InputError, match="only one end of an exchange"):
        scope("inner", [start])
