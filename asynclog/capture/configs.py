"""Snapshots of configs, as what JSON can hold.

A config never stops training. An entry that cannot be copied becomes a short text that says why.
"""

import math
import traceback
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import partial
from inspect import getattr_static, isroutine
from operator import getitem
from typing import Any, NamedTuple

import torch

from asynclog.capture import protocols
from asynclog.capture.media import Draft, encodable
from asynclog.capture.validation import plain_tensor
from asynclog.core.media import Config
from asynclog.limits import MAX_CONFIG_ENTRY_SIZE, MAX_CONFIG_PARTS, MAX_NESTING

_SHORT_TEXT = 200
_NAMED_IN_WARNING = 5


class _Unfit(Exception):
    """An entry is past one of the limits."""


class _Slot(NamedTuple):
    """Stands for a tensor until its values have arrived."""

    position: int


def config(value: Any, warn_once: Callable[[Hashable, str], None]) -> Draft:
    copier = _Copier()
    copied = copier.entry(partial(_settings, value), "", ())
    if not isinstance(copied, dict):
        copied = {"config": copied}
        warn_once("config", f"a config has named parts, so {_kind(value)} stands under 'config'")
    elif odd := copier.replaced:
        named = "; ".join(odd[:_NAMED_IN_WARNING]) + ("; ..." if odd[_NAMED_IN_WARNING:] else "")
        warn_once(("config", named), f"the config has a short text in place of {named}")
    return Draft(copier.tensors, lambda *arrived: Config(_fill(copied, arrived)), copier.nbytes)


def _settings(value: Any) -> Any:
    """As the whole config, any object with attributes will do, and so will a class."""
    if value is None:
        return {}
    is_container = protocols.is_sequence(value) or protocols.has(value, "tolist")
    if is_container or protocols.as_mapping(value) is not None:
        return value
    if protocols.has(value, "to_dict"):
        return value.to_dict()
    return _Attributes(value) if hasattr(value, "__dict__") else value


class _Attributes:
    """An object's public attributes, as a mapping that reads each only when it is asked for."""

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def keys(self) -> list[str]:
        public = (name for name in dir(self._owner) if not name.startswith("_"))
        return [name for name in public if not isroutine(getattr_static(self._owner, name, None))]

    def __getitem__(self, name: str) -> object:
        return getattr(self._owner, name)


class _Copier:
    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self.replaced: list[str] = []  # for the warning
        self.nbytes = 0
        self._parts = 0

    def entry(self, read: Callable[[], object], path: str, parents: tuple[object, ...]) -> Any:
        """Even reading an entry can fail, as with Hydra's missing values."""
        try:
            return self._copy(read(), path, parents)
        except Exception as error:
            text = _explain(error)
            self.replaced.append(f"{path!r} {text}")
            return text

    def _copy(self, value: Any, path: str, parents: tuple[object, ...]) -> Any:
        if any(value is parent for parent in parents):
            raise _Unfit("contains itself")
        if len(parents) > MAX_NESTING:
            raise _Unfit(f"nested more than {MAX_NESTING} deep")
        if parents and (size := _size(value)) > MAX_CONFIG_ENTRY_SIZE:
            shape = getattr(value, "shape", None)
            extent = f"about {size:,} elements" if shape is None else f"shape {tuple(shape)}"
            raise _Unfit(f"{_kind(value)} of {extent}")
        parents = *parents, value

        if isinstance(value, torch.Tensor):
            self.tensors.append(plain_tensor(value, "the tensor"))
            return _Slot(len(self.tensors) - 1)
        if (mapping := protocols.as_mapping(value)) is not None:
            return self._copy_all(mapping, list(mapping.keys()), path, parents)
        if protocols.has(value, "tolist"):
            value = value.tolist()
        if protocols.is_sequence(value):
            return list(self._copy_all(value, range(len(value)), path, parents).values())
        return self._leaf(value)

    def _copy_all(
        self, container: Any, keys: Sequence[Any], path: str, parents: tuple[object, ...]
    ) -> dict[str, Any]:
        # A few containers that share their children can unfold into billions.
        if self._parts + len(keys) > MAX_CONFIG_PARTS:
            raise _Unfit(f"past the limit of {MAX_CONFIG_PARTS:,} parts")
        self._parts += len(keys)
        copied = {}
        for key in keys:
            name = self.entry(partial(str, key), path, ())
            inner = f"{path}/{name}" if path else name
            copied[name] = self.entry(partial(getitem, container, key), inner, parents)
        return copied

    def _leaf(self, value: object) -> object:
        text = encodable(str(value))
        if len(text) > MAX_CONFIG_ENTRY_SIZE and not isinstance(value, str):
            raise _Unfit(f"{_kind(value)} of {len(text):,} characters")
        self.nbytes += len(text)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int | float) and not isinstance(value, Enum):
            return int(value) if isinstance(value, int) else float(value)
        return text


def _size(value: Any, depth: int = 0) -> int:
    """Roughly how many elements a container has. A list's first item stands for all."""
    if protocols.has(value, "shape", "tolist"):
        return math.prod(value.shape)
    if protocols.is_sequence(value) and len(value) and depth < MAX_NESTING:
        with suppress(Exception):  # the item's own entry will report it
            return len(value) * max(_size(value[0], depth + 1), 1)
    return len(value) if isinstance(value, Mapping) or protocols.is_sequence(value) else 1


def _fill(node: Any, arrived: Sequence[torch.Tensor]) -> Any:
    if isinstance(node, dict):
        return {key: _fill(inner, arrived) for key, inner in node.items()}
    if isinstance(node, list):
        return [_fill(inner, arrived) for inner in node]
    return arrived[node.position].tolist() if isinstance(node, _Slot) else node


def _explain(error: Exception) -> str:
    lines = traceback.format_exception_only(error)  # it copes with an error whose str() fails
    text = str(error) if isinstance(error, _Unfit) else lines[0].partition("\n")[0]
    return f"<{encodable(text[:_SHORT_TEXT])}>"


def _kind(value: object) -> str:
    return type(value).__name__
