"""CuPy's arrays and functions: NumPy does the arithmetic, in stream order, and what CuPy refuses is refused."""

import functools
import math
import operator

import numpy as np

from tests.simulated_gpu import cards, event_log, streams
from tests.simulated_gpu.memory import Allocation, MemoryPointer

LACKING = """
    asmatrix block bmat busday_count busday_offset busdaycalendar bytes_ char character clongdouble complex256 core
    ctypeslib datetime64 datetime_as_string datetime_data dtypes einsum_path emath errstate f2py flexible float128
    frompyfunc fromregex geomspace get_include getbufsize geterr geterrcall histogram_bin_edges info insert is_busday
    isnat little_endian longdouble ma matrix matvec memmap nanpercentile nanquantile ndenumerate nditer nested_iters
    object_ polyder polydiv polyint rec recarray record sctypeDict setbufsize seterr seterrcall show_runtime spacing
    str_ strings test timedelta64 typecodes unstack vecdot vecmat void False_ True_ ScalarType
""".split()  # noqa: SIM905
"""NumPy's names that CuPy 14 does not have. The install check holds this list against the real one."""

_LACKING_KEYWORDS = {"where", "initial", "subok"}
_LACKING_IN_EINSUM = {"out", "order", "casting"}
_SIZED_BY_THEIR_DATA = {"argwhere", "bincount", "compress", "extract", "flatnonzero", "nonzero", "unique"}
_WRITE_TO_THEIR_FIRST = {"copyto", "fill", "fill_diagonal", "place", "put", "putmask", "setitem"}


def _each(change, value):
    if type(value) in (tuple, list):
        return type(value)(_each(change, item) for item in value)
    return {key: _each(change, item) for key, item in value.items()} if type(value) is dict else change(value)


def _leaves(value):
    _each((found := []).append, value)
    return found


def _bare(value):
    return _each(lambda item: item._values if isinstance(item, ndarray) else item, value)


def _later(function, args, kwargs):
    """The closure holds NumPy views alone, so the arrays can be freed before it runs."""
    args, kwargs = _bare(args), _bare(kwargs)
    streams.current().enqueue(np.errstate(all="ignore")(lambda: function(*args, **kwargs)))


def call(function, *args, **kwargs):
    """Try a function on what the memory holds now, for its errors and its result's shape, and run it later."""
    name, leaves = function.__name__, _leaves((args, kwargs))
    if any(isinstance(leaf, np.ndarray) for leaf in leaves):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if wrong := kwargs.keys() & (_LACKING_KEYWORDS | (_LACKING_IN_EINSUM if name == "einsum" else set())):
        raise TypeError(f"Wrong arguments {sorted(wrong)}")
    if name == "matmul":
        event_log.note("launch", cards.current().place, "cuBLAS")
    if name in _SIZED_BY_THEIR_DATA or (name == "where" and len(args) == 1):
        streams.current().synchronize()
    if name in _WRITE_TO_THEIR_FIRST or kwargs.get("out") is not None:
        written = _leaves(args[0] if name in _WRITE_TO_THEIR_FIRST else kwargs["out"])

        def spare(leaf):
            return leaf._values.copy() if any(leaf is array for array in written) else leaf

        _try(function, *_each(spare, (args, kwargs)))
        _later(function, args, kwargs)
        return None if name in _WRITE_TO_THEIR_FIRST else written[0]
    operands, fresh = [leaf for leaf in leaves if isinstance(leaf, ndarray)], {}

    def result(numbered):
        number, found = numbered
        if not isinstance(found, np.ndarray | np.generic):
            return found
        for operand in operands:
            if found is operand._values:
                return operand
            if np.may_share_memory(found, operand._values):
                return ndarray._of(found, operand._allocation)
        array = ndarray(found.shape, found.dtype, order="F" if np.isfortran(found) else "C")
        fresh[number] = array._values
        return array

    def compute(*args, **kwargs):
        found = _leaves(function(*args, **kwargs))
        for number, target in fresh.items():
            target[...] = found[number]

    numbers = iter(range(1 << 30))
    results = _each(lambda found: result((next(numbers), found)), _try(function, args, kwargs))
    if fresh:
        _later(compute, args, kwargs)
    return results


