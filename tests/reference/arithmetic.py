"""Float operations that NumPy lacks."""

import ctypes
import ctypes.util

import numpy as np

_libm_fma = ctypes.CDLL(ctypes.util.find_library("m")).fma
_libm_fma.argtypes = [ctypes.c_double] * 3
_libm_fma.restype = ctypes.c_double


@np.errstate(over="ignore", under="ignore")
def fma(a, b, c):
    """`a * b + c`, rounded once to the type of the array `a`, as `b` and `c` are beforehand."""
    b, c = np.asarray(b, a.dtype), np.asarray(c, a.dtype)
    if a.dtype == np.float64:
        return np.frompyfunc(_libm_fma, 3, 1)(a, b, c).astype(np.float64)
    # In float64 the product is exact, and Knuth's two-sum gives the error of the addition.
    product, addend = a.astype(np.float64) * b.astype(np.float64), c.astype(np.float64)
    total = product + addend
    part = total - product
    error = (product - (total - part)) + (addend - part)
    return round_to_odd(total, error).astype(np.float32)


def round_to_odd(nearest, error):
    """Of the two float64 around `nearest + error`, the odd one.

    Rounding that to a narrower float gives what rounding the exact value would.
    """
    move = (error != 0) & (nearest.view(np.int64) % 2 == 0)
    return np.where(move, np.nextafter(nearest, np.copysign(np.inf, error)), nearest)


def poly(x, coefficients):
    p = np.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        p = fma(p, x, coefficient)
    return p


def clamp(x, least, most):
    least = x.dtype.type(-0.0 if least == 0 else least)
    most = x.dtype.type(+0.0 if most == 0 else most)
    return np.where(x < least, least, np.where(x > most, most, x))
