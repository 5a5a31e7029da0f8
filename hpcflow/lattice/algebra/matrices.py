"""Functions of the matrices at each site."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from hpcflow.errors import InputError
from hpcflow.lattice.algebra import terms
from hpcflow.lattice.algebra.expression import Expression, FieldLike, alike, as_expression, combined
from hpcflow.lattice.algebra.index_types import COLOUR_MATRIX, COLOURS, SPINS, Indices
from hpcflow.lattice.algebra.quark_traits import QuarkTraits
from hpcflow.lattice.evaluation import same_lattice
from hpcflow.lattice.graph import Term
from hpcflow.lattice.kernels import operations
from hpcflow.lattice.kernels.operations import Operation
from hpcflow.lattice.kernels.templates import SCALAR, Shape

identity = Expression(((terms.IDENTITY,),))
"""The identity in colour."""


def transpose_spin(field: FieldLike) -> Expression:
    whole = as_expression(field)
    return replace(whole, components=tuple(zip(*whole.components, strict=True)))


def transpose_colour(field: FieldLike) -> Expression:
    return as_expression(field).each(Term.transpose)


def transpose(field: FieldLike) -> Expression:
    """The transpose in spin and colour."""
    return transpose_spin(transpose_colour(field))


def conj(field: FieldLike) -> Expression:
    return as_expression(field).conj()


def adj(field: FieldLike) -> Expression:
    """The Hermitian conjugate in spin and colour."""
    return transpose(field).conj()


def _traceable(field: FieldLike, space: str) -> Expression:
    whole = as_expression(field)
    rows, columns = getattr(whole.indices, space)
    if rows != columns:
        raise InputError(f"a trace needs a matrix, but got {whole.indices}: for a scalar product write adj(a) @ b")
    return whole


def trace_spin(field: FieldLike) -> Expression:
    whole = _traceable(field, "spin")
    diagonal = (row[k] for k, row in enumerate(whole.components))
    return replace(whole, components=((terms.add(diagonal, whole.indices.colour),),))


def trace_colour(field: FieldLike) -> Expression:
    return _traceable(field, "colour").each(terms.trace)


def trace(field: FieldLike) -> Expression:
    """The trace over the indices that the field has, in spin and in colour."""
    return trace_colour(trace_spin(field))


def inner(a: FieldLike, b: FieldLike) -> Expression:
    """The sum of conj(a) b over all elements at each site, which for matrices is tr(a^dagger b)."""
    a, b = as_expression(a), as_expression(b)
    if a.indices != b.indices:
        raise InputError(f"inner takes two fields of one type, but got {a.indices} and {b.indices}")
    products = (terms.trace(terms.multiply(x.transpose().conj(), y)) for x, y in zip(a.terms, b.terms, strict=True))
    return Expression(((terms.add(products, SCALAR),),), same_lattice([a, b]), a.quarks.times(b.quarks))


def norm2(field: FieldLike) -> Expression:
    """The sum of the elements' squared moduli at each site."""
    return inner(whole := as_expression(field), whole).real


def at_each_site(operation: Operation, shape: Shape, *operands: FieldLike, **type: bool) -> Expression:
    """An `Operation` on fields without spin. `type` may say that its result `is_real` or `in_algebra`."""
    fields = list(map(as_expression, operands))
    assert all(each.indices.spin == SCALAR for each in fields)
    return Expression.of(terms.call(operation, shape, *(each.terms[0] for each in fields), **type), *fields)


def _of_matrix(name: str, operation: Operation, field: FieldLike, shape: Shape = (3, 3), **type: bool) -> Expression:
    (whole := as_expression(field)).only_term(name, COLOUR_MATRIX)
    return at_each_site(operation, shape, whole, **type)


def _odd_of_matrix(
    name: str, operation: Operation, field: FieldLike, shape: Shape = (3, 3), **type: bool
) -> Expression:
    """A function that changes its sign with the matrix, and so takes the matrix's sign at the time boundary."""
    whole = as_expression(field)
    return replace(_of_matrix(name, operation, whole, shape, **type), quarks=whole.quarks)


def det(field: FieldLike) -> Expression:
    """The determinant of a colour matrix."""
    return _odd_of_matrix("det", operations.determinant, field, SCALAR)


def inverse(field: FieldLike) -> Expression:
    """The inverse of a colour matrix."""
    return _odd_of_matrix("inverse", operations.inverse, field)


def traceless_antihermitian(field: FieldLike) -> Expression:
    """The projection of a colour matrix M to the Lie algebra: (M - M^dagger)/2, less its trace over 3."""
    return _odd_of_matrix("traceless_antihermitian", operations.traceless_antihermitian, field, in_algebra=True)