@np.errstate(all="ignore")
def _try(function, args, kwargs):
    return function(*_bare(args), **_bare(kwargs))


class ufunc:
    def __init__(self, function):
        self._function, self.__name__ = function, function.__name__

    def __call__(self, *args, **kwargs):
        if any(isinstance(arg, list | tuple) for arg in args):
            raise TypeError("Unsupported type <class 'list'>")
        inputs, outputs = args[: self._function.nin], args[self._function.nin :]
        return call(self._function, *inputs, **kwargs, **{"out": outputs} if outputs else {})

    def reduce(self, array, axis=0, dtype=None, out=None, keepdims=False):
        if self.__name__ not in ("add", "multiply", "maximum", "minimum", "logical_and", "logical_or"):
            raise NotImplementedError(f"`cupy_{self.__name__}.reduce` is not supported yet")
        return call(self._function.reduce, array, axis, dtype, out=out, keepdims=keepdims)

    def __reduce__(self):
        return namesake, (self.__name__,)


@functools.cache
def namesake(name):
    """CuPy's counterpart of one of NumPy's names."""
    found = None if name in LACKING or name.startswith("_") else getattr(np, name, None)
    if (found is None and name != "newaxis") or isinstance(found, type(np)):
        raise AttributeError(f"module 'cupy' has no attribute {name!r}")
    if isinstance(found, np.ufunc):
        return ufunc(found)
    return functools.partial(call, found) if callable(found) and not isinstance(found, type) else found


class _Flags:
    def __init__(self, flags):
        self.c_contiguous, self.f_contiguous = flags.c_contiguous, flags.f_contiguous

    def __getitem__(self, name):
        return getattr(self, name.lower())


