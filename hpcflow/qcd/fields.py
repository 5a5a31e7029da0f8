"""The fields of lattice QCD. Their axes run t, z, y, x, and coordinates are written x, y, z, t."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias, get_args

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from hpcflow.errors import InputError
from hpcflow.field import Distribution, Field
from hpcflow.field.field import array_of, is_dask_array
from hpcflow.kernel import Array, get_device, to_host
from hpcflow.lattice.algebra.expression import Expression, FieldOperators, LatticeField, as_expression
from hpcflow.lattice.algebra.index_types import COLOUR_MATRIX, Indices
from hpcflow.lattice.algebra.plain_arrays import plain_array
from hpcflow.lattice.algebra.quark_traits import ANTIPERIODIC, QuarkTraits
from hpcflow.lattice.extents import direction, site
from hpcflow.lattice.inputs import Input
from hpcflow.qcd.action import Action, twist_angles
from hpcflow.qcd.argument_rules import OPEN_BOUNDARIES, TimeBoundary, check_choice
from hpcflow.qcd.propagator_attributes import FACTS, facts_in
from hpcflow.qcd.quark_arrays import QuarkArray
from hpcflow.qcd.quark_compatibility import QuarkFacts, Sequential

Coordinates: TypeAlias = tuple[int, ...]
"""Four integers in the order x, y, z, t."""

COMPLEX = np.dtype(np.complex128)
GAUGE_CELL = (4, 3, 3)
"""Direction (x, y, z, t), row, column."""
QUARK_CELL = (4, 4, 3, 3)
"""Sink spin, source spin, sink colour, source colour."""
QUARK = Indices.of_cell(QUARK_CELL)


def is_cut_by_site(values: object, cell: tuple[int, ...]) -> bool:
    """Whether it is a field as kernels take it: complex128, and cut along t, z, y and x alone."""
    return isinstance(values, Field) and values.cell == cell and values.dtype == COMPLEX and values.shape[4:] == cell


def require_finite(values: ArrayLike, name: str) -> None:
    if not np.isfinite(values).all():
        raise InputError(f"a {name} holds finite numbers, but this one has a NaN or an infinity")


def _is_remote(values: object) -> bool:
    return isinstance(values, Field) and any(hasattr(block, "result") for block in values.blocks)


def _as_field(values: Any, cell: tuple[int, ...], name: str) -> Field:
    """A user's array or field as a `Field`. Blocks on workers stay there unchecked: field_arguments.py says why."""
    if isinstance(values, str | Path):
        reader = "qcd.load reads a gauge file" if cell == GAUGE_CELL else "open the file with h5py or xarray"
        raise InputError(f"a {name} is made of an array, and not of '{values}': {reader}")
    if isinstance(values, Expression):
        values = plain_array(values).compute()
    elif isinstance(values, LatticeField):
        values = values.values
    elif isinstance(values, _Dense):
        values = values._field
    elif is_dask_array(values):
        values = Field.from_dask(values)
    if not (stays := is_cut_by_site(values, cell) or _is_remote(values)):
        values = np.array(array_of(values), COMPLEX, order="C")
    if values.shape[4:] != cell or 0 in values.shape:
        raise InputError(
            f"a {name} has the shape [t, z, y, x, {', '.join(map(str, cell))}], but this one has {list(values.shape)}"
        )
    if stays:
        return values  # type: ignore[no-any-return]
    require_finite(values, name)
    return Field.from_numpy(values, Distribution.even(values.shape[:4]))


def configuration_fingerprint(links: Array) -> float:
    """A number that tells configurations apart, from the block of links that holds the site (0, 0, 0, 0)."""
    return float(links[0, 0, 0, 0].real.sum())


def ends_time(distribution: Distribution, block: int) -> bool:
    """Whether a block has sites of the last time slice."""
    return distribution.region(block)[0].stop == distribution.shape[0] and 0 not in distribution.block_shape(block)


def closes_time(links: Array, distribution: Distribution, block: int) -> bool:
    """Whether a block of a gauge field has a link across the time boundary that is not zero."""
    return ends_time(distribution, block) and bool(links[-1, ..., 3, :, :].any())


def _link_of(links: Field, mu: int) -> Expression:
    return Expression.reading(Input.whole(links), COLOUR_MATRIX, 9 * mu)


def links_of(links: Field) -> list[Expression]:
    """The four U_mu of a gauge field's array, for formulas."""
    return [_link_of(links, mu) for mu in range(4)]


class _Dense:
    """A field with a value on every site. NumPy takes it as an array."""

    dtype = COMPLEX

    @property
    def _field(self) -> Field:
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        return self._field.shape

    @property
    def dims(self) -> Coordinates:
        return self.shape[3::-1]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return self._field.__array__(dtype, copy)


