"""This module copies a config into values that JSON can hold.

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
from asynclog.capture.validation import mask_token, plain_tensor
from asynclog.core.media import Config
from asynclog.limits import MAX_CONFIG_ENTRY_SIZE, MAX_CONFIG_PARTS, MAX_NESTING

_SHORT_TEXT = 200
_NAMED_IN_WARNING = 5


class _CannotCopy(Exception):
    """An entry cannot be copied. The message must not show the entry's content."""


class _TensorPlaceholder(NamedTuple):
    """This replaces a tensor in the copy until the tensor's values have arrived."""

    position: int


def config(value: Any, warn_once: Callable[[Hashable, str], None]) -> Draft:
    copier = _Copier()
    copied = copier.entry(partial(_top_level, value), "", ())
    if replaced := copier.replaced:
        named = "; ".join(replaced[:_NAMED_IN_WARNING]) + (
            "; ..." if replaced[_NAMED_IN_WARNING:] else ""
        )
        warn_once(("config", named), f"the config has a short text in place of {named}")
    elif not isinstance(copied, dict):
        warn_once("config", f"a config has named parts, so {_type_name(value)} goes under 'config'")
    copied = copied if isinstance(copied, dict) else {"config": copied}
    return Draft(
        copier.tensors, lambda *arrived: Config(_fill_in_tensors(copied, arrived)), copier.nbytes
    )


def _top_level(value: Any) -> Any:
    """Prepare the top level of a config, which may be any object or class with attributes."""
    if value is None:
        return {}
    is_container = protocols.is_sequence(value) or protocols.has(value, "tolist")
    if is_container or _has_own_to_dict(value) or protocols.as_mapping(value) is not None:
        return value
    if protocols.has(value, "to_dict"):  # a table
        return _call_to_dict(value)
    return _Attributes(value) if hasattr(value, "__dict__") else value


def _has_own_to_dict(value: object) -> bool:
    """Ignore the `to_dict` of tables and arrays: it hides no secrets, and may be very slow."""
    return protocols.has(value, "to_dict") and not protocols.has(value, "shape")


def _call_to_dict(value: Any) -> Any:
    try:
        return value.to_dict()
    except Exception as error:  # its message may show the fields
        raise _CannotCopy(f"{_type_name(value)}.to_dict() raised {_type_name(error)}") from None


def _undo_dump(dumped: Any, original: Any) -> Any:
    """pydantic dumps the fields of the objects in a model. Put back those that have `to_dict`."""
    if isinstance(dumped, dict) and _has_own_to_dict(original):
        return original
    if isinstance(dumped, dict):
        parts = original if isinstance(original, Mapping) else getattr(original, "__dict__", {})
        return {key: _undo_dump(inner, parts.get(key)) for key, inner in dumped.items()}
    are_sequences = protocols.is_sequence(dumped) and protocols.is_sequence(original)
    if are_sequences and len(dumped) == len(original):
        return list(map(_undo_dump, dumped, original))
    return dumped


def _text(value: object) -> str:
    """Return `str(value)`, with `to_dict()` in place of inner objects that may hold secrets.

    An object's text may quote the objects that it holds, as the text of a `partial` does.
    """
    text = str(value)
    for inner in _inner_objects_with_to_dict(value) if gc.is_tracked(value) else ():
        if (shown := repr(inner)) in text:
            text = text.replace(shown, repr(_call_to_dict(inner)))
    return text


def _inner_objects_with_to_dict(value: object) -> Iterator[object]:
    """Find inner objects with `to_dict`, nearest first. Stop early in a large object."""
    found, seen = [value], set()
    for each in found:
        if id(each) not in seen and not (isclass(each) or ismodule(each) or isroutine(each)):
            seen.add(id(each))
            if _has_own_to_dict(each):
                yield each
            found += gc.get_referents(each)[: MAX_CONFIG_ENTRY_SIZE - len(found)]


