"""This module implements the integrations' option `uploads`.

A batch is uploaded just before the framework moves it. The framework then finds those tensors in
place, and moves whatever is left in its own way.
"""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from asynclog.copies import Device, check_device
from asynclog.device.nested import Function, map_parts
from asynclog.device.uploads import upload


def check_option(uploads: bool) -> bool:
    if not isinstance(uploads, bool):
        raise TypeError(f"uploads takes True or False, not {uploads!r:.60}")
    return uploads


def upload_first(batch: Any, device: Device, *, enters_dataclasses: bool = False) -> Any:
    """Upload only tensors that the framework would move too."""
    if (device := check_device(device)).type != "cuda":
        return batch
    return upload(batch, device, partial(_map_tensors, enters_dataclasses=enters_dataclasses))


def is_stock(method: object, function: Callable[..., object]) -> bool:
    """Tell whether a bound method is the framework's own function, and not the user's."""
    return getattr(method, "__func__", None) is function


def _map_tensors(batch: Any, function: Function, enters_dataclasses: bool) -> Any:
    """It enters only containers that each release of the framework is sure to treat alike."""

    def visit_tensor(value: Any) -> Any:
        return function(value) if isinstance(value, Tensor) else value

    def visit(value: Any) -> Any:
        if isinstance(value, Tensor):
            return function(value)
        kind = type(value)
        if hasattr(kind, "to"):  # it decides what moves. A tokenizer's batch moves its own tensors
            is_known = str(getattr(kind.to, "__module__", "")).startswith("transformers.")
            return map_parts(value, visit_tensor) if is_known else value
        if dataclasses.is_dataclass(kind):
            enters = enters_dataclasses and all(field.init for field in dataclasses.fields(kind))
        else:
            is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_make")
            enters = kind in (dict, OrderedDict, list, tuple) or is_named_tuple
        return map_parts(value, visit) if enters else value

    return visit(batch)