@dataclass(frozen=True, eq=False, init=False)
class Gauge(_Dense):
    """SU(3) links U_mu(x), from a field or an array of shape [t, z, y, x, mu, 3, 3], or from a list of four formulas.

    `configuration` is a fingerprint of the unsmeared links, which smeared copies inherit. By default an array is a
    configuration of its own.

    `open_time` says that the links U_t on the last time slice are zero, as in openQCD's open lattices. It is found from
    the links, so it need not be given. While those are on workers, the job that uses the field finds it.

    `random_state` is set by `generate` alone: the key of its random numbers, and how many sweeps have used them.
    """

    links: Field
    configuration: float | None = None
    open_time: bool = False
    random_state: tuple[int, int] | None = field(default=None, init=False)

    knows_boundary = True
    """False until a job has looked at the links, if they are on workers and `open_time` was not given."""

    def __init__(
        self, links: Field | ArrayLike, configuration: float | None = None, open_time: bool | None = None
    ) -> None:
        if isinstance(links, list | tuple) and any(isinstance(link, FieldOperators) for link in links):
            from hpcflow.qcd.unitarity import checked_links

            links, open_time = checked_links(links)
        values, found = _as_field(links, GAUGE_CELL, "gauge field"), open_time
        blocks = [] if _is_remote(values) else [(k, block) for k, block in enumerate(values.blocks) if block.size]
        if blocks and values is not links:
            # Checking a workflow imports this module, and must not load the kernels.
            from hpcflow.qcd.unitarity import ARRAY_ADVICE, check_links, require_unitary

            checks = [check_links(get_device(), to_host(b), ends_time(values.distribution, k)) for k, b in blocks]
            found = require_unitary(checks, "this array", ARRAY_ADVICE)
            if open_time not in (None, found):
                raise InputError(
                    f"open_time is {open_time}, but the links U_t on the last time slice are {'not ' * (not found)}"
                    "zero: leave open_time out, and to open a field, set array[-1, :, :, :, 3] = 0"
                )
            configuration = configuration_fingerprint(blocks[0][1]) if configuration is None else configuration
        elif blocks and found is None:
            found = not any(closes_time(block, values.distribution, k) for k, block in blocks)
        vars(self).update(links=values, configuration=configuration, open_time=bool(found))
        vars(self).update(knows_boundary=found is not None)

    def with_random_state(self, state: tuple[int, int] | None) -> Gauge:
        """The same field, at this place in a Markov chain."""
        vars(gauge := copy(self)).update(random_state=state)
        return gauge

    def as_links(self) -> list[Expression]:
        return links_of(self.links)

    def __getitem__(self, mu: int | str) -> Expression:
        """U_mu, for a formula of `hpcflow.lattice`."""
        return _link_of(self.links, direction(mu))

    def __iter__(self) -> Iterator[Expression]:
        return iter(self.as_links())

    @property
    def _field(self) -> Field:
        return self.links


def _facts_in(values: object) -> Mapping[str, Any]:
    """What a formula's quarks agree on, or what a dataset's attributes say."""
    if not isinstance(values, Expression | LatticeField):
        return facts_in(values)
    traits = values.as_expression().quarks
    facts, origins = dict(traits.facts), [origin or None for origin in traits.origins]
    if facts.get("time_boundary") == "antiperiodic" and traits.signs != frozenset([ANTIPERIODIC]):
        facts |= {"time_boundary": None, "action": None}  # An even number of such quarks is periodic.
    return facts | {"origin": origins[0] if len(origins) == 1 else None, "configuration": traits.configuration}


