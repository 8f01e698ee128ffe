"""Numbers are stored as two float64 columns, so that large integers stay exact.

An integer is `(value, rest)`, where `rest` is what rounding to float64 left out. That is 0 up to
2**53, and is itself exact up to 2**106. A float is `(value, NaN)`, so `rests == rests` picks out
the integers.
"""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

Number = int | float
Floats = NDArray[np.float64]

EXACT_BELOW = 2.0**53
MAX_X_VALUE = math.nextafter(2.0**63, 0)  # the highest float that fits an int64


def split(integer: int) -> tuple[float, float]:
    """Return an integer's value and rest. An integer beyond float64's range becomes infinite."""
    try:
        value = float(integer)
    except OverflowError:
        return (math.inf if integer > 0 else -math.inf), math.nan
    return value, float(integer - int(value))


def split_any(number: Number) -> tuple[float, float]:
    return split(number) if type(number) is int else (float(number), math.nan)


def as_x_values(totals: ArrayLike) -> NDArray[np.int64]:
    """Convert a counter's totals to integer x values, rounded down."""
    return np.minimum(totals, MAX_X_VALUE).astype(np.int64)


def plain_total(total: float) -> Number:
    """Return the total as an int if it is certainly a whole number."""
    return int(total) if total < EXACT_BELOW and total == int(total) else total


def to_python(values: Floats, rests: Floats) -> list[Number]:
    numbers: list[Number] = values.tolist()
    (integers,) = (rests == rests).nonzero()
    for index, rest in zip(integers.tolist(), rests[integers].tolist(), strict=True):
        numbers[index] = int(numbers[index]) + int(rest)
    return numbers
