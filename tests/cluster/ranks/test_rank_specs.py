"""Dividing hosts among their ranks, and choosing the network between them."""

from ipaddress import IPv4Interface

import pytest

from hpcflow.cluster.launcher import Launch, find_launch
from hpcflow.cluster.ranks.rank_specs import Interface, RankSurvey, addresses_of, divide_hosts
from hpcflow.cluster.workers.gpu_probe import Card
from hpcflow.errors import InputError

GIB = 1 << 30


def rank(host, cores, **more):
    return RankSurvey(host, frozenset(cores), 12 * GIB, **more)


def test_ranks_divide_the_cores_that_they_share_and_keep_those_that_are_their_own():
    unbound, bound = [rank("a", range(900, 904))] * 2, [rank("b", [900, 901]), rank("b", [902, 903])]
    specs = divide_hosts([unbound[0], bound[0], unbound[1], bound[1], *[rank("c", [900, 901])] * 3], 2, None)
    assert [spec.cores for spec in specs] == [(900, 901), (900, 901), (902, 903), (902, 903), (), (), ()]
    assert [spec.memory // GIB for spec in specs] == [6, 6, 6, 6, 4, 4, 4]


def test_ranks_take_the_cards_in_turn_and_those_confined_to_one_have_all_of_it():
    both = Card("0", "A", 80, "01:00"), Card("1", "A", 80, "02:00")
    confined = [rank("b", [k], cards=(Card("0", "A", 80, f"0{k}:00"),)) for k in (1, 2)]
    specs = divide_hosts([*(rank("a", [k], cards=both) for k in range(3)), *confined], None, None)
    found = [(spec.cards[0].bus, spec.device_memory) for spec in specs]
    assert found == [("01:00", 40), ("02:00", 80), ("01:00", 40), ("01:00", 80), ("02:00", 80)]


def test_the_network_is_the_fastest_that_joins_the_hosts():
    def host(k):
        found = {"docker0": ("172.17.0.1/16", 200), "eth0": (f"10.1.0.{k}/16", 1), "ib0": (f"10.2.0.{k}/16", 100)}
        interfaces = tuple(Interface(name, IPv4Interface(at), speed) for name, (at, speed) in found.items())
        return rank(f"node{k}", [0], interfaces=interfaces)

    ranks = [host(1), host(1), host(2)]
    assert addresses_of(ranks, None) == ["10.2.0.1", "10.2.0.1", "10.2.0.2"]
    assert addresses_of(ranks, "eth0") == ["10.1.0.1", "10.1.0.1", "10.1.0.2"]
    with pytest.raises(InputError, match="node1 has no network interface 'ib1'; it has docker0, eth0, ib0"):
        addresses_of(ranks, "ib1")


STEP = {"SLURM_PROCID": "1", "SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "4"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (STEP, Launch(1, 4)),
        (STEP | {"PMI_RANK": "5", "PMI_SIZE": "8"}, Launch(5, 8)),
        (STEP | {"SLURM_PTY_PORT": "1"}, None),
        (STEP | {"SLURM_PTY_PORT": "1", "OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}, Launch(0, 2)),
    ],
)
def test_the_innermost_launcher_counts_and_an_interactive_shell_is_none(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert find_launch() == expected
