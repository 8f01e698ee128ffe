"""These tests recognise other libraries' containers, arrays and images by duck typing.

Methods are looked up on the type, because some config objects claim to have every attribute.
"""

import argparse
import dataclasses
from collections.abc import Mapping, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray


def has(value: object, *attributes: str) -> bool:
    kind: type = type(value)
    return _type_has(kind, attributes)


@lru_cache(maxsize=1024)
def _type_has(kind: type, attributes: tuple[str, ...]) -> bool:
    return all(hasattr(kind, attribute) for attribute in attributes)


def as_mapping(value: Any) -> Any:
    """Return an object with `keys()` and `[key]` if the value has named parts, else None."""
    if isinstance(value, Mapping):
        return value
    if type(value) in (list, tuple):
        return None
    if has(value, "keys", "__getitem__"):
        return value if getattr(value, "ndim", 1) == 1 else None  # a Series, but not a DataFrame
    if isinstance(value, tuple) and has(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))  # type: ignore[attr-defined]
    if has(value, "__dataclass_fields__"):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        return vars(value)
    return value.model_dump() if has(value, "model_dump") else None


def is_sequence(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def is_pil_image(value: object) -> bool:
    return has(value, "getbands", "convert")


def is_figure(value: object) -> bool:
    """Tell whether it is a matplotlib figure, a figure's axes, `pyplot` or a seaborn grid."""
    is_axes = has(value, "get_figure", "plot")
    return is_axes or has(value, "savefig") or "savefig" in getattr(value, "__dict__", ())


def as_array(value: Any, what: str) -> NDArray[Any]:
    """Convert to an array with a standard NumPy dtype. It may share the value's memory."""
    try:
        array = np.asanyarray(value)
        if np.ma.is_masked(array):
            return np.ma.filled(array.astype(np.float64), np.nan)
        is_foreign_number = array.dtype.kind == "V" and np.can_cast(array.dtype, np.float64)
        if is_foreign_number or array.dtype.type is np.longdouble:  # such as JAX's bfloat16
            return np.asarray(array, np.float64)
        return np.asarray(array)
    except Exception as error:
        raise TypeError(
            f"{what} is a {type(value).__name__} that NumPy cannot read ({error!s:.200}): "
            "pass one tensor or array"
        ) from error
