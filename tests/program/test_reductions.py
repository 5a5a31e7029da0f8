"""The reduction tree, and what a member of a wide gang is sent."""

import math
import pickle
import queue
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from hpcflow.program import AllReduce, Exchange, Message, Part, Program, Repeat, Run, run, scope, update
from hpcflow.program.lowering.member_programs import member_programs
from hpcflow.program.lowering.reduction_tree import reduction_tree
from hpcflow.program.lowering.routing import Router, owners_of
from hpcflow.program.transports.interface import Transport


class Queues(Transport):
    def __init__(self, rank, queues):
        self.rank, self.queues = rank, queues

    def send(self, peer, channel, arrays):
        self.queues[self.rank, peer].put(arrays)

    def receive(self, peer, channel, like):
        return self.queues[peer, self.rank].get(timeout=20)


def bracketed(left, right):
    return np.array(f"({left} {right})", "U200")


@pytest.mark.parametrize(
    "expected", ["0", "(0 1)", "((0 1) 2)", "(((0 1) 2) (3 4))", "((((0 1) 2) ((3 4) 5)) (((6 7) 8) (9 10)))"]
)
def test_any_number_of_members_combines_the_blocks_in_the_same_order(expected):
    blocks = len(expected.split())
    for members in range(1, blocks + 1):
        queues = {(a, b): queue.Queue() for a in range(members) for b in range(members)}

        def member(rank, members=members, queues=queues):
            router = Router(owners_of(blocks, members), rank, dict.fromkeys(range(members), Queues(rank, queues)))
            return str(router.reduce(bracketed, [np.array(str(block), "U200") for block in router.mine]))

        with ThreadPoolExecutor(members) as threads:
            assert list(threads.map(member, range(members))) == [expected] * members
        assert all(each.empty() for each in queues.values())


@pytest.mark.parametrize(("blocks", "members"), [(129, 129), (1000, 1000), (1024, 1024), (1024, 256), (100, 37)])
def test_each_round_pairs_its_sends_with_its_receives_and_there_are_few_of_both(blocks, members):
    owners, sent, received = owners_of(blocks, members), defaultdict(set), defaultdict(set)
    for rank in range(members):
        rounds = reduction_tree(owners, rank).rounds
        assert len(rounds) <= math.ceil(math.log2(members if blocks % members == 0 else blocks))
        for join in (join for joins in rounds for join in joins):
            assert len(join.targets) <= 2
            sent[join.own] |= {(rank, target) for target in join.targets}
            received[join.other] |= {(join.source, rank)} if join.source is not None else set()
    assert {node: pairs for node, pairs in sent.items() if pairs} == {n: p for n, p in received.items() if p}


@pytest.mark.parametrize("lowering", ["graph", "gang"])
def test_both_lowerings_add_over_the_tree(client, lowering):
    a, b, c, d = values = list(np.random.default_rng(2).normal(size=(4, 64)))

    def adding():
        return (yield Program("sum", 4, [AllReduce("x")], {"x": values}, scalars=["x"])).scalars["x"]

    np.testing.assert_array_equal(run(adding, lowering), [(a + b) + (c + d)] * 4)


def test_listed_messages_and_phases_of_other_members_are_not_sent():
    def size(blocks):
        ring = Exchange([Message(Part(b, "x"), Part((b + 1) % blocks, "y")) for b in range(blocks)])
        body = [*ring.phases, *(Run(print, update("x"), only=[b]) for b in range(blocks))]
        program = Program("ring", blocks, scope("inner", [Repeat(body, limit=2)]))
        return len(pickle.dumps(member_programs(program, [[b] for b in range(blocks)])[2]))

    assert size(200) == size(4)
