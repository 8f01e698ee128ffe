"""Inside `torch.compile`, each use of `log`, `count` or `logger.step` becomes one graph op.

Names and text are constants of the graph. The step and all numbers are graph inputs, so changing
them causes no recompilation, unless `dynamic=False` makes the compiler freeze Python numbers. A
call that holds anything else breaks the graph. The compiler never sees the logger's own state: the
ops read it as they run, and find the logger by its `token`.
"""

import dataclasses
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from asynclog.capture.flattening import key_text
from asynclog.capture.open_spans import outside_epoch
from asynclog.capture.recorder import Recorder
from asynclog.core.entries import NO_SPAN
from asynclog.device.torch_private import define_effect, hidden_from_compiler
from asynclog.errors import AsyncLogError
from asynclog.limits import MAX_NESTING, MAX_VECTOR_LENGTH
from asynclog.runtime import lifecycle

_SEPARATOR = "\x1f\x1e"  # an op takes a string, but not a list of them
# Tuples, as torch 2.6 cannot trace a union such as `list | tuple`.
_LISTS = (list, tuple)
_NUMERIC = (torch.Tensor, int, float, np.ndarray, np.generic)

P = ParamSpec("P")
R = TypeVar("R")


# Python may call these inside compiled code. If the compiler traced them, `fullgraph=True` would
# raise an error in the user's loop.
for _owner, _name in lifecycle.INTERRUPTIONS:
    setattr(_owner, _name, hidden_from_compiler(getattr(_owner, _name)))


def uncompiled(function: Callable[P, R]) -> Callable[P, R]:
    """Do what `torch.compiler.disable` does, but import the slow compiler only if it is used."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if is_dynamo_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return call


def record(token: str, value: Any, step: Any, name: Any, weight: Any, into: Any = None) -> None:
    """The compiler traces this for `Recorder.record`. `into` is a span's id, as a tensor."""
    is_bare = isinstance(name, _LISTS) or isinstance(value, _NUMERIC)
    if is_bare:
        strings = name if isinstance(name, _LISTS) else ["loss" if name is None else name]
        values = [value]
    else:
        found = _flatten(value, name, 0)
        texts = [pair for pair in found if isinstance(pair[1], str) and _SEPARATOR not in pair[1]]
        numbers = [pair for pair in found if isinstance(pair[1], _NUMERIC)]
        distinct = {path for path, _ in texts + numbers if isinstance(path, str) and path}
        if _entries(value) is None or len(distinct) < len(found):
            _record_outside_graph(token, value, step, name, weight, into)  # or raise its error
            return
        strings = [path for path, _ in numbers] + [part for pair in texts for part in pair]
        values = [number for _, number in numbers]
    _log(
        token,
        _SEPARATOR.join(strings),
        is_bare,
        [_tensor(value) for value in values],
        None if step is None else _tensor(step),
        _tensor(weight),
        into,
    )


def count(token: str, name: Any, n: Any, step: Any) -> None:
    """The compiler traces this in place of `Counters.count`."""
    if isinstance(name, str) and isinstance(n, _NUMERIC):
        _count(token, name, _tensor(n), None if step is None else _tensor(step))
    else:
        _count_outside_graph(token, name, n, step)  # or raise its error


def fix_step(token: str, step: Any) -> None:
    """The compiler traces this in place of `Recorder.fix_step`."""
    if step is None or (isinstance(step, _NUMERIC) and not isinstance(step, bool)):
        _set_step(token, None if step is None else _tensor(step))
    else:
        _fix_step_outside_graph(token, step)  # or raise its error


def _unpack(packed: str, is_bare: bool, values: list[torch.Tensor]) -> tuple[object, object]:
    """Rebuild a call's value and name. `packed` has the values' names, then name-text pairs."""
    strings = packed.split(_SEPARATOR) if packed else []
    if is_bare:
        return values[0], strings[0] if len(strings) == 1 else strings
    texts = strings[len(values) :]
    names, leaves = strings[: len(values)] + texts[::2], [*values, *texts[1::2]]
    return dict(zip(names, leaves, strict=True)), None