def project_u3(field: FieldLike) -> Expression:
    """The nearest unitary matrix, M (M^dagger M)^(-1/2). A singular matrix gives NaN."""
    return _odd_of_matrix("project_u3", operations.unitary_factor.given(False), field)


def project_su3(field: FieldLike) -> Expression:
    """The nearest unitary matrix, divided by the principal cube root of its determinant. It is gauge covariant."""
    return _of_matrix("project_su3", operations.unitary_factor.given(True), field)


def reunitarise(field: FieldLike) -> Expression:
    """The SU(3) matrix that Gram-Schmidt makes of the first two rows. It is quick, and meant for rounding errors."""
    return _of_matrix("reunitarise", operations.gram_schmidt, field)


def _epsilon(a: Term, b: Term) -> Term:
    if a.shape != b.shape or a.shape == SCALAR:
        found = f"{Indices(colour=a.shape)} and {Indices(colour=b.shape)}"
        raise InputError(f"an epsilon contraction takes two colour matrices or two colour vectors, but got {found}")
    if a.shape == COLOUR_MATRIX.colour:
        return terms.bilinear(operations.epsilon_of_matrices, a.shape, a, b)
    if a.shape[0] == 1:
        return _epsilon(a.transpose(), b.transpose()).transpose()
    return terms.bilinear(operations.epsilon_of_vectors, (1, COLOURS), a, b)


def epsilon(a: FieldLike, b: FieldLike) -> Expression:
    """Contract the colours of two fields with epsilon tensors. Their spins multiply as in `a @ b`.

    For matrices, trace_colour(epsilon(A, B) @ C) is eps_abc eps_def A_ad B_be C_cf. For vectors, epsilon(u, v) @ w is
    eps_abc u_a v_b w_c.
    """
    return as_expression(a).product(as_expression(b), _epsilon)


def diquark(a: FieldLike, b: FieldLike, spins: tuple[int, int] = (1, 3)) -> Expression:
    """QDP++'s quarkContract: `epsilon` in colour, and a sum over two of the four spin indices of A_12 and B_34.

    The other two are the result's, in their order. So (1, 3) gives the sum over s of A_s,i B_s,j as the element i, j.
    """
    a, b = as_expression(a), as_expression(b)
    if not a.indices.spin == b.indices.spin == (SPINS, SPINS):
        raise InputError(f"diquark takes two spin-colour matrices, but got {a.indices} and {b.indices}")
    match tuple(spins):
        case (1, 2):
            return epsilon(trace_spin(a), b)
        case (3, 4):
            return epsilon(a, trace_spin(b))
        case (1 | 2 as first, 3 | 4 as second):
            return epsilon(transpose_spin(a) if first == 1 else a, transpose_spin(b) if second == 4 else b)
    raise InputError(f"spins is two of the numbers 1 to 4, with the smaller first, but got {spins!r:.60}")


def _table(elements: Sequence[FieldLike], length: int, space: str) -> list[list[Expression]]:
    rows = [list(row) if isinstance(row, list | tuple) else [row] for row in elements]
    if len(rows) != length or {len(row) for row in rows} not in ({1}, {length}):
        raise InputError(f"a {space} vector is a list of {length} fields, and a matrix is {length} such lists")
    flat = iter(alike(*(as_expression(each) for row in rows for each in row)))
    table = [[next(flat) for _ in row] for row in rows]
    if getattr(table[0][0].indices, space) != SCALAR:
        raise InputError(f"the elements of a {space} vector or matrix have no {space}, but got {table[0][0].indices}")
    return table


def from_spins(elements: Sequence[FieldLike]) -> Expression:
    """A spin vector from a list of four fields, or a spin matrix from four such lists, row by row."""
    table = _table(elements, SPINS, "spin")
    flat = [each for row in table for each in row]
    quarks = reduce(QuarkTraits.plus, (each.quarks for each in flat))
    return Expression(tuple(tuple(each.terms[0] for each in row) for row in table), same_lattice(flat), quarks)


def from_colours(elements: Sequence[FieldLike]) -> Expression:
    """A colour vector from a list of three fields, or a colour matrix from three such lists, row by row."""
    width = len((table := _table(elements, COLOURS, "colour"))[0])

    def matrix(*numbers: Term) -> Term:
        return terms.from_elements([numbers[first : first + width] for first in range(0, len(numbers), width)])

    return combined(matrix, *(each for row in table for each in row))
