"""The stencil benchmark's problems in other tools. Each function sets one up, and gives one that takes some steps.

All use every core, with the fastest settings that their manuals give.
"""

import logging
import os
from dataclasses import dataclass

import numpy as np

CORES = len(os.sched_getaffinity(0))
WEIGHTS = {1: (-2.0, 1.0), 4: (-205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560)}
DIFFUSION = COURANT_SQUARED = 0.1


@dataclass(frozen=True)
class Case:
    """Heat is u += 0.1 laplace(u) at second order. The wave is u' = 2 u - old + c laplace(u) at eighth."""

    equation: str
    shape: tuple[int, ...]
    dtype: str

    def __str__(self) -> str:
        return f"{self.equation} {'x'.join(map(str, self.shape))} {self.dtype}"

    @property
    def radius(self) -> int:
        return 1 if self.equation == "heat" else 4

    def start(self) -> np.ndarray:
        return np.random.default_rng(0).random(self.shape, self.dtype)

    def padded(self, xp=np) -> list:
        """u, old and c, in zeros."""
        u = xp.pad(xp.asarray(self.start()), self.radius)
        return [u, u.copy(), xp.full_like(u, COURANT_SQUARED)]

    def update(self, u, old, c, number=float):
        """The new value, given `u(offset)`."""
        rank, (centre, *others) = len(self.shape), WEIGHTS[self.radius]
        around = []
        for distance, weight in enumerate(others, 1):
            first, *rest = (
                u(tuple(d * (a == b) for b in range(rank))) for a in range(rank) for d in (-distance, distance)
            )
            around.append(number(weight * (DIFFUSION if self.equation == "heat" else 1)) * sum(rest, first))
        if self.equation == "heat":
            return number(1 + DIFFUSION * rank * centre) * u((0,) * rank) + around[0]
        return number(2) * u((0,) * rank) - old + c * sum(around, number(rank * centre) * u((0,) * rank))

    def sliced(self, u, old, c):
        """The new interior of padded arrays."""

        def window(offset):
            return tuple(slice(self.radius + d, n - self.radius + d) for d, n in zip(offset, u.shape, strict=True))

        inside = window((0,) * u.ndim)
        return inside, self.update(lambda offset: u[window(offset)], old[inside], c[inside])


def devito(case: Case):
    import devito as dv

    dv.configuration["language"], dv.configuration["log-level"] = "openmp", "ERROR"
    grid = dv.Grid(case.shape, tuple(n - 1.0 for n in case.shape), dtype=np.dtype(case.dtype).type)
    u = dv.TimeFunction(name="u", grid=grid, space_order=2 * case.radius, time_order=1 + (case.equation == "wave"))
    u.data[:] = case.start()
    if case.equation == "heat":
        new = u + DIFFUSION * u.laplace
    else:
        c = dv.Function(name="c", grid=grid)
        c.data[:] = COURANT_SQUARED
        new = 2 * u - u.backward + c * u.laplace
    operator = dv.Operator(dv.Eq(u.forward, new), subs=grid.spacing_map, opt="advanced")
    tuned = operator.arguments(time_M=60, nthreads=CORES, autotune=("basic", "runtime"))
    sizes = {name: size for name, size in tuned.items() if name.endswith("_size") and "blk" in name}
    return lambda steps: operator.apply(time_m=1, time_M=steps, nthreads=CORES, **sizes)


def pystencils(case: Case):
    import pystencils as ps

    arrays = case.padded()
    u, old, c = (ps.Field.create_from_numpy_array(name, arrays[0]) for name in ("u", "old", "c"))
    config = ps.CreateKernelConfig(target=ps.Target.CurrentCPU, default_dtype=case.dtype, ghost_layers=case.radius)
    config.cpu.openmp.enable, config.cpu.openmp.num_threads = True, CORES
    config.cpu.vectorize.enable = config.cpu.vectorize.assume_inner_stride_one = True
    kernel = ps.create_kernel(
        [ps.Assignment(old.center, case.update(u.__getitem__, old.center, c.center))], config
    ).compile()
    return _leapfrog(lambda u, old, c: kernel(u=u, old=old, c=c), arrays)


def numba(case: Case):
    """The loops that one would write by hand, from 0 so that no index is tested for its sign."""
    import numba as nb
    import sympy

    logging.getLogger("numba").setLevel(logging.ERROR)
    indices, r = "ijk"[: len(case.shape)], case.radius

    def cell(name, offset=(0, 0, 0)):
        return sympy.Symbol(f"{name}[{', '.join(f'{i} + {r + d}' for i, d in zip(indices, offset, strict=False))}]")

    with sympy.evaluate(False):
        new = case.update(
            lambda offset: cell("u", offset), cell("old"), cell("c"), lambda x: sympy.Symbol(f"real({x})")
        )
    loops = [
        f"for {i} in {'range' if axis else 'prange'}({n}):"
        for axis, (i, n) in enumerate(zip(indices, case.shape, strict=True))
    ]
    lines = ["def step(u, old, c):", *loops, f"{cell('old')} = {new}"]
    names = {"prange": nb.prange, "real": getattr(nb, case.dtype)}
    exec("\n".join(" " * depth + line for depth, line in enumerate(lines)), names)
    return _leapfrog(nb.njit(names["step"], parallel=True, fastmath=True), case.padded())


def slicing(case: Case, xp=np):
    def step(u, old, c):
        inside, new = case.sliced(u, old, c)
        old[inside] = new

    return _leapfrog(step, case.padded(xp))


def map_overlap(case: Case):
    import dask.array as da

    def step(u, old, c):
        inside, new = case.sliced(u, old, c)
        (result := np.empty_like(u))[inside] = new
        return result

    start = da.from_array(case.start(), (max(case.shape[0] // 8, 32), *case.shape[1:]), name=False)

    def take(steps):
        u, old, c = start, start, da.full_like(start, COURANT_SQUARED)
        for _ in range(steps):
            others = (old, c) if case.equation == "wave" else ()
            function = step if others else lambda u: step(u, u, u)
            u, old = da.map_overlap(function, u, *others, depth=case.radius, boundary=0, meta=start._meta), u
        u.persist(scheduler="threads", num_workers=CORES)

    return take


def _leapfrog(step, arrays):
    def take(steps):
        for _ in range(steps):
            step(*arrays)
            arrays[:2] = arrays[1::-1]
        return arrays[0]

    return take
