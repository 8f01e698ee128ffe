"""This module flattens the value of a `log` call into named numbers and media.

A bare value must be a number. A mapping may hold more kinds of values, because a dict of metrics
often comes from someone else's code, and one unusual entry must not keep the others from being
logged.
"""

import math
from collections import Counter
from collections.abc import Sequence
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from asynclog.capture import protocols
from asynclog.capture.validation import (
    NUMBERS,
    check_value_is_first,
    contiguous,
    describe,
    mask_token,
    plain,
    plain_tensor,
    to_tensor,
)
from asynclog.core.media import is_wandb_object
from asynclog.core.names import check_name
from asynclog.limits import MAX_NESTING, MAX_VALUES_PER_CALL, MAX_VECTOR_LENGTH


class FlatCall(NamedTuple):
    names: list[str]  # one for each number
    leaves: list[Any]  # plain numbers and tensors. A vector stays whole, and has several names
    media: dict[str, Any]  # text, pictures and wandb's objects
    too_long: dict[str, int]  # the vectors that are left out, with their lengths


def flatten(value: object, name: object) -> FlatCall:
    """Return what `log(value, name=name)` records, or raise its error. This has no side effects."""
    check_value_is_first(value, name)
    if isinstance(name, list | tuple):
        return FlatCall(*_named_vector(value, name), {}, {})
    prefix = None if name is None else check_name(name)
    bare_name = prefix or "loss"
    if not _is_compound(value, bare_name):
        return FlatCall([bare_name], [plain(value, repr(bare_name))], {}, {})
    walk = _Walk()
    walk.add(value, prefix, 0)
    names = [*walk.call.names, *walk.call.media]
    if len(names) > MAX_VALUES_PER_CALL:
        raise _too_many(describe(value, name))
    _check_distinct(names)
    return walk.call


def key_text(key: object) -> object:
    """Turn a number or enum key into a string. Leave other keys for `check_name` to refuse."""
    if type(key) is str:
        return key
    if isinstance(key, Enum):
        return key.value if isinstance(key, str) else key.name
    return str(key) if isinstance(key, (int, float, np.number, np.bool_)) else key


class _Walk:
    """This fills in a `FlatCall`, depth first."""

    def __init__(self) -> None:
        self.call = FlatCall([], [], {}, {})
        self._parts = 0

    def add(self, value: Any, prefix: str | None, depth: int) -> None:
        name = check_name(prefix or "loss")
        # Containers count too: a few that share their children can expand into billions of parts.
        self._parts += 1
        if self._parts > 2 * MAX_VALUES_PER_CALL:
            raise _too_many(f"{name!r:.80}")
        if depth > MAX_NESTING:
            raise ValueError(
                f"{name!r:.80} is nested more than {MAX_NESTING} deep, or contains itself: "
                "flatten it"
            )

        if value is None:
            return
        if type(value) in NUMBERS:
            self._add_leaf([name], value)
        elif isinstance(value, torch.Tensor):
            self._add_tensor(value, name)
        elif not isinstance(value, dict) and _is_media(value):
            if name in self.call.media:
                _check_distinct([name, name])
            self.call.media[name] = mask_token(name, value)
        elif (entries := _entries(value, name)) is not None:
            if not protocols.has(value, "shape", "__array__") or self._fits(len(entries), name):
                for key, inner in entries:
                    part = check_name(key_text(key))
                    self.add(inner, part if prefix is None else f"{prefix}/{part}", depth + 1)
        elif protocols.is_sequence(value):
            self._add_sequence(value, name, depth)
        elif protocols.has(value, "__array__") and not protocols.has(value, "keys"):
            self._add_array(value, name, depth)
        else:
            self._add_leaf([name], plain(value, repr(name)))

    def _add_sequence(self, items: Sequence[Any], name: str, depth: int) -> None:
        # `[0.1]` is the number, as from `get_last_lr()`. A list of mappings is numbered at any
        # length, so that its names stay the same when it grows.
        if len(items) == 1 and _entries(items[0], name) is None:
            self.add(items[0], name, depth + 1)
        elif self._fits(len(items), name):
            for index, item in enumerate(items):
                self.add(item, f"{name}/{index}", depth + 1)

    def _add_array(self, value: Any, name: str, depth: int) -> None:
        shape = getattr(value, "shape", ())
        if self._fits(math.prod(shape), name):
            array = protocols.as_array(value, repr(name))
            if array.dtype.kind in "OUT":  # objects and strings
                self.add(array.tolist(), name, depth + 1)
            elif array.size == 1:
                self._add_leaf([name], plain(array, repr(name)))
            else:
                self._add_tensor(to_tensor(array, repr(name)), name)

    def _add_tensor(self, tensor: torch.Tensor, name: str) -> None:
        count = tensor.numel()
        if count == 1:
            self._add_leaf([name], plain_tensor(tensor, repr(name)))
        elif count and self._fits(count, name):
            vector = contiguous(plain_tensor(tensor, repr(name)))
            self._add_leaf(_element_names(name, vector.shape), vector)

    def _add_leaf(self, names: list[str], leaf: Any) -> None:
        self.call.names.extend(names)
        self.call.leaves.append(leaf)

    def _fits(self, length: int, name: str) -> bool:
        """Tell whether a vector is short enough to log. If it is not, record it in `too_long`."""
        if length > MAX_VECTOR_LENGTH:
            self.call.too_long[name] = length
        return length <= MAX_VECTOR_LENGTH


