"""The op `kernel.launch`, which runs a user's own kernel."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from hpcflow.errors import HpcflowError, Mistake
from hpcflow.formula import evaluate, parse
from hpcflow.ops.builtin.python import UserCode, signature_mistakes
from hpcflow.ops.core.arguments import Array
from hpcflow.ops.core.declaration import Op
from hpcflow.ops.core.sketch import Sketch
from hpcflow.validation import Arguments, Natural

if TYPE_CHECKING:
    from hpcflow.kernel import Spec


class Output(Arguments):
    shape: list[Natural] = Field(default_factory=list)
    dtype: Literal["float64", "float32", "complex128", "complex64", "int64", "int32", "bool"] = "float64"


class Launch(
    Op,
    name="kernel.launch",
    runs="hpcflow.ops.user_code.run_kernel:launch_kernel",
    gives="record",
    formulas=("threads",),
):
    """Run your own kernel on the worker's CPU or GPU, with every index checked. The result is each of `out` by name."""

    call: UserCode
    """`file.py:function`. Its first parameter is the thread, and the others are named under `with` and `out`."""
    threads: str = "par()"
    """The hierarchy, such as `"par(4, con(32, mem(256)))"`. It may use params and axes."""
    given: dict[str, Array] = Field(default_factory=dict, alias="with")
    """Numbers, and arrays to read."""
    out: dict[str, Output]
    """The `shape` and `dtype` of each array to write, which starts as zeros."""

    def mistakes(self) -> Iterator[Mistake]:
        names = dict.fromkeys([*self.call.signature[0][:1], *self.given], "with") | dict.fromkeys(self.out, "out")
        yield from signature_mistakes(self.call, names)
        for name in self.given.keys() & self.out.keys():
            yield Mistake(f"'{name}' stands under both `with` and `out`: rename one", ("out", name))
        try:
            self.spec()
        except HpcflowError as error:
            yield Mistake(str(error), ("threads",), getattr(error, "offset", 0))

    def spec(self) -> Spec:
        from hpcflow.kernel import Spec, TraceError, con, hw_scope, mem, par
        from hpcflow.kernel.ir.hardware_mapping import map_levels

        names = {**self.scope, "hw_scope": dict(hw_scope.__members__)}
        spec = evaluate(parse(self.threads), names, {"par": par, "con": con, "mem": mem})
        if not isinstance(spec, Spec):
            raise TraceError(f"expected par(...) or con(...), but found {self.threads!r}")
        map_levels(spec, 1, lockstep=False)
        return spec

    def sketch(self) -> Sketch:
        return Sketch.record(**{name: Sketch("array", tuple(out.shape), out.dtype) for name, out in self.out.items()})

    def arguments(self) -> dict[str, Any]:
        plain = super().arguments()
        return {"code": self.call, "spec": self.spec(), "given": plain["given"], "out": plain["out"]}
