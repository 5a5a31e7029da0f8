"""The op `qcd.measure`, which computes a user's own formulas."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pydantic import Field

from hpcflow.errors import Mistake
from hpcflow.ops.builtin.python import Keywords, UserCode, signature_mistakes
from hpcflow.ops.builtin.qcd.arguments import GAUGE_FILES, GivesGauge
from hpcflow.ops.core.declaration import Cost
from hpcflow.ops.core.sketch import sketch_of
from hpcflow.ops.user_code.file_arguments import items_in, with_paths

_SECONDS_A_BYTE = 2e-9
"""About what a step of smearing takes on one core, for each byte of the field."""


class Measure(
    GivesGauge, name="qcd.measure", runs="hpcflow.ops.user_code.run_formulas:measure_step", exports=GAUGE_FILES
):
    """Call your own function of lattice fields, written in `hpcflow.lattice`. The work is compiled and distributed.

    It returns numbers, arrays, fields, or lists and dicts of them. No field is gathered.
    """

    call: UserCode
    """`file.py:function`. The function counts in the key, as that of a `python` step does."""
    given: Keywords = Field(default_factory=dict, alias="with")
    """Its keyword arguments. A gauge field `U` has the links `U[mu]`, and a quark is a spin-colour matrix."""

    def mistakes(self) -> Iterator[Mistake]:
        return signature_mistakes(self.call, dict.fromkeys(self.given, "with"))

    def cost(self, workers: int) -> Cost:
        fields = (sketch_of(item) for item in items_in(self.given))
        size = sum(field.nbytes for field in fields if len(field.shape or ()) >= 4)
        return Cost(size * _SECONDS_A_BYTE, size, "for one pass over its fields", is_least=True)

    def arguments(self) -> dict[str, Any]:
        return {"code": self.call, "given": with_paths(self.given)}
