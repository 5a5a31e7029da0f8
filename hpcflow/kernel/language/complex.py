"""Complex numbers as pairs of traced reals."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from hpcflow.kernel.functions import hypot
from hpcflow.kernel.ir.values import Operand, Value, fma


@dataclass(frozen=True, slots=True)
class Complex:
    """Multiplying by a Python 1, -1, 1j or -1j costs no arithmetic."""

    re: Value
    im: Value

    __array_ufunc__ = None

    def __add__(self, other: Complex | Operand | complex) -> Complex:
        if isinstance(other, Complex | complex):
            return Complex(self.re + other.real, self.im + other.imag)
        return Complex(self.re + other, self.im)

    def __sub__(self, other: Complex | Operand | complex) -> Complex:
        if isinstance(other, Complex | complex):
            return Complex(self.re - other.real, self.im - other.imag)
        return Complex(self.re - other, self.im)

    def __rsub__(self, other: Operand | complex) -> Complex:
        return -self + other

    def __neg__(self) -> Complex:
        return Complex(-self.re, -self.im)

    def __mul__(self, other: Complex | Operand | complex) -> Complex:
        if isinstance(other, int | float | complex) and other in (1, -1, 1j, -1j):
            turned = Complex(-self.im, self.re) if other.imag else self
            return turned if other in (1, 1j) else -turned
        if isinstance(other, Complex | complex):
            re, im = other.real, other.imag
            return Complex(fma(-self.im, im, self.re * re), fma(self.im, re, self.re * im))
        return Complex(self.re * other, self.im * other)

    def __truediv__(self, other: Complex | Operand | complex) -> Complex:
        if isinstance(other, Complex):
            return self * other.conj() / other.norm2()
        if isinstance(other, complex | np.complexfloating):
            return self * (1 / complex(other))
        return Complex(self.re / other, self.im / other)

    def __rtruediv__(self, other: Operand | complex) -> Complex:
        return self.conj() * other / self.norm2()

    def __abs__(self) -> Value:
        return hypot(self.re, self.im)

    __radd__, __rmul__ = __add__, __mul__

    @property
    def real(self) -> Value:
        return self.re

    @property
    def imag(self) -> Value:
        return self.im

    def conj(self) -> Complex:
        return Complex(self.re, -self.im)

    def norm2(self) -> Value:
        return fma(self.im, self.im, self.re * self.re)

    def plus(self, a: Complex | Operand, b: Complex) -> Complex:
        """self + a * b, in fused multiply-adds."""
        if not isinstance(a, Complex):
            return Complex(fma(a, b.re, self.re), fma(a, b.im, self.im))
        return Complex(fma(-a.im, b.im, fma(a.re, b.re, self.re)), fma(a.im, b.re, fma(a.re, b.im, self.im)))

    def astype(self, dtype: DTypeLike) -> Complex:
        """Convert both parts to a real type."""
        return Complex(self.re.astype(dtype), self.im.astype(dtype))
