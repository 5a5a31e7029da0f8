"""The ops that contract propagators."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pydantic import Field

from hpcflow.errors import Mistake
from hpcflow.lattice import extents
from hpcflow.ops.builtin.qcd.arguments import (
    Quark,
    dims_of,
    quark_facts,
    sites_of,
)
from hpcflow.ops.core.declaration import Cost, Op
from hpcflow.ops.core.library_checks import checked
from hpcflow.ops.core.sketch import Sketch
from hpcflow.qcd import argument_rules, quark_compatibility
from hpcflow.validation import Integer


class _Correlator(Op):
    quark: Quark
    momentum: list[Integer] | list[list[Integer]] = Field([0, 0, 0])
    """Three integers n, for exp(-2 pi i n.(x - x_source)/L). A list of such adds a dimension before time."""

    def _momentum_mistakes(self, *quarks: Sketch) -> Iterator[Mistake]:
        return checked("momentum", quark_compatibility.check_momentum, self.momentum, *map(quark_facts, quarks))

    def _sketch(self, **labels: list[Any]) -> Sketch:
        if (momenta := extents.momenta(self.momentum)).ndim == 2:
            labels["momentum"] = [" ".join(map(str, n)) for n in momenta.tolist()]
        shape = self.quark.shape and (*map(len, labels.values()), self.quark.shape[0])
        return Sketch("array", shape, "complex128", axes=(*labels, "t"), labels=labels)


class Meson(_Correlator, name="qcd.meson", runs="hpcflow.qcd:meson", gives="array"):
    """The complex correlator C(t) of antiquark Gamma quark, with t counted from the source."""

    antiquark: Quark | None = None
    """Another propagator from the same source and gauge configuration. By default the quark."""
    gamma: str | Integer | list[str | Integer] = "g5"
    """`g5`, `identity`, `gx`, `gxg5`, `gxgy` and so on, or `gi` for the mean over x, y and z. A list, or `all`
    for the 16 channels, adds a first dimension. A channel that a twisted mass changes is written as `twisted_gi`,
    which says that it is in the twisted basis."""

    def mistakes(self) -> Iterator[Mistake]:
        quarks = self.quark, self.antiquark or self.quark
        yield from self._momentum_mistakes(*quarks)
        yield from checked("gamma", quark_compatibility.check_basis, self.gamma, *map(quark_facts, quarks))
        yield from checked("antiquark", quark_compatibility.check_pair, *map(quark_facts, quarks))
        other = self.antiquark and dims_of(self.antiquark)
        yield from checked("antiquark", argument_rules.check_same_lattice, quark=dims_of(self.quark), antiquark=other)

    def sketch(self) -> Sketch:
        names = [name for name, _ in argument_rules.meson_channels(self.gamma)]
        return self._sketch(gamma=names) if isinstance(self.gamma, list) or len(names) > 1 else self._sketch()

    def cost(self, workers: int) -> Cost:
        matrices = sum(len(members) for _, members in argument_rules.meson_channels(self.gamma))
        return Cost(sites_of(self.quark) * (2 + matrices) * 1e-7, self.quark.nbytes * (2 if self.antiquark else 1))


class Nucleon(_Correlator, name="qcd.nucleon", runs="hpcflow.qcd:nucleon", gives="array"):
    """The complex correlator C(t) of u (u^T C g5 d) with positive parity, with t counted from the source."""

    def mistakes(self) -> Iterator[Mistake]:
        yield from self._momentum_mistakes(self.quark)
        yield from checked("quark", quark_compatibility.check_nucleon, quark_facts(self.quark))

    def sketch(self) -> Sketch:
        return self._sketch()

    def cost(self, workers: int) -> Cost:
        return Cost(sites_of(self.quark) * 2e-6, self.quark.nbytes)
