import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from hpcflow.ops import Sketch
from hpcflow.store import StoreError
from hpcflow.workflow.records.codec import decode, encode

DTYPES = st.sampled_from(["?", "i1", "u8", "f2", "f4", ">f8", "c8", "c16", "U2"])
LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.complex_numbers(),
    st.text(),
    arrays.arrays(DTYPES, arrays.array_shapes(min_side=0)).map(np.transpose),
)
NAMES = st.sampled_from(["is", "leaf", "parts", "a"])
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(NAMES, inner), max_leaves=6
)


@given(VALUES)
def test_values_come_back_exactly(value):
    tree, leaves = encode(value, Sketch())
    with np.printoptions(floatmode="unique"):
        assert repr(decode(json.loads(json.dumps(tree)), lambda facts: leaves[facts["leaf"]])) == repr(value)


def test_a_store_cannot_name_any_class():
    with pytest.raises(StoreError, match="no installed op"):
        decode({"is": "record", "class": "pstats:FunctionProfile", "fields": [], "parts": {}}, str)