class _Attributes:
    """This shows an object's public attributes as a mapping, and reads each only on demand."""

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
        """Read and copy one entry. Even reading can fail, as with Hydra's missing values."""
        try:
            return self._copy(read(), path, parents)
        except Exception as error:
            text = _explain(error)
            self.replaced.append(f"{path!r} {text}")
            return text

    def _copy(self, value: Any, path: str, parents: tuple[object, ...]) -> Any:
        if any(value is parent for parent in parents):
            raise _CannotCopy("contains itself")
        if len(parents) > MAX_NESTING:
            raise _CannotCopy(f"nested more than {MAX_NESTING} deep")
        original = value
        if _has_own_to_dict(value):
            value = _call_to_dict(value)
        if parents and (size := _size(value)) > MAX_CONFIG_ENTRY_SIZE:
            shape = getattr(value, "shape", None)
            extent = f"about {size:,} elements" if shape is None else f"shape {tuple(shape)}"
            raise _CannotCopy(f"{_type_name(value)} of {extent}")
        parents = *parents, original

        if isinstance(value, torch.Tensor):
            self.tensors.append(plain_tensor(value, "the tensor"))
            return _TensorPlaceholder(len(self.tensors) - 1)
        if (mapping := protocols.as_mapping(value)) is not None:
            if protocols.has(value, "model_dump") and not _has_own_to_dict(value):
                mapping = _undo_dump(mapping, value)
            return self._copy_all(mapping, list(mapping.keys()), path, parents)
        if protocols.has(value, "tolist"):
            value = value.tolist()
        if protocols.is_sequence(value):
            return list(self._copy_all(value, range(len(value)), path, parents).values())
        return self._leaf(value)

    def _copy_all(
        self, container: Any, keys: Sequence[Any], path: str, parents: tuple[object, ...]
    ) -> dict[str, Any]:
        # A few containers that share their children can expand into billions of parts.
        if self._parts + len(keys) > MAX_CONFIG_PARTS:
            raise _CannotCopy(f"past the limit of {MAX_CONFIG_PARTS:,} parts")
        self._parts += len(keys)
        copied = {}
        for key in keys:
            name = self.entry(partial(_text, key), path, ())
            inner = f"{path}/{name}" if path else name
            value = self.entry(partial(getitem, container, key), inner, parents)
            copied[name] = mask_token(name, value)
        return copied

    def _leaf(self, value: object) -> object:
        text = encodable(_text(value))
        if len(text) > MAX_CONFIG_ENTRY_SIZE and not isinstance(value, str):
            raise _CannotCopy(f"{_type_name(value)} of {len(text):,} characters")
        self.nbytes += len(text)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int | float) and not isinstance(value, Enum):
            return int(value) if isinstance(value, int) else float(value)
        return text


def _size(value: Any, depth: int = 0) -> int:
    """Estimate a container's number of elements. Assume a list's items are like its first."""
    if protocols.has(value, "shape", "tolist"):
        return math.prod(value.shape)
    if protocols.is_sequence(value) and len(value) and depth < MAX_NESTING:
        with suppress(Exception):  # the item's own entry will report it
            return len(value) * max(_size(value[0], depth + 1), 1)
    return len(value) if isinstance(value, Mapping) or protocols.is_sequence(value) else 1


def _fill_in_tensors(node: Any, arrived: Sequence[torch.Tensor]) -> Any:
    if isinstance(node, dict):
        return {key: _fill_in_tensors(inner, arrived) for key, inner in node.items()}
    if isinstance(node, list):
        return [_fill_in_tensors(inner, arrived) for inner in node]
    return arrived[node.position].tolist() if isinstance(node, _TensorPlaceholder) else node


def _explain(error: Exception) -> str:
    lines = traceback.format_exception_only(error)  # it copes with an error whose str() fails
    text = str(error) if isinstance(error, _CannotCopy) else lines[0].partition("\n")[0]
    return f"<{encodable(text[:_SHORT_TEXT])}>"


def _type_name(value: object) -> str:
    return type(value).__name__
