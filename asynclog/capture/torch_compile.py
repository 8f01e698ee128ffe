"""`log` inside `torch.compile`: the call becomes one custom op in the graph.

Names are constants of the graph. The step and all values are its inputs, so that changing them
compiles nothing anew.
"""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from asynclog.device.torch_private import define_effect
from asynclog.errors import AsyncLogError
from asynclog.limits import MAX_NESTING
from asynclog.runtime import lifecycle

_SEPARATOR = "\x1f\x1e"  # an op takes a string, but not a list of them

P = ParamSpec("P")
R = TypeVar("R")


def uncompiled(function: Callable[P, R]) -> Callable[P, R]:
    """As `torch.compiler.disable`, which takes seconds to import in programs that never compile."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if is_dynamo_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return call


def record(token: str, value: Any, step: Any, name: Any, weight: Any, into: Any = None) -> None:
    """What the compiler traces in place of `Recorder.record`. `into`: a span's id, as a tensor."""
    is_vector = isinstance(name, (list, tuple))  # torch 2.6 cannot trace `list | tuple`
    if is_vector:
        names, values = list(name), [value]
    else:
        found = _flatten(value, name, 0)
        names, values = list(found), list(found.values())
    _log(
        token,
        _SEPARATOR.join(names),
        is_vector,
        [_tensor(value) for value in values],
        None if step is None else _tensor(step),
        _tensor(weight),
        into,
    )


def _flatten(value: Any, name: str | None, depth: int) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        return {"loss" if name is None else name: value}
    if depth == MAX_NESTING:
        raise ValueError(f"{name!r} is nested more than {MAX_NESTING} deep: flatten it")
    found = {}
    for key, inner in value.items():
        for path, leaf in _flatten(
            inner, key if name is None else f"{name}/{key}", depth + 1
        ).items():
            if path in found:
                raise ValueError(f"{path!r} stands twice in one call: rename one of the two")
            found[path] = leaf
    return found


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
    is_vector: bool,
    values: list[torch.Tensor],
    step: torch.Tensor | None,
    weight: torch.Tensor,
    into: torch.Tensor | None,
) -> None:
    pipeline = lifecycle.find(token)
    if pipeline is None:
        raise AsyncLogError("this logger is closed, or belongs to another process")
    keys = names.split(_SEPARATOR) if names else []
    value, name = (values[0], keys) if is_vector else (dict(zip(keys, values, strict=True)), None)
    pipeline.recorder.record(value, step, name, weight, 0 if into is None else int(into))


_log = define_effect(
    "asynclog::log",
    "str token, str names, bool is_vector, Tensor[] values, Tensor? step, Tensor weight, "
    "Tensor? into",
    _run_log,
)
