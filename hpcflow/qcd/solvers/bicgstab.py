"""BiCGStab on S e = r, in three passes over the fields and three reductions an iteration.

    v = S p,   alpha = rho / (w, v),   s = r - alpha v,   u = S s,   omega = (u, s) / |u|^2
    e += alpha p + omega s,   r = s - omega u,   rho = (w, r),   p = r + beta (p - omega v)

The shadow vector w is noise that all right-hand sides share. The usual w = r breaks down at once on a point source.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from hpcflow.kernel import Array, Buffer, Complex, Value, select
from hpcflow.program import Block, Phase, Run, read, update, zeros
from hpcflow.qcd.fermions.dslash.clover_term import Diagonal
from hpcflow.qcd.fermions.dslash.links import Links
from hpcflow.qcd.fermions.dslash.schur import Inputs, dirac_components
from hpcflow.qcd.fermions.dslash.simd_layout import EVEN, SINGLE, SPINOR
from hpcflow.qcd.fermions.dslash.site_kernel import SITES, Site, Sum, launch_site_kernel
from hpcflow.qcd.fermions.dslash.site_tables import SiteTables
from hpcflow.qcd.fermions.operator import DiracOperator
from hpcflow.qcd.solvers.krylov import (
    PARTIALS,
    KrylovMethod,
    apply_schur,
    count_iteration,
    direction_after_update,
    on_even,
)
from hpcflow.qcd.solvers.solver_scalars import RhsScalars, reduce_and_update

MAX_STAGNATION = 200
"""After this many iterations without a new lowest residual, the method stops for a reliable update."""
_GOLDEN_RATIO = 0x9E3779B97F4A7C15
"""2^64 over the golden ratio, the usual multiplier of such a hash as `_noise` has."""


class _Dot:
    """The inner product (a, b), as two sums."""

    def __init__(self) -> None:
        self.parts = [Sum(), Sum()]

    def add(self, a: Complex, b: Complex) -> None:
        self.parts[0].add_real_part(a, b)
        self.parts[1].add_imaginary_part(a, b)


def _prepare(operator: DiracOperator) -> Iterator[Phase]:
    yield zeros(*(operator.spinor(name, operator.sloppy, EVEN) for name in "uv"))
    yield Run(
        _shadow,
        SITES,
        operator.shared_field("w", SPINOR, operator.shared_precision(operator.sloppy), EVEN),
        label="prepare",
    )


def _resume() -> Iterator[Phase]:
    yield on_even(_bicgstab_resume, update("p"), read("r"), read("w"), read("scalars"), partials=PARTIALS)
    yield from reduce_and_update(_bicgstab_rho, 2, EVEN)


def _iterate(operator: DiracOperator, max_iterations: int) -> Iterator[Phase]:
    yield from apply_schur(operator, _bicgstab_first, "p", update("v"), read("p"), read("w"))
    yield from reduce_and_update(_bicgstab_alpha, 2, EVEN)
    yield on_even(_bicgstab_halfway, update("r"), read("v"), read("scalars"))
    yield from apply_schur(operator, _bicgstab_second, "r", update("u"), read("r"), read("w"))
    yield from reduce_and_update(_bicgstab_omega, 7, EVEN)
    yield on_even(_bicgstab_step, *map(update, "erp"), *map(read, "uv"), read("scalars"), partials=PARTIALS)
    yield from reduce_and_update(_bicgstab_count, 1, EVEN, max_iterations, flag="done")


def _shadow(block: Block, sites: SiteTables, w: Array) -> None:
    launch_site_kernel(block, sites, w, np.uint64(block.index), at_site=_noise, parity=EVEN, precision=None)


def _noise(site: Site, w: Buffer, block: Value) -> None:
    """Fill the shadow vector with random signs, which are the bits of a multiply-and-shift hash of the site."""
    bits = site.plain_index().astype(np.uint64) + (block << 32) + 1
    for _ in range(3):
        bits = bits * _GOLDEN_RATIO
        bits ^= bits >> 32
    signs = [select((bits >> k) & 1, np.float32(1), -1) for k in range(2 * SPINOR)]
    site.shared(w, SPINOR).overwrite(map(Complex, signs[::2], signs[1::2]))


def _bicgstab_resume(site: Site, p: Buffer, r: Buffer, w: Buffer, scalars: Buffer) -> list[Sum]:
    """Set p after a reliable update, and sum rho = (w, r)."""
    direction, residual, shadow, rho = site.spinor(p), site.spinor(r), site.shared(w, SPINOR), _Dot()
    for k in range(SPINOR):
        direction[k] = direction_after_update(site, scalars, direction[k], residual[k])
        rho.add(shadow[k], residual[k])
    return rho.parts


def _bicgstab_first(
    site: Site,
    inputs: Inputs,
    diagonal: Diagonal,
    scalars: Buffer,
    v: Buffer,
    p: Buffer,
    w: Buffer,
    *,
    links: Links,
    dagger: bool,
) -> list[Sum]:
    """v = S p, and the sum (w, v)."""
    out, shadow, overlap = site.spinor(v), site.shared(w, SPINOR), _Dot()
    for k, z in enumerate(dirac_components(site, inputs, p, diagonal, links, dagger)):
        out.store(k, z, site.schedule.stream)
        overlap.add(shadow[k], z)
    return overlap.parts


def _bicgstab_halfway(site: Site, r: Buffer, v: Buffer, scalars: Buffer) -> None:
    """s = r - alpha v, stored in r."""
    residual, moved, alpha = (
        site.spinor(r),
        site.spinor(v),
        RhsScalars(scalars, site.rhs).complex("alpha").astype(SINGLE),
    )
    for k in range(SPINOR):
        residual[k] = residual[k].plus(-alpha, moved[k])


def _bicgstab_second(
    site: Site,
    inputs: Inputs,
    diagonal: Diagonal,
    scalars: Buffer,
    u: Buffer,
    s: Buffer,
    w: Buffer,
    *,
    links: Links,
    dagger: bool,
) -> list[Sum]:
    """u = S s, and the sums (u, s), (w, s), (w, u) and |u|^2."""
    out, residual, shadow = site.spinor(u), site.spinor(s), site.shared(w, SPINOR)
    us, ws, wu, norm = _Dot(), _Dot(), _Dot(), Sum()
    for k, z in enumerate(dirac_components(site, inputs, s, diagonal, links, dagger)):
        out.store(k, z, site.schedule.stream)
        us.add(z, residual[k])
        ws.add(shadow[k], residual[k])
        wu.add(shadow[k], z)
        norm.add_real_part(z, z)
    return [*us.parts, *ws.parts, *wu.parts, norm]


def _bicgstab_step(site: Site, e: Buffer, r: Buffer, p: Buffer, u: Buffer, v: Buffer, scalars: Buffer) -> list[Sum]:
    """Update e, r and p, and sum |r|^2."""
    solution, residual, direction, second, first = map(site.spinor, (e, r, p, u, v))
    alpha, beta, omega = (
        RhsScalars(scalars, site.rhs).complex(name).astype(SINGLE) for name in ("alpha", "beta", "omega")
    )
    norm = Sum()
    for k in range(SPINOR):
        solution[k] = solution[k].plus(alpha, direction[k]).plus(omega, residual[k])
        residual[k] = new = residual[k].plus(-omega, second[k])
        direction[k] = new.plus(beta, direction[k].plus(-omega, first[k]))
        norm.add_real_part(new, new)
    return [norm]


def _bicgstab_rho(rhs: RhsScalars, sums: Sequence[Value]) -> None:
    rhs["rho"] = Complex(*sums)


def _bicgstab_alpha(rhs: RhsScalars, sums: Sequence[Value]) -> None:
    rhs.set_while_active("alpha", rhs.complex("rho") / Complex(*sums))


def _bicgstab_omega(rhs: RhsScalars, sums: Sequence[Value]) -> None:
    us, ws, wu = map(Complex, sums[0:6:2], sums[1:6:2])
    omega = us / select(sums[6] == 0, 1.0, sums[6])
    rho = ws - omega * wu
    rhs.set_while_active("omega", omega)
    rhs.set_while_active("beta", rho * rhs.complex("alpha") / (rhs.complex("rho") * omega))
    rhs["rho"] = rho


def _bicgstab_count(rhs: RhsScalars, sums: Sequence[Value], max_iterations: Value) -> Value:
    lower = sums[0] < rhs["r2_lowest"]
    rhs["r2_lowest"], rhs["stagnation"] = (
        select(lower, sums[0], rhs["r2_lowest"]),
        select(lower, 0.0, rhs["stagnation"] + 1),
    )
    goes_on = count_iteration(rhs, sums[0], max_iterations)
    rhs["active"] = rhs.active & (rhs["stagnation"] < MAX_STAGNATION)
    return goes_on & rhs.active


BICGSTAB = KrylovMethod("bicgstab", _prepare, _resume, _iterate)