class ndarray:
    __module__ = "cupy"
    __slots__ = ("__weakref__", "_allocation", "_values")
    __array_priority__ = 100

    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        shape, dtype = tuple(map(operator.index, np.atleast_1d(np.array(shape, object)))), np.dtype(dtype)
        if dtype.kind not in "biufc" or dtype.char in "gG":
            raise ValueError(f"Unsupported dtype {dtype}")
        memptr = memptr or MemoryPointer(Allocation(math.prod(shape) * dtype.itemsize))
        region, self._allocation = memptr.mem.region, memptr.mem
        self._values = np.ndarray(shape, dtype, region.bytes, memptr.ptr - region.start, strides, order)
        self._values = np.asarray(_Keeping(self._values, region))

    @classmethod
    def _of(cls, values, allocation):
        array = object.__new__(cls)
        array._values, array._allocation = values, allocation
        return array

    @property
    def data(self):
        return MemoryPointer(self._allocation, self._values.ctypes.data - self._allocation.ptr)

    @property
    def flags(self):
        return _Flags(self._values.flags)

    @property
    def __cuda_array_interface__(self):
        facts = {name: self._values.__array_interface__[name] for name in ("shape", "typestr", "descr", "strides")}
        return facts | {"data": (self.data.ptr, False), "version": 3, "stream": streams.current().ptr or 1}

    def get(self, stream=None, order="C"):
        (stream or streams.current()).synchronize()
        return self._values.copy(order)

    def fill(self, value):
        if isinstance(value, np.ndarray | ndarray | list | tuple) and np.shape(_bare(value)):
            raise ValueError(f"non-scalar {type(value).__module__}.{type(value).__name__} cannot be used for fill")
        call(np.ndarray.fill, self, value[()] if isinstance(value, np.ndarray) else value)

    def _index(self, index):
        """With an ellipsis, which makes a single element a view. The arrays in an index are moved to the card."""
        parts = index if isinstance(index, tuple) else (index,)
        parts = tuple(asarray(part) if isinstance(part, np.ndarray | list) else part for part in parts)
        if any(isinstance(part, ndarray) for part in parts):
            streams.current().synchronize()  # NumPy checks an index that CuPy would not, so it must be there.
        return parts if any(part is ... for part in parts) else (*parts, ...)

    def __getitem__(self, index):
        index = self._index(index)
        if any(isinstance(part, ndarray) for part in index):
            return call(operator.getitem, self, index)
        return ndarray._of(self._values[index], self._allocation)

    def __setitem__(self, index, value):
        index = self._index(index)
        if any(isinstance(part, ndarray) for part in index):
            call(operator.setitem, self, index, asarray(value))
        elif isinstance(value, ndarray):
            call(operator.setitem, self[index], ..., value)
        else:
            self[index].fill(value)

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[k] for k in range(len(self)))

    def __array__(self, *args, **kwargs):
        raise TypeError(
            "Implicit conversion to a NumPy array is not allowed. "
            "Please use `.get()` to construct a NumPy array explicitly."
        )

    def __array_ufunc__(self, function, method, *args, **kwargs):
        return getattr(namesake(function.__name__), method)(*args, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        if function.__module__ != "numpy" or function.__name__ in LACKING:
            return NotImplemented
        return call(function, *args, **kwargs)

    def __reduce__(self):
        return array, (self.get(),)


class _Keeping:
    """Makes the views of an array keep its region, and so its place among the known addresses."""

    def __init__(self, values, region):
        self.__array_interface__, self.region = values.__array_interface__, region


def _method(name):
    return lambda self, *args, **kwargs: call(getattr(np.ndarray, name), self, *args, **kwargs)


def _on_host(name):
    return lambda self, *args: getattr(self.get(), name)(*args)


def _operator(function, side):
    def apply(self, *other):
        operands = (*other, self) if side == "r" else (self, *other)
        return namesake(function)(*operands, **{"out": self} if side == "i" else {})

    return apply


_BINARY = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide",
    "mod": "remainder", "pow": "power", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor",
    "lshift": "left_shift", "rshift": "right_shift", "matmul": "matmul",
}  # fmt: skip
_ONE_SIDED = {
    "lt": "less", "le": "less_equal", "eq": "equal", "ne": "not_equal", "gt": "greater", "ge": "greater_equal",
    "neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert",
}  # fmt: skip
_METHODS = """
    all any argmax argmin argsort astype clip conj conjugate copy cumprod cumsum diagonal dot flatten max mean min
    nonzero prod ravel repeat reshape round squeeze std sum swapaxes take trace transpose var view
"""

for _name in ("shape", "dtype", "ndim", "size", "nbytes", "itemsize", "strides"):
    setattr(ndarray, _name, property(operator.attrgetter(f"_values.{_name}")))
for _name, _function in {"T": np.transpose, "real": np.real, "imag": np.imag}.items():
    setattr(ndarray, _name, property(functools.partial(call, _function)))
for _name in _METHODS.split():
    setattr(ndarray, _name, _method(_name))
for _name in ("item", "tolist", "tobytes", "__bool__", "__int__", "__float__", "__complex__", "__repr__", "__format__"):
    setattr(ndarray, _name, _on_host(_name))
for _name, _function in (_BINARY | _ONE_SIDED).items():
    for _side in ("", "r", "i") if _name in _BINARY else ("",):
        setattr(ndarray, f"__{_side}{_name}__", _operator(_function, _side))
ndarray.__hash__ = None


def array(values, dtype=None, copy=True, order="K", *, blocking=False):
    if isinstance(values, ndarray):
        return values.astype(dtype or values.dtype, order=order or "K", copy=bool(copy))
    if any(isinstance(leaf, ndarray) for leaf in _leaves(values)):
        return call(np.array, values, dtype)
    staged = np.array(values, dtype, order=order)
    made = ndarray(staged.shape, staged.dtype.newbyteorder("="), order="F" if np.isfortran(staged) else "C")
    _later(np.copyto, (made, staged), {})
    if blocking:
        streams.current().synchronize()
    return made


def asarray(values, dtype=None, order=None, *, blocking=False):
    return array(values, dtype, False, order, blocking=blocking)