@dataclass(frozen=True, eq=False, init=False)
class Propagator(_Dense, FieldOperators):
    """Twelve quark fields, from a field or an array of shape [t, z, y, x, 4, 4, 3, 3].

    `origin` is where the source stood, and `source` what it was: "point", "wall" or such as "z2 seed 7".
    That of a backward propagator starts with "sequential", and its `origin` and `source_smearing` are those of the
    forward one. `configuration` is the gauge field's. `solved_on` is the fingerprint of the very links, which tells
    smeared copies apart. `smeared` is true after smearing at the sink. `iterations` and `residual` are the largest of
    the twelve solves. `boundary_twist` is the action's, and outlasts it in a sum of quarks with different masses.

    What is not given is taken from `values`, if that is a quark field or a formula of some, the array that a `python`
    step got for one, or a dataset of an output. Otherwise it is None, and a contraction that needs it is refused.
    """

    values: Field
    origin: Coordinates | None
    time_boundary: str | None
    iterations: int
    residual: float
    action: Action | None = None
    source: str | None = None
    configuration: float | None = None
    solved_on: float | None = None
    smeared: bool | None = None
    source_smearing: str | None = None
    boundary_twist: tuple[float, ...] | None = None

    def __init__(
        self,
        values: Field | ArrayLike,
        origin: Sequence[int] | None = None,
        time_boundary: str | None = None,
        iterations: int = 0,
        residual: float = 0.0,
        action: Action | None = None,
        source: str | None = None,
        configuration: float | None = None,
        solved_on: float | None = None,
        smeared: bool | None = None,
        source_smearing: str | None = None,
        boundary_twist: Sequence[float] | None = None,
    ) -> None:
        given: dict[str, Any] = {"origin": origin, "time_boundary": time_boundary, "action": action}
        given |= {"source": source, "source_smearing": source_smearing, "smeared": smeared}
        given |= {"configuration": configuration, "solved_on": solved_on, "boundary_twist": boundary_twist}
        carried = values.facts if isinstance(values, QuarkArray | Propagator | Source) else _facts_in(values)
        vars(self).update({name: carried.get(name) if fact is None else fact for name, fact in given.items()})
        vars(self).update(values=_as_field(values, QUARK_CELL, "propagator"))
        vars(self).update(iterations=int(iterations or carried.get("iterations") or 0))
        vars(self).update(residual=float(residual or carried.get("residual") or 0))
        if self.origin is not None:
            vars(self).update(origin=site(self.origin, self.dims))
        if self.time_boundary is not None:
            check_choice("time_boundary", self.time_boundary, get_args(TimeBoundary))
        if self.action is not None:
            require(Action, action=self.action)
            if time_boundary not in (None, self.action.time_boundary):
                raise InputError(
                    f"time_boundary is {time_boundary}, but the quark's action has {self.action.time_boundary}: "
                    "leave time_boundary out"
                )
            vars(self).update(time_boundary=self.action.time_boundary, boundary_twist=self.action.boundary_twist)
        elif self.boundary_twist is not None:
            vars(self).update(boundary_twist=tuple(map(float, self.boundary_twist)))

    @property
    def facts(self) -> dict[str, Any]:
        """What its NumPy array remembers of it, as keywords of `Propagator`."""
        return {name: getattr(self, name) for name in (*FACTS, "action")}

    @property
    def for_contraction(self) -> QuarkFacts:
        twist = self.action.twisted_mass if self.action else None
        return QuarkFacts(twisted_mass=twist, **self.facts)

    @property
    def times(self) -> range:
        """The time slices that are stored, as in a `Source`."""
        return range(self.dims[3])

    def as_expression(self) -> Expression:
        unknown = f"that of the quark {id(self.values)}"
        signs = {"antiperiodic": [ANTIPERIODIC], None: [unknown]}.get(self.time_boundary, [])
        is_open, origins = self.time_boundary in OPEN_BOUNDARIES, frozenset([self.origin or ()])
        facts = frozenset(fact for fact in self.facts.items() if fact[0] not in ("origin", "configuration"))
        knows_twist = self.action or self.boundary_twist
        angles = frozenset([tuple(twist_angles(self.boundary_twist, self.dims))] if knows_twist else [])
        traits = QuarkTraits(origins, frozenset(signs), is_open, self.configuration, facts, angles)
        return Expression.reading(Input.whole(self.values), QUARK, quarks=traits)

    @property
    def _field(self) -> Field:
        return self.values

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return QuarkArray.of(super().__array__(dtype, copy), self.facts)


@dataclass(frozen=True, eq=False)
class Source(FieldOperators):
    """Twelve spin-colour sources, stored by time slice: `values[k]` is the slice `times[k]`, and the rest is zero.

    `source` and `source_smearing` are as in a `Propagator`. A sequential source also has the `configuration` of its
    quarks, and the `action` of the flavour that meets the current. A smeared `qcd.source` keeps the links of its time
    slice as `smeared_with`.
    """

    values: Field
    times: tuple[int, ...]
    dims: Coordinates
    origin: Coordinates
    source: str | None = None
    source_smearing: str | None = None
    configuration: float | None = None
    action: Action | None = None
    smeared_with: Field | None = field(default=None, repr=False, metadata={"is_part": False})

    dtype = COMPLEX

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.dims[::-1], *QUARK_CELL)

    @property
    def facts(self) -> dict[str, Any]:
        """What its NumPy array remembers. Arithmetic makes another kind of source, except of a sequential one."""
        if Sequential.named(self.source):
            return {name: getattr(self, name) for name in ("origin", "source", "source_smearing", "configuration")}
        return {"origin": self.origin}

    @property
    def for_contraction(self) -> QuarkFacts:
        return QuarkFacts(action=self.action, **self.facts)

    def as_expression(self) -> Expression:
        facts = frozenset(fact for fact in self.facts.items() if fact[0] in ("source", "source_smearing"))
        traits = QuarkTraits(frozenset([self.origin]), configuration=self.configuration, facts=facts)
        return Expression.reading(Input(self.values, self.dims, self.times), QUARK, quarks=traits)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        whole = np.zeros(self.shape, dtype or COMPLEX)
        whole[list(self.times)] = self.values
        return QuarkArray.of(whole, self.facts)


@as_expression.register(QuarkArray)
def _array_in_formula(array: QuarkArray) -> Expression:
    """It stands for its `Propagator`, unless it is only a part of one."""
    return as_expression(Propagator(array) if array.shape[4:] == QUARK_CELL else np.asarray(array))


def require(kind: type, **arguments: object) -> None:
    """Refuse arguments that are not instances of `kind`, such as `Gauge`."""
    for name, value in arguments.items():
        if not isinstance(value, kind):
            wanted = f"qcd.{kind.__name__}"
            advice = f"make one with {wanted}(array)" if hasattr(value, "shape") else "check the arguments' order"
            if kind is Propagator and isinstance(value, Expression | LatticeField):
                advice = "make one with qcd.Propagator(formula)"
            raise InputError(f"{name} must be a {wanted}, but its type is {type(value).__name__}: {advice}")
