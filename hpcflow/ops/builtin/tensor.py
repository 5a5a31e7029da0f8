"""Tensor contractions and equations."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, Discriminator, Field, Tag, ValidationInfo, model_validator

from hpcflow.errors import InputError, Mistake
from hpcflow.ops.array_files.opening import ArrayFile
from hpcflow.ops.builtin.array import count_in_key
from hpcflow.ops.core.arguments import Array, InputPath, Takes, Unkeyed
from hpcflow.ops.core.declaration import Cost, Op
from hpcflow.ops.core.library_checks import checked
from hpcflow.ops.core.planner_hooks import HasPlannerHooks
from hpcflow.ops.core.sketch import Sketch
from hpcflow.tensor import Machine, Plan
from hpcflow.tensor.contraction_path import PathStep, steps_of
from hpcflow.tensor.einsum_spec import check_spec
from hpcflow.tensor.equation_systems.ambiguity import is_clear_for_any_tensors
from hpcflow.tensor.equation_systems.dataflow import LoopStage
from hpcflow.tensor.equation_systems.solving import USUAL_PASSES, compile_cached, estimate, main_products, seconds_of
from hpcflow.tensor.equation_systems.system import ITERATIONS, CompiledSystem, History, System, TensorType
from hpcflow.tensor.operands import DiskArray
from hpcflow.tensor.planning.hosts import spread_of
from hpcflow.tensor.planning.placement import Placement
from hpcflow.tensor.planning.search import Constraints
from hpcflow.tensor.request import check_factor
from hpcflow.tensor.semiring import operation_of, semiring_of
from hpcflow.validation import Arguments, Count, FormulaText, validated


def _checked_operation(text: str) -> str:
    operation_of(text)
    return text


def _form(value: Any) -> str:
    return "mapping" if isinstance(value, Mapping | Arguments) else "value"


def _tensor_type(array: Sketch) -> TensorType | None:
    return None if array.shape is None or array.dtype is None else (array.shape, np.dtype(array.dtype))


def _number(factor: Sketch) -> Any:
    """The value of `alpha` or `beta`. If it is yet to be computed, any number of its type stands in for it."""
    return np.asarray(2 if factor.value is None else factor.value, factor.dtype).item()


class OwnSemiring(Arguments):
    add: Annotated[str, AfterValidator(_checked_operation)]
    """A formula of `a` and `b`, associative and commutative."""
    multiply: Annotated[str, AfterValidator(_checked_operation)]
    """A formula of `a` and `b`."""
    zero: float
    """The identity of `add`."""


class OnDisk(Arguments):
    path: InputPath
    """A Zarr, HDF5, NetCDF or .npy file, which is read a panel at a time."""
    dataset: str | None = None
    """Which array of the file, if it has several."""

    @model_validator(mode="after")
    def _complete_key(self, info: ValidationInfo) -> Self:
        with suppress(InputError):  # The op's `sketch` reports it.
            count_in_key(ArrayFile(self.path, self.dataset).header(), info)
        return self

    def stored(self) -> DiskArray:
        return DiskArray.of(ArrayFile(self.path, self.dataset).open)


Operand = Annotated[Annotated[Array, Tag("value")] | Annotated[OnDisk, Tag("mapping")], Discriminator(_form)]
SemiringName = Literal["plus-times", "min-plus", "max-plus", "max-times", "or-and"]


class Contract(Op, name="tensor.contract", runs="hpcflow.tensor:contraction", gives="array", bulky=True):
    """`alpha * einsum(spec, *operands) + beta * into`, in a semiring. `hpcflow plan` shows its plan."""

    spec: str
    """As for `numpy.einsum`, such as `"ik,kj->ij"`."""
    operands: list[Operand] = Field(min_length=1)
    """Arrays, or `{path, dataset}` for one that stays on disk and may be larger than memory."""
    semiring: Annotated[
        Annotated[SemiringName, Tag("value")] | Annotated[OwnSemiring, Tag("mapping")], Discriminator(_form)
    ] = "plus-times"
    """A name, or your own `{add: "max(a, b)", multiply: "min(a, b)", zero: -.inf}`."""
    alpha: Array | None = None
    """A number that multiplies the contraction."""
    beta: Array | None = None
    """A number that multiplies `into`."""
    into: Array | None = None
    """An array of the result's shape, which is added. It does not change."""

    def mistakes(self) -> Iterator[Mistake]:
        for name, factor in (("alpha", self.alpha), ("beta", self.beta)):
            yield from checked(name, check_factor, name, (factor and factor.shape) or ())
        yield from checked("spec", check_spec, self.spec, len(self.operands))

    def sketch(self) -> Sketch:
        if (steps := self._steps()) is None:
            return Sketch("array")
        product = steps[-1].product
        return Sketch("array", product.shape, product.dtype.name, axes=product.output)

    def cost(self, workers: int) -> Cost:
        if (steps := self._steps()) is None:
            return Cost()
        placements = [placement for placement in self._placements() if placement]
        plan = Plan.of(steps, placements, Machine(workers), Constraints())
        held = sum(placement.nbytes for placement in placements if placement.kind != "on_disk")
        memory = held + self.sketch().nbytes
        spread = partial(spread_of, [step.product for step in steps], memory)
        return Cost(plan.seconds * workers, memory, str(plan), flops=plan.flops, spread=spread)

    def arguments(self) -> dict[str, Any]:
        given = super().arguments()
        pairs = zip(self.operands, given["operands"], strict=True)
        given |= {name: np.asarray(given[name]).item() for name in ("alpha", "beta") if given[name] is not None}
        return given | {"operands": [each.stored() if isinstance(each, OnDisk) else value for each, value in pairs]}

    def _placements(self) -> list[Placement | None]:
        def placement(operand: Sketch | OnDisk) -> Placement | None:
            if isinstance(operand, OnDisk):
                return Placement("on_disk", (stored := operand.stored()).cut, stored.dtype)
            return (tensor_type := _tensor_type(operand)) and Placement.whole("unknown", *tensor_type)

        return [placement(each) for each in (*self.operands, self.into) if each is not None]

    def _steps(self) -> tuple[PathStep, ...] | None:
        """The contraction's steps, or None while a shape or a type is unknown."""
        placements, factors = self._placements(), (self.alpha, self.beta)
        known = [(placement.cut.shape, placement.dtype) for placement in placements if placement]
        if len(known) < len(placements) or any(factor and not factor.dtype for factor in factors):
            return None
        semiring = semiring_of(self.semiring if isinstance(self.semiring, str) else dict(self.semiring))
        alpha, beta = (factor and _number(factor) for factor in factors)
        operands, into = tuple(known[: len(self.operands)]), self.into and known[-1]
        return steps_of(self.spec, operands, semiring, alpha, beta, into)