def _is_compound(value: object, name: str) -> bool:
    if type(value) in NUMBERS or isinstance(value, torch.Tensor):
        return False
    return isinstance(value, dict) or is_wandb_object(value) or _entries(value, name) is not None


def _is_media(value: object) -> bool:
    if isinstance(value, str) or protocols.is_pil_image(value) or protocols.is_figure(value):
        return True
    return is_wandb_object(value) and not protocols.has(value, "keys")  # not `run.summary`


def _entries(value: Any, name: str) -> list[tuple[object, object]] | None:
    if type(value) in NUMBERS:
        return None
    try:
        mapping = protocols.as_mapping(value)
        if mapping is None:
            return None
        if protocols.has(mapping, "items"):
            return list(mapping.items())
        return [(key, mapping[key]) for key in mapping.keys()]  # noqa: SIM118 (it may lack `iter`)
    except Exception as error:
        raise TypeError(
            f"{name!r} is a {type(value).__name__} whose entries cannot be read ({error!s:.200}): "
            "pass a dict"
        ) from error


@lru_cache(maxsize=64)
def _element_names(name: str, shape: tuple[int, ...]) -> list[str]:
    """Name the elements `name/0`, or `name/0/0` in a matrix. An axis of length 1 is skipped."""
    indices = np.ndindex(*(size for size in shape if size > 1))
    return [check_name("/".join([name, *map(str, index)])) for index in indices]


@lru_cache(maxsize=64)
def _vector_names(*given: str) -> tuple[list[str], str]:
    """Return the checked names, and a short text for them to use in errors."""
    names = list(map(check_name, given))
    what = f"{names[:3]}".removesuffix("]") + (", ...]" if len(names) > 3 else "]")
    if len(names) > MAX_VALUES_PER_CALL:
        raise _too_many(what)
    if len(set(names)) != len(names):
        raise ValueError(f"the names {what} repeat: give each element its own")
    return names, what


def _named_vector(value: Any, given: Sequence[Any]) -> tuple[list[str], list[Any]]:
    names, what = _vector_names(*given)
    if isinstance(value, torch.Tensor):
        value = plain_tensor(value, what)
    shape = getattr(value, "shape", None)
    if shape is None and protocols.is_sequence(value):
        shape = (len(value),)
    if shape != (len(names),):
        found = type(value).__name__ if shape is None else f"shape {tuple(shape)}"
        raise ValueError(f"the {len(names)} names {what} need a vector of as many, not {found}")
    if isinstance(value, torch.Tensor) and len(names) > 1:
        return names, [contiguous(value)]
    return names, [plain(leaf, repr(name)) for name, leaf in zip(names, value, strict=True)]


def _check_distinct(names: list[str]) -> None:
    if len(set(names)) != len(names):
        ((name, _),) = Counter(names).most_common(1)
        raise ValueError(f"{name!r} appears twice in one call: rename one of the two")


def _too_many(what: str) -> ValueError:
    return ValueError(
        f"the call with {what} has more than {MAX_VALUES_PER_CALL:,} values: split it, "
        "or use logger.histogram()"
    )