def _flatten(value: Any, name: Any, depth: int) -> list[tuple[Any, Any]]:
    """This is the traceable part of `flattening.flatten`. It leaves other containers whole."""
    entries = _entries(value)
    if entries is None and isinstance(value, _LISTS) and len(value) <= MAX_VECTOR_LENGTH:
        if len(value) == 1 and _entries(value[0]) is None and depth < MAX_NESTING:
            return _flatten(value[0], name, depth + 1)
        entries = [(str(index), item) for index, item in enumerate(value)]
    if entries is None or depth == MAX_NESTING or not all(isinstance(k, str) for k, _ in entries):
        return [] if value is None else [(name, value)]
    found = []
    for key, inner in entries:
        found += _flatten(inner, key if name is None else f"{name}/{key}", depth + 1)
    return found


def _entries(value: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        return [(key_text(key), inner) for key, inner in value.items()]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return [(field, getattr(value, field)) for field in type(value)._fields]
    if value is None or isinstance(value, (*_NUMERIC, *_LISTS, str, type)):
        return None
    if hasattr(value, "__dataclass_fields__"):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return None


def _pipeline(token: str) -> Any:
    pipeline = lifecycle.find(token)
    if pipeline is None:
        raise AsyncLogError("this logger is closed, or belongs to another process")
    return pipeline


def _recorder(token: str) -> Recorder:
    return _pipeline(token).recorder


def _record(token: str, value: Any, step: Any, name: Any, weight: Any, into: Any) -> None:
    recorder, span_id = _recorder(token), NO_SPAN if into is None else int(into)
    if span_id and span_id not in recorder.spans:
        raise outside_epoch("add")
    recorder.record(value, step, name, weight, span_id)


def _run_count(token: str, name: Any, n: Any, step: Any) -> None:
    _pipeline(token).counters.count(name, n, step)


def _fix_step(token: str, step: Any) -> None:
    _recorder(token).fix_step(step)


def _read_step(token: str) -> torch.Tensor:
    return torch.tensor(_recorder(token).steps.current_or(0), dtype=torch.int64, device="cpu")


_record_outside_graph = uncompiled(_record)
_count_outside_graph = uncompiled(_run_count)
_fix_step_outside_graph = uncompiled(_fix_step)


def _tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach()
    if isinstance(value, float):
        # The compiler makes a fill value a constant, and recompiles when it changes. A factor
        # stays an input.
        return torch.ones((), dtype=torch.float64, device="cpu") * value
    if isinstance(value, int):
        return torch.scalar_tensor(value, dtype=torch.int64, device="cpu")
    return torch.as_tensor(value, device="cpu")


def _run_log(
    token: str,
    names: str,
    is_bare: bool,
    values: list[torch.Tensor],
    step: torch.Tensor | None,
    weight: torch.Tensor,
    into: torch.Tensor | None,
) -> None:
    value, name = _unpack(names, is_bare, values)
    _record(token, value, step, name, weight, into)


_log = define_effect(
    "asynclog::log",
    "(str token, str names, bool is_bare, Tensor[] values, Tensor? step, Tensor weight, "
    "Tensor? into) -> ()",
    _run_log,
)
_count = define_effect(
    "asynclog::count", "(str token, str name, Tensor n, Tensor? step) -> ()", _run_count
)
_set_step = define_effect("asynclog::set_step", "(str token, Tensor? step) -> ()", _fix_step)
# It returns a tensor. An int would be read before the graph runs, and so miss earlier ops.
read_step = define_effect(
    "asynclog::read_step",
    "(str token) -> Tensor",
    _read_step,
    lambda: torch.empty((), dtype=torch.int64, device="cpu"),
)
