"""Snapshots of configs, as what JSON can hold.

A config never stops training. An entry that cannot be copied becomes a short text that says why.

An object's own `to_dict()` may hide secrets, so it is used at every depth in place of the object's
fields or its text.
"""

import gc
import math
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum
from functools import partial
from inspect import getattr_static, isclass, ismodule, isroutine
from operator import getitem
from typing import Any, NamedTuple

import torch

from asynclog.capture import protocols
from asynclog.capture.media import Draft, encodable
from asynclog.capture.validation import masked, plain_tensor
from asynclog.core.media import Config
from asynclog.limits import MAX_CONFIG_ENTRY_SIZE, MAX_CONFIG_PARTS, MAX_NESTING

_SHORT_TEXT = 200
_NAMED_IN_WARNING = 5


class _Unfit(Exception):
    """An entry cannot be copied. The message has none of its content."""


class _Slot(NamedTuple):
    """Stands for a tensor until its values have arrived."""

    position: int


def config(value: Any, warn_once: Callable[[Hashable, str], None]) -> Draft:
    copier = _Copier()
    copied = copier.entry(partial(_settings, value), "", ())
    if odd := copier.replaced:
        named = "; ".join(odd[:_NAMED_IN_WARNING]) + ("; ..." if odd[_NAMED_IN_WARNING:] else "")
        warn_once(("config", named), f"the config has a short text in place of {named}")
    elif not isinstance(copied, dict):
        warn_once("config", f"a config has named parts, so {_kind(value)} stands under 'config'")
    copied = copied if isinstance(copied, dict) else {"config": copied}
    return Draft(copier.tensors, lambda *arrived: Config(_fill(copied, arrived)), copier.nbytes)


def _settings(value: Any) -> Any:
    """As the whole config, any object with attributes will do, and so will a class."""
    if value is None:
        return {}
    is_container = protocols.is_sequence(value) or protocols.has(value, "tolist")
    if is_container or _exports_itself(value) or protocols.as_mapping(value) is not None:
        return value
    if protocols.has(value, "to_dict"):  # a table
        return _export(value)
    return _Attributes(value) if hasattr(value, "__dict__") else value


def _exports_itself(value: object) -> bool:
    """Tables and arrays have a `to_dict` too, which hides nothing and may be very slow."""
    return protocols.has(value, "to_dict") and not protocols.has(value, "shape")


def _export(value: Any) -> Any:
    try:
        return value.to_dict()
    except Exception as error:  # its message may show the fields
        raise _Unfit(f"{_kind(value)}.to_dict() raised {_kind(error)}") from None


def _with_exporters(dumped: Any, original: Any) -> Any:
    """pydantic dumps the fields of the objects in a model. Put back those that have `to_dict`."""
    if isinstance(dumped, dict) and _exports_itself(original):
        return original
    if isinstance(dumped, dict):
        parts = original if isinstance(original, Mapping) else getattr(original, "__dict__", {})
        return {key: _with_exporters(inner, parts.get(key)) for key, inner in dumped.items()}
    are_sequences = protocols.is_sequence(dumped) and protocols.is_sequence(original)
    if are_sequences and len(dumped) == len(original):
        return list(map(_with_exporters, dumped, original))
    return dumped


def _text(value: object) -> str:
    """The text of an object may quote the objects that it holds, as that of a `partial` does."""
    text = str(value)
    for inner in _exporters_in(value) if gc.is_tracked(value) else ():
        if (shown := repr(inner)) in text:
            text = text.replace(shown, repr(_export(inner)))
    return text


def _exporters_in(value: object) -> Iterator[object]:
    """The search takes the nearest objects first, and ends early in a large one, like a model."""
    found, seen = [value], set()
    for each in found:
        if id(each) not in seen and not (isclass(each) or ismodule(each) or isroutine(each)):
            seen.add(id(each))
            if _exports_itself(each):
                yield each
            found += gc.get_referents(each)[: MAX_CONFIG_ENTRY_SIZE - len(found)]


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
        original = value
        if _exports_itself(value):
            value = _export(value)
        if parents and (size := _size(value)) > MAX_CONFIG_ENTRY_SIZE:
            shape = getattr(value, "shape", None)
            extent = f"about {size:,} elements" if shape is None else f"shape {tuple(shape)}"
            raise _Unfit(f"{_kind(value)} of {extent}")
        parents = *parents, original

        if isinstance(value, torch.Tensor):
            self.tensors.append(plain_tensor(value, "the tensor"))
            return _Slot(len(self.tensors) - 1)
        if (mapping := protocols.as_mapping(value)) is not None:
            if protocols.has(value, "model_dump") and not _exports_itself(value):
                mapping = _with_exporters(mapping, value)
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
            name = self.entry(partial(_text, key), path, ())
            inner = f"{path}/{name}" if path else name
            value = self.entry(partial(getitem, container, key), inner, parents)
            copied[name] = masked(name, value)
        return copied

    def _leaf(self, value: object) -> object:
        text = encodable(_text(value))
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
