"""A step of the Wilson flow, and the energy with the charge, beside openQCD.

OPENQCD_16 and OPENQCD_20 may each hold two times from two ranks on the same cores, such as 0.47,0.20: the seconds of
`fwd_rk3`, and of `ym_action` with `tcharge`, on 16^3 x 32 and on 20^3 x 40. Our step includes that measurement.
"""

import ast
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import Row, cluster, interleaved, main, seconds
from hpcflow import qcd

STEP, FEW, MANY = 0.02, 2, 12


def tutorial() -> dict:
    """The functions that docs/formulas.md defines, with their imports."""
    page = (Path(__file__).parents[1] / "docs/formulas.md").read_text()
    code = ast.parse("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.S | re.M)))
    code.body = [each for each in code.body if isinstance(each, ast.Import | ast.ImportFrom | ast.FunctionDef)]
    exec(compile(code, "formulas.md", "exec"), names := {})
    return names


def flow(size: int, device: str) -> Iterator[Row]:
    with cluster(device):
        gauge = qcd.generate((size, size, size, 2 * size), 1, "weak", 6.0, 3)
        calls = {steps: partial(qcd.flow, gauge, steps * STEP, STEP) for steps in (0, FEW, MANY)}
        calls |= {("own", steps): partial(tutorial()["wilson_flow"], gauge, STEP, steps) for steps in (FEW, MANY)}
        taken = interleaved({steps: partial(seconds, call) for steps, call in calls.items()}, 3)
    ours = {"a flow step": (taken[MANY] - taken[FEW]) / (MANY - FEW), "the energy with the charge": taken[0]}
    theirs = [float(text) for text in os.environ.get(f"OPENQCD_{size}", "").split(",") if text]
    for number, (what, time) in enumerate(ours.items()):
        name = f"{what} on {size}^3 x {2 * size}"
        if theirs:
            yield Row(name, theirs[number] / time, "x openQCD", 3, note=f"{time:.3f} s against {theirs[number]:.3f} s")
        else:
            yield Row(name, time, "s")
    own = (taken["own", MANY] - taken["own", FEW]) / (taken[MANY] - taken[FEW])
    yield Row(f"a step of the tutorial's flow on {size}^3 x {2 * size}", own, "x the built-in one", 1.25, at_most=True)


if __name__ == "__main__":
    sections = {f"flow{size}": partial(flow, size) for size in (16, 20)}
    main(sections, on_gpu=sections)
