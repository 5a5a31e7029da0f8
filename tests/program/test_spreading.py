"""How many hosts a step takes, and which blocks share one."""

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from hpcflow.field import Distribution
from hpcflow.program import Resources
from hpcflow.program.driver.placement import Candidate, choose_team
from hpcflow.program.spreading import cells_between_hosts, hosts_of_blocks
from hpcflow.qcd.fermions.operator import decompose
from hpcflow.stencil.frontend.problem_builder import describe
from hpcflow.stencil.schedule.tuning import choose_blocks
from hpcflow.tensor.planning.hosts import spread_of
from hpcflow.tensor.request import Request


def cluster(*hosts, device="cpu", memory=2**34):
    return Resources(sum(hosts), device, 1, memory, 32, len(hosts) == 1, hosts)


def workers(**hosts):
    """In the order in which they might have joined, with the hosts taking turns."""
    turns = range(max(hosts.values()))
    return {f"{host}{k}": Candidate(host) for k in turns for host, count in hosts.items() if k < count}


def holding(*addresses):
    return [Counter([address] if address else []) for address in addresses]


def crossing_cells(distribution, hosts):
    """Counted cell by cell."""
    cells = np.empty(distribution.shape, object)
    for block, host in enumerate(hosts):
        cells[distribution.region(block)] = host
    return sum(int((cells != np.roll(cells, step, axis)).sum()) for axis in range(cells.ndim) for step in (1, -1))


@pytest.mark.parametrize(
    ("dims", "resources", "blocks"),
    [
        ((8, 8, 8, 8), cluster(2), 2),
        ((8, 8, 8, 8), cluster(1, 1), 1),
        ((12, 12, 12, 24), cluster(1, 1), 2),
        ((16, 16, 16, 16), cluster(16, 16, 16, 16), 16),
        ((48, 48, 48, 96), cluster(16, 16, 16, 16), 64),
        ((24, 24, 24, 32), cluster(4, 4, device="gpu", memory=2**36), 3),
        ((96, 96, 96, 192), cluster(*[4] * 256, device="gpu", memory=2**36), 1024),
    ],
)
def test_a_solve_takes_more_hosts_only_where_that_pays(dims, resources, blocks):
    assert len(decompose(dims, None, resources, 12)) == blocks


def test_memory_and_given_blocks_spread_a_solve_that_would_stay():
    assert len(decompose((8, 8, 8, 8), None, cluster(1, 1, memory=50 * 10**6), 12)) == 2
    assert len(decompose((8, 8, 8, 8), (1, 1, 1, 2), cluster(1, 1), 12)) == 2


def test_a_lattice_is_cut_alike_for_as_many_workers_on_one_host_or_on_several():
    assert decompose((32, 32, 32, 64), None, cluster(4, 4, 4), 12) == decompose((32, 32, 32, 64), None, cluster(12), 12)


@pytest.mark.parametrize(("side", "blocks"), [(56, 1), (384, 2)])
def test_a_stencil_takes_a_second_host_if_its_faces_are_small_enough(side, blocks):
    fields = {"u": {"init": 0.0, "boundary": "periodic"}}
    problem = describe(shape=[side] * 3, fields=fields, update="u = u + 0.1 * laplace(u)", steps=1000).problem
    assert len(choose_blocks(problem, cluster(2))) == 2
    assert len(choose_blocks(problem, cluster(1, 1))) == blocks


def test_a_product_takes_a_second_host_for_its_flops_or_for_its_memory():
    def taken(spec, side, resources):
        [step] = Request(spec, [np.broadcast_to(0.0, (side, side))] * 2).steps
        return spread_of([step.product], 3 * 8 * side**2, resources).workers

    assert taken("ik,kj->ij", 4096, cluster(1, 1)) == 2
    assert taken("ik,kj->ij", 1024, cluster(32, 32)) == 32
    assert taken("ik,kj->ij", 1024, cluster(32, 32, memory=10**6)) == 64


@pytest.mark.parametrize(
    ("shape", "grid", "hosts"),
    [((4, 16), (2, 2), (2, 2)), ((16, 4), (2, 2), (2, 2)), ((4, 8, 12), (2, 2, 2), (4, 4)), ((6, 21), (3, 2), (3, 3))],
)
def test_no_arrangement_sends_less_between_hosts(shape, grid, hosts):
    distribution = Distribution.even(shape, grid)
    chosen = hosts_of_blocks(distribution, hosts)
    assert Counter(chosen) == dict(enumerate(hosts))
    least = min(crossing_cells(distribution, each) for each in set(itertools.permutations(chosen)))
    assert cells_between_hosts(distribution, chosen) == crossing_cells(distribution, chosen) == least


@pytest.mark.parametrize(("members", "hosts"), [(2, "cc"), (3, "aaa"), (4, "bbbb"), (6, "bbbbcc"), (7, "bbbbaaa")])
def test_a_gang_takes_the_fewest_hosts_and_leaves_the_large_ones_free(members, hosts):
    team = choose_team(workers(a=3, b=4, c=2), holding(*[None] * members))
    assert "".join(address[0] for address in team) == hosts and len(set(team)) == members


def test_a_gang_goes_to_its_inputs_but_not_to_busy_workers():
    free = workers(a=2, b=2)
    assert choose_team(free, holding("b1", "b0")) == ["b1", "b0"]
    busy = free | {"b0": Candidate("b", (False, 1))}
    assert sorted(choose_team(busy, holding("b1", "b0"))) == ["a0", "a1"]


def test_blocks_leave_their_inputs_only_to_bring_larger_faces_inside_hosts():
    thin, inputs = Distribution.even((4, 16), (2, 2)), holding("a1", "a0", "b1", "b0")
    moved = choose_team(workers(a=2, b=2), inputs, thin)
    assert moved[0][0] == moved[2][0] != moved[1][0] == moved[3][0] and len(set(moved)) == 4
    assert choose_team(workers(a=2, b=2), holding(*moved), thin) == moved
    assert choose_team(workers(a=2, b=2), inputs, replace(thin, chunks=thin.chunks[::-1])) == ["a1", "a0", "b1", "b0"]
