"""The products of links along the straight lines that cross each block.

A formula would compute such a line from every site on it, so this is a kernel of its own.
"""

from __future__ import annotations

import math

from hpcflow.field import Distribution, Field
from hpcflow.kernel import Array, Buffer, Thread, Value, loop
from hpcflow.lattice.kernels import su3
from hpcflow.program import Block, Job, Program, Run, create_field, read
from hpcflow.qcd.fields import COMPLEX, Gauge
from hpcflow.qcd.plain_layout import each_site, launch_on_sites, link, link_at

_CELL = 3, 3
_SITES_AHEAD, _PER_CACHE_LINE = range(8, 16), 4


def lines_across_blocks(U: Gauge, mu: int) -> Job[Field]:
    """The lines along mu, on a lattice that has one site for each block in that direction."""
    chunks = list(U.links.distribution.chunks)
    chunks[3 - mu] = (1,) * len(chunks[3 - mu])
    thin = Distribution(tuple(chunks))
    phases = [Run(_multiply, create_field("lines", thin, COMPLEX, _CELL), read("links"), mu)]
    outcome = yield Program("lines", len(thin), phases, {"links": U.links.blocks}, ["lines"])
    return Field(thin, outcome.outputs["lines"], COMPLEX, _CELL)


def _multiply(block: Block, lines: Array, links: Array, mu: int) -> None:
    length, apart = links.shape[3 - mu], math.prod(links.shape[4 - mu : 4])
    launch_on_sites(block.device, multiply_lines, lines.size // su3.ELEMENTS, lines, links, mu, length, apart)


def multiply_lines(
    thread: Thread, count: Value, lines: Buffer, links: Buffer, mu: Value, length: Value, apart: Value
) -> None:
    """A line has `length` sites, which lie so many sites `apart` in the block."""
    for line, _ in each_site(thread, count):
        first = line + line // apart * (apart * (length - 1))
        product = su3.MatrixVar(link(links, first, mu))
        for k in loop(1, length):
            site = first + k * apart
            _prefetch_later_lines(link_at(links, site, mu))
            product.set(su3.multiply(product.get(), link(links, site, mu)))
        su3.store(lines.at(line * su3.ELEMENTS), product.get())


def _prefetch_later_lines(here: Buffer) -> None:
    """Ask a CPU for the same link of the lines that follow, since it cannot foresee so long a stride."""
    for site in _SITES_AHEAD:
        for element in range(0, su3.ELEMENTS, _PER_CACHE_LINE):
            here.prefetch(4 * su3.ELEMENTS * site + element)
