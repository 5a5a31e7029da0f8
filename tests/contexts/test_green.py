"""Parts of a GPU, on a model of the driver's rules. tests/cluster/test_gpu.py has the same on a card."""

import sys
from types import SimpleNamespace

import pytest

from hpcflow.contexts.rules import lifecycle
from hpcflow.contexts.worker import green_contexts
from hpcflow.errors import DeviceError
from tests.contexts.simulation import Simulation


class Card:
    """132 multiprocessors, of which 120 can be split off. No two splits deal them out alike."""

    name, sm_count, numbers, origin, splits = "Model", 132, range(132), 0, 0

    def __init__(self, most=120):
        self.resources, self.most = SimpleNamespace(sm=self), most

    def set_current(self):
        pass

    def split(self, options):
        if sum(options.count) > self.most:
            raise RuntimeError("CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION")
        self.splits += 1
        pool = [(k + 5 * self.splits) % 120 for k in range(120)]
        return [SimpleNamespace(origin=self.splits, numbers=[pool.pop() for _ in range(n)]) for n in options.count], []

    def create_context(self, options):
        assert len({part.origin for part in options.resources}) == 1
        numbers = {number for part in options.resources for number in part.numbers}
        return SimpleNamespace(numbers=numbers, create_stream=lambda: SimpleNamespace(handle=3))


@pytest.fixture
def card(monkeypatch):
    card = Card()
    core = SimpleNamespace(Device=lambda _: card, ContextOptions=SimpleNamespace, SMResourceOptions=SimpleNamespace)
    cuda = SimpleNamespace(runtime=SimpleNamespace(getDevice=int), ExternalStream=int)
    monkeypatch.setitem(sys.modules, "cuda.core", core)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
    yield card
    green_contexts._green_stream.cache_clear()
    green_contexts._slices.cache_clear()


def owned(context):
    return green_contexts._green_stream(*lifecycle.gpu_part(context))[-1].numbers


def test_parts_of_any_sizes_are_disjoint_and_stay_where_they_are(card):
    sim = Simulation()
    a, b, c = (sim.define(name, multiprocessors=count) for name, count in (("a", 16), ("b", 9), ("c", 40)))
    before = [owned(context) for context in (a, b, c)]
    assert [len(part) for part in before] == [16, 16, 40] and len(set().union(*before)) == 72
    assert owned(sim.define("child", parent="c")) == before[2]

    lifecycle.close(sim.state, a, "deleted")
    large, small = sim.define("large", multiprocessors=24), sim.define("small", multiprocessors=8)
    sim.define("b", priority=1)
    assert [owned(b), owned(c)] == before[1:] and owned(small) < before[0]
    assert len(owned(b) | owned(c) | owned(large) | owned(small)) == 16 + 40 + 24 + 8


def test_a_full_card_is_shared_and_too_much_is_refused(card):
    sim = Simulation()
    assert [len(owned(sim.define(f"c{count}", multiprocessors=count))) for count in (96, 64, 128)] == [96, 64, 132]
    with pytest.raises(DeviceError, match="asks for 133 multiprocessors, and Model has 132"):
        owned(sim.define("greedy", multiprocessors=133))


def test_a_card_that_cannot_be_split_is_not_taken_whole(card):
    card.most = 0
    with pytest.raises(DeviceError, match="cannot be divided: CUDA_ERROR_INVALID"):
        owned(Simulation().define("a", multiprocessors=16))