def _tensors(record: Sketch, prefix: str = "") -> Iterator[tuple[str, TensorType | None]]:
    """The shape and type of each tensor in a record, by name. They are None where they are not known yet."""
    if record.parts is None:
        yield prefix, None
    for name, part in (record.parts or {}).items():
        if part.kind == "list":
            raise InputError(f"the tensor {prefix}{name} must hold numbers, in rows of one length")
        if part.kind in ("array", "any"):
            yield prefix + name, _tensor_type(part)
        elif part.parts is not None:
            yield from _tensors(part, f"{prefix}{name}.")


def _compiled(system: System, tensors: Sketch, scope: Mapping[str, Any]) -> CompiledSystem | None:
    given = dict(_tensors(tensors))
    known = {name: tensor_type for name, tensor_type in given.items() if tensor_type}
    return compile_cached(system, known, scope) if len(known) == len(given) else None


def results_of(system: System, tensors: Sketch, scope: Mapping[str, Any]) -> Sketch:
    """The sketch of what a system of equations gives."""
    parts = dict.fromkeys(system.result_names(), Sketch("array"))
    if compiled := _compiled(system, tensors, scope):
        nodes = {name: compiled.nodes[value] for name, value in compiled.results.items()}
        parts = {name: Sketch("array", node.shape, node.dtype.name) for name, node in nodes.items()}
    return Sketch("record", parts=parts | ({ITERATIONS: Sketch.number("int64")} if system.repeat else {}))


