"""Over how many hosts some products spread."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hpcflow.errors import DeviceError
from hpcflow.field import Field
from hpcflow.kernel.arrays import is_array
from hpcflow.program import Resources
from hpcflow.program.spreading import LATENCY, Spread, bandwidth_of, workers_worth_using
from hpcflow.tensor.local.block_product import Product
from hpcflow.tensor.planning.calibration import Machine, Rates, typical_rates
from hpcflow.tensor.planning.placement import Placement
from hpcflow.tensor.planning.search import choose

_LEAST_SHARED_SECONDS = 0.01
"""An estimate gives one worker to products that take a core less time than this."""


def on_fewest_hosts(
    machine: Machine, resources: Resources, products: Sequence[Product], held: int, operands: Sequence[Any] = ()
) -> Machine:
    """The part of the machine that is worth using for the products, whose tensors take `held` bytes.

    Those of the `operands` that are fields would first have to be brought to fewer workers than they have blocks. Those
    in this process must be sent in any case, which leaves less for more hosts to gain.
    """
    if len(resources.hosts) < 2:
        return machine
    fields = [(len(x.blocks), math.prod(x.shape) * x.dtype.itemsize) for x in operands if isinstance(x, Field)]

    sending = sum(x.nbytes for x in operands if is_array(x)) / Rates.read

    def seconds(workers: int) -> float:
        moved = sum(size * max(0, 1 - workers / min(blocks, machine.workers)) for blocks, size in fields)
        # Mailboxes are priced only on one host, though each of several has them too. So they are left out of all.
        part = replace(_part(machine, resources, workers), one_host=False)
        return sending + moved / (workers * bandwidth_of(resources)) + _seconds(products, part)

    workers = workers_worth_using(resources, machine.workers, 2 * held, seconds)
    return machine if workers == machine.workers else _part(machine, resources, workers)


def spread_of(products: Sequence[Product], held: int, resources: Resources) -> Spread:
    """What the products would take of a cluster that was never measured."""
    if (alone := _seconds(products, Machine())) < _LEAST_SHARED_SECONDS:
        resources = replace(resources, workers=1, hosts=())
    whole = replace(Machine.of(resources), rates=typical_rates(resources))
    machine = _part(whole, resources, on_fewest_hosts(whole, resources, products, held).workers)
    cores, seconds = machine.rates.flops / Rates.flops, _seconds(products, machine)
    efficiency = alone / (cores * machine.workers * seconds) if 0 < seconds < math.inf else 1.0
    return Spread(machine.workers, cores, min(efficiency, 1.0))


def _part(machine: Machine, resources: Resources, workers: int) -> Machine:
    """The machine on its first hosts. Its rates were measured on all, so they may be too low for one host."""
    rates, typical = machine.rates, typical_rates(resources)
    if one_host := workers <= max(resources.hosts, default=workers):
        bandwidth, latency = max(rates.bandwidth, typical.bandwidth), min(rates.latency, typical.latency)
    else:
        bandwidth, latency = min(rates.bandwidth, bandwidth_of(resources)), max(rates.latency, LATENCY)
    rates = replace(rates, bandwidth=bandwidth, latency=latency)
    return replace(machine, workers=workers, rates=rates, one_host=one_host)


def _seconds(products: Sequence[Product], machine: Machine) -> float:
    """The time of the products if their operands are spread evenly, which is infinite if one does not fit."""
    total = 0.0
    for product in products:
        shapes = (tuple(product.sizes[index] for index in term) for term in product.inputs)
        placements = tuple(Placement.whole("unknown", shape, product.dtype) for shape in shapes)
        try:
            total += choose(product, (*placements, None), machine).tree.total_seconds
        except DeviceError:
            return math.inf
    return total
