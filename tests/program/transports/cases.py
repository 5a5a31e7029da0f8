"""What every transport between hosts must do. Each check takes a client of three workers and the transport's name."""

import asyncio
import itertools
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from hpcflow.cluster import local_cluster
from hpcflow.errors import InputError
from hpcflow.kernel import to_host
from hpcflow.program import (
    AllReduce,
    Exchange,
    Finish,
    Message,
    Part,
    Program,
    Repeat,
    Run,
    Start,
    create,
    read,
    update,
    zeros,
)
from hpcflow.program.driver.on_cluster import Driver

ROWS = slice(None)
LARGE = 2**21
"""So many doubles are more than a socket holds."""


def outcome_of(program):
    return (yield program)


def scalars(client, program):
    return Driver(client, "gang").run_blocking(partial(outcome_of, program)).scalars


def ring(blocks):
    return Exchange([Message(Part(b, "x"), Part((b + 1) % blocks, "y")) for b in range(blocks)])


def _mix(block, x, y):
    x[...] = x / 2 + y


def messages_of_every_kind_land_as_numpy_would_put_them(client, transport):
    """Small and large, contiguous and strided, empty, added, and two that land on the same cells."""
    regions = [
        ((slice(0, 40),), (slice(40, 80),), None),
        ((ROWS, slice(0, 60)), (ROWS, slice(60, 120)), np.add),
        ((slice(3, 4), slice(5, 9)), (slice(90, 91), slice(0, 4)), None),
        ((slice(0, 0),), (slice(7, 7),), None),
        ((slice(50, 80),), (slice(100, 130),), None),
        ((slice(100, 130),), (slice(0, 30),), None),
    ]
    for blocks in (2, 5):
        messages = [
            Message(Part(b, "x", source), Part((b + step) % blocks, "y", target), combine)
            for step, (source, target, combine) in zip((1, 1, -1, 1, -1, 1), regions, strict=True)
            for b in range(blocks)
        ]
        messages += [Message(Part(b, "x", (slice(0, 30),)), Part((b + 1) % blocks, "z")) for b in range(blocks)]
        rng = np.random.default_rng(blocks)
        values = {name: list(rng.random((blocks, rows, 200))) for name, rows in (("x", 130), ("y", 130), ("z", 30))}
        body = [*Exchange(messages).phases, Run(_mix, update("x"), read("y"))]
        found = scalars(client, Program("mix", blocks, [Repeat(body, limit=3)], values, [], "xyz", transport=transport))
        for _ in range(3):
            for message in messages:
                source, target = message.source, message.target
                part, into = values["x"][source.block][source.region], values[target.name][target.block][target.region]
                into[...] = into + part if message.combine else part
            values["x"] = [x / 2 + y for x, y in zip(values["x"], values["y"], strict=True)]
        for name in values:
            np.testing.assert_array_equal(found[name], values[name])


def _filled(block, size, value):
    return block.device.asarray(np.full(size, value + block.index, float)), block.device.zeros(size, float)


def _ends(block, y):
    return float(y.min()), float(y.max())


def passing(blocks, size, value, transport, *between):
    exchange = ring(blocks)
    phases = [Run(_filled, size, value, makes=("x", "y")), Start(exchange), *between, Finish(exchange)]
    phases += [Run(_ends, read("y"), makes="ends")]
    return Program("pass", blocks, phases, scalars=["ends"], transport=transport)


def passed(blocks, value):
    return tuple((value + (b - 1) % blocks,) * 2 for b in range(blocks))


def a_target_may_be_made_or_replaced_while_its_message_travels(client, transport):
    replaced = Run(lambda block, y: y.copy(), read("y"), makes="y")
    assert scalars(client, passing(2, 10**4, 5, transport, replaced))["ends"] == passed(2, 5)
    late = passing(2, 10**4, 5, transport, zeros(create("y", (10**4,), float)))
    late.phases[0] = Run(_filled, 10**4, 5, makes=("x", "unused"))
    assert scalars(client, late)["ends"] == passed(2, 5)


def _watch_arrival(block, y):
    deadline = time.monotonic() + 30
    while not y[-1] and time.monotonic() < deadline:
        time.sleep(0.01)
    return bool(y[-1])


def large_faces_travel_both_ways_while_a_phase_runs(client, transport):
    program = passing(2, LARGE, 1, transport, Run(_watch_arrival, read("y"), makes="arrived"))
    program.scalars.append("arrived")
    assert scalars(client, program) == {"ends": passed(2, 1), "arrived": (True, True)}