def cost_of(system: System, tensors: Sketch, scope: Mapping[str, Any], workers: int) -> Cost:
    """The cost of a system of equations. Its note shows the plan of the most expensive product."""
    if (compiled := _compiled(system, tensors, scope)) is None:
        return Cost()
    alone = estimate(system, compiled, Machine())
    strategies = [each for stage in LoopStage for each in alone.strategies[stage]]
    note = f"{len(strategies)} products, {len(alone.strategies[LoopStage.LOOP])} of them in the loop"
    if strategies:
        dearest = max(strategies, key=lambda each: each.tree.total_seconds).product
        placements = [
            Placement.whole("unknown", tuple(map(dearest.sizes.__getitem__, t)), dearest.dtype) for t in dearest.inputs
        ]
        step = PathStep(dearest, tuple(range(len(placements))), len(placements) + 1)
        note += f"; the dearest takes {Plan.of([step], placements, Machine(workers), Constraints())}"
    passes, spread = USUAL_PASSES if system.until else 0, partial(spread_of, main_products(alone), alone.resident)
    return Cost(seconds_of(alone), alone.resident, note, iterations=passes and (system.times or passes), spread=spread)


class Equations(
    HasPlannerHooks,
    name="tensor.equations",
    runs="hpcflow.tensor:equations",
    gives="record",
    version=2,
    bulky=True,
    formulas=("statements", "repeat", "until", "finish"),
):
    """Statements in index notation, such as `R[a,b,i,j] += 0.5 * V[a,b,c,d] * T[c,d,i,j]`, with an optional loop.

    Each result is a part, and a loop also gives `.iterations`. Statements may use params and axes by name.
    """

    tensors: Annotated[Sketch, Takes("record", "integrals")]
    """Arrays and numbers by name, or a step's result whose parts they are."""
    statements: list[str] = Field(default_factory=list)
    """Run once, in order."""
    repeat: list[str] = Field(default_factory=list)
    """One pass of the loop."""
    until: FormulaText | None = None
    """The condition that ends the loop, tested after each pass."""
    times: Count | None = None
    """A fixed number of passes, in place of `until`."""
    max_iterations: Unkeyed[Count] = 100
    """The step fails if `until` is still false after this many passes."""
    diis: list[str] = Field(default_factory=list)
    """The tensors to extrapolate after each pass."""
    history: History = 8
    """How many passes DIIS keeps."""
    finish: list[str] = Field(default_factory=list)
    """Run after the loop."""
    results: list[str] | None = None
    """The names to give. By default, all that are assigned."""
    workers: Unkeyed[Count | None] = None
    """How many workers share the work. By default all, or one if the equations are small."""

    @classmethod
    def version_for(cls, arguments: Mapping[str, Any]) -> int:
        """Version 2 differs only in refusing ambiguous sums, so statements that cannot have one keep version 1.

        The others must get a new key. Where the tensors' shapes are unknown, the refusal comes only when the step runs,
        and a stored result would keep it from running.
        """
        sections = [arguments.get(name, []) for name in ("statements", "repeat", "finish")]
        sections.append([f"until = {until}"] if (until := arguments.get("until")) else [])
        is_known = isinstance(until, str | None) and all(isinstance(section, list) for section in sections)
        texts = [text for section in sections for text in section] if is_known else [None]
        return 1 if all(isinstance(text, str) and is_clear_for_any_tensors(text) for text in texts) else 2

    def _system(self) -> System:
        return validated(System, {name: getattr(self, name) for name in System.model_fields})

    def mistakes(self) -> Iterator[Mistake]:
        try:
            self.sketch()
        except InputError as error:
            yield from error.mistakes

    def sketch(self) -> Sketch:
        return results_of(self._system(), self.tensors, self.scope)

    def cost(self, workers: int) -> Cost:
        return cost_of(self._system(), self.tensors, self.scope, workers)
