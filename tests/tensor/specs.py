"""Random contractions, and their answers by brute force."""

from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

from hpcflow.field import Distribution, Field

DTYPES = ["float64", "float64", "float32", "complex128", "int64", "int8", "bool"]


def random_array(rng, shape, dtype):
    """Small whole numbers, so that every order of summation gives the same bits."""
    real, imaginary = rng.integers(-3, 4, (2, *shape))
    if dtype == "bool":
        return np.asarray(real > 1)
    return np.asarray(real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def ragged(rng, shape, most=3):
    """Chunks of any lengths, empty ones too."""
    edges = (np.sort(rng.integers(0, length + 1, rng.integers(most))) for length in shape)
    return tuple(tuple(np.diff([0, *each, length]).tolist()) for each, length in zip(edges, shape, strict=True))


def ragged_field(rng, array):
    return Field.from_numpy(array, Distribution(ragged(rng, array.shape)))


@dataclass
class Case:
    spec: str
    operands: list
    rng: np.random.Generator

    @property
    def indices(self):
        return sorted(set(filter(str.isalpha, self.spec)))

    @property
    def expected(self):
        return np.einsum(self.spec, *self.operands)


@st.composite
def cases(draw, most_operands=3, longest=6, dtypes=DTYPES):
    """Has batch, repeated, private and broadcast indices, scalars, ellipses, implicit results and mixed types."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    sizes = {index: int(rng.integers(0 if rng.random() < 0.05 else 1, longest + 1)) for index in "ijklm"}
    dots = rng.integers(1, 4, rng.integers(1, 3)).tolist() if rng.random() < 0.2 else None
    terms, operands, dtype = [], [], rng.choice(dtypes)
    for _ in range(rng.integers(1, most_operands + 1) if rng.random() < 0.5 else 2):
        term = "".join(rng.choice(list(sizes), rng.integers(0, 5), replace=rng.random() < 0.2))
        own = {index: 1 if rng.random() < 0.08 else length for index, length in sizes.items()}
        leading = [] if dots is None else dots[rng.integers(len(dots) + 1) :]
        terms.append("..." * (dots is not None) + term)
        shape = [*leading, *(own[index] for index in term)]
        operands.append(random_array(rng, shape, rng.choice(dtypes) if rng.random() < 0.2 else dtype))
    used = sorted(set(filter(str.isalpha, "".join(terms))))
    output = "".join(index for index in rng.permutation(used) if rng.random() < 0.6) + "..." * (dots is not None)
    return Case(",".join(terms) + (f"->{output}" if rng.random() < 0.85 else ""), operands, rng)


def assert_same(found, expected):
    np.testing.assert_array_equal(np.asarray(found), expected, strict=True)