def _count(block, folder):
    if block.index == 0:
        with (folder / "sent").open("a") as file:
            file.write(".")


def _dawdle(block, folder):
    time.sleep(0.5 * block.index)
    return (folder / "sent").stat().st_size if block.index else 0


def a_slow_receiver_holds_back_its_sender(client, transport):
    one_way = Exchange([Message(Part(0, "x"), Part(1, "y"))]).phases
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).joinpath("sent").touch()
        phases = [Run(_filled, LARGE // 2, 1, makes=("x", "y")), *one_way, Run(_dawdle, folder, makes="ahead")]
        phases += [*one_way, Run(_count, folder)] * 12
        assert scalars(client, Program("slow", 2, phases, scalars=["ahead"], transport=transport))["ahead"][1] <= 4


def _fail(block):
    if block.index == 1:
        time.sleep(0.05)
        raise InputError("no good")


def a_gang_that_fails_leaves_nothing_for_the_next(client, transport):
    """The others send it one message more than it takes, and then wait for it."""
    for size in (1, 10**5):
        failing = passing(3, size, -7, transport)
        failing.phases.extend([Run(_fail), *ring(3).phases])
        with pytest.raises(InputError, match="no good"):
            scalars(client, failing)
        assert scalars(client, passing(3, size, 3, transport))["ends"] == passed(3, 3)


def unlike_parts_are_an_error(client, transport):
    """Some take as many bytes on their way, and some would never arrive. An earlier exchange has used the channel."""
    sizes = [(4, 400), (400, 4), (10**5, 10**4), (3, 4), (0, 4), (4, 0), ((2, 3), (3, 2))]
    pairs = [*([np.ones(size) for size in pair] for pair in sizes), (np.ones(2), np.ones(2, int))]
    earlier = Exchange([Message(Part(b, "a"), Part(1 - b, "b")) for b in range(2)]).phases
    for (x, y), before in itertools.product(pairs, [(), earlier]):
        inputs = {"x": [x] * 2, "y": [y] * 2, "a": [np.ones(8)] * 2, "b": [np.ones(8)] * 2}
        with pytest.raises(InputError, match="same shape and type"):
            scalars(client, Program("unlike", 2, [*before, *ring(2).phases], inputs, transport=transport))


def gangs_at_the_same_time_keep_their_messages_apart(client, transport):
    def looping(blocks, value):
        program = passing(blocks, 5000, value, transport)
        program.phases[1:3] = [Repeat(program.phases[1:3], limit=50)]
        return Driver(client, "gang").run(partial(outcome_of, program))

    async def together():
        return await asyncio.gather(*(looping(*case) for case in cases))

    cases = [(2, 10), (3, 20), (2, 30), (3, 40)]
    assert [outcome.scalars["ends"] for outcome in client.sync(together)] == [passed(*case) for case in cases]


def a_reduction_has_the_bits_of_its_tree(client, transport):
    a, b, c, d, e = values = list(np.random.default_rng(1).normal(size=(5, 64)))
    program = Program("sum", 5, [AllReduce("x")], {"x": values}, scalars=["x"], transport=transport)
    np.testing.assert_array_equal([*map(to_host, scalars(client, program)["x"])], [((a + b) + c) + (d + e)] * 5)


ON_ANY_DEVICE = [
    messages_of_every_kind_land_as_numpy_would_put_them,
    a_target_may_be_made_or_replaced_while_its_message_travels,
    a_gang_that_fails_leaves_nothing_for_the_next,
    gangs_at_the_same_time_keep_their_messages_apart,
    a_reduction_has_the_bits_of_its_tree,
]
CHECKS = [
    *ON_ANY_DEVICE,
    large_faces_travel_both_ways_while_a_phase_runs,
    a_slow_receiver_holds_back_its_sender,
    unlike_parts_are_an_error,
]


def _left_behind():
    from hpcflow.program.transports.mpi import _progress

    deadline, progress = time.monotonic() + 20, _progress()
    while (progress._abandoned or progress.gangs) and time.monotonic() < deadline:
        time.sleep(0.02)
    return len(progress._abandoned) + len(progress.gangs)


def over_mpi(device):
    with local_cluster(device=device, dashboard=False) as client:
        for check in CHECKS if device == "cpu" else ON_ANY_DEVICE:
            check(client, "mpi")
            print("passed", check.__name__, flush=True)

        async def left_behind():
            return await asyncio.to_thread(_left_behind)

        assert set(client.run(left_behind).values()) == {0}
