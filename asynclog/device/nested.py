"""Rebuilds a batch, or any nested containers, with other values in place of its tensors."""

import copy
import dataclasses
from array import array
from collections import UserString
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from functools import lru_cache
from operator import is_
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

Function = Callable[[Any], Any]
Mapper = Callable[[Any, Function], Any]

_FLAT_SEQUENCES = (str, bytes, bytearray, memoryview, range, array, UserString)


def map_leaves(value: Any, function: Function, leaf: type = Tensor) -> Any:
    """Returns the same structure and types, with `function(x)` in place of each `leaf` x."""
    if isinstance(value, leaf):
        return function(value)
    return map_parts(value, lambda part: map_leaves(part, function, leaf))


def map_parts(value: Any, function: Function) -> Any:
    """Maps a container's direct children without changing it. Other values pass through."""
    kind: type = type(value)
    mapper = _mapper_for(kind)
    return value if mapper is None else mapper(value, function)


def is_container(kind: type) -> bool:
    return _mapper_for(kind) is not None


@lru_cache(maxsize=1024)
def _mapper_for(kind: type) -> Mapper | None:
    if kind is dict:
        return lambda value, function: {key: function(part) for key, part in value.items()}
    if kind in (list, tuple):
        return lambda value, function: kind(map(function, value))
    if issubclass(kind, PackedSequence):
        return _map_packed
    if issubclass(kind, Mapping):
        return _map_mapping
    if dataclasses.is_dataclass(kind):
        return _map_dataclass
    if issubclass(kind, Sequence) and not issubclass(kind, _FLAT_SEQUENCES):
        return _map_sequence
    return None


def _map_mapping(mapping: Any, function: Function) -> Any:
    old = dict(mapping.items())
    new = {key: function(part) for key, part in old.items()}
    if all(map(is_, old.values(), new.values())):
        return mapping
    return _copy_with(mapping, new) if _has_independent_copy(mapping) else type(mapping)(new)


def _map_sequence(sequence: Any, function: Function) -> Any:
    new = list(map(function, sequence))
    if all(map(is_, sequence, new)):
        return sequence
    if _has_independent_copy(sequence):
        return _copy_with(sequence, dict(enumerate(new)))
    return getattr(sequence, "_make", type(sequence))(new)  # a named tuple has `_make`


def _map_dataclass(instance: Any, function: Function) -> Any:
    result = instance
    for field in dataclasses.fields(instance):
        old = getattr(instance, field.name, None)
        if (new := function(old)) is not old:
            result = copy.copy(instance) if result is instance else result
            object.__setattr__(result, field.name, new)  # also if it is frozen
    return result


def _map_packed(packed: Any, function: Function) -> Any:
    """torch needs `batch_sizes` to stay on the host."""
    data, batch_sizes, *indices = packed
    return packed._make([function(data), batch_sizes, *map(function, indices)])


def _has_independent_copy(container: object) -> bool:
    """Tells whether a shallow copy, which keeps the attributes, can be changed on its own."""
    is_mutable = isinstance(container, MutableMapping | MutableSequence)
    return is_mutable and (isinstance(container, dict | list) or hasattr(container, "__copy__"))


def _copy_with(container: Any, parts: dict[Any, Any]) -> Any:
    result = copy.copy(container)
    if getattr(container, "__dict__", None) is container:  # a dict whose keys are its attributes
        result.__dict__ = result
    for key, part in parts.items():
        result[key] = part
    return result
