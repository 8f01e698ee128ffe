"""Telling, in a run on the CPU, which calls would wait on a GPU."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch.amp.grad_scaler import GradScaler

from asynclog.syncs.blame import Site, Stack
from asynclog.syncs.intercept import calls_of
from asynclog.syncs.kinds import Kind, kind_of
from asynclog.syncs.private import checks_overflow_itself

# What `y.device` gives while the finder predicts. Its identity tells `x.to(y.device)`, which would
# move nothing, from `x.to(device)`. A parameter's device is where batches are sent, so it is not.
_A_TENSORS_DEVICE = torch.device("cpu")


class Predictor:
    """Its handlers make a call, and give `count` the site of each wait that they predict."""

    def __init__(self, count: Callable[[Site | None], None]) -> None:
        self._count = count
        self._just_copied: Site | None = None
        self._wanted_scalers: WeakSet[GradScaler] = WeakSet()

    def call(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        name = getattr(function, "__name__", "")
        if not (name == "to" and any(x is _A_TENSORS_DEVICE for x in (*args, *kwargs.values()))):
            self._predict(name, kind_of(name, args, kwargs))
        result = function(*args, **kwargs)
        is_cpu = name == "__get__" and type(result) is torch.device and result == _A_TENSORS_DEVICE
        return _A_TENSORS_DEVICE if is_cpu and type(args[0]) is torch.Tensor else result

    @contextmanager
    def watching_scalers(self) -> Iterator[None]:
        """Without a GPU, a GradScaler turns itself off, and forgets whether it was asked to."""
        with (
            calls_of(self._make_scaler, "__init__", GradScaler),
            calls_of(self._step_scaler, "step", GradScaler),
        ):
            yield

    def _make_scaler(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        function(*args, **kwargs)
        given = inspect.signature(function).bind(*args, **kwargs).arguments
        if given.get("enabled", True):
            self._wanted_scalers.add(args[0])

    def _step_scaler(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        scaler, optimizer = args[0], args[1] if len(args) > 1 else kwargs.get("optimizer")
        is_on = scaler.is_enabled() or scaler in self._wanted_scalers
        if is_on and not checks_overflow_itself(optimizer):
            self._count(Stack.here().site(Kind.SCALER))
        return function(*args, **kwargs)

    def _predict(self, name: str, kind: Kind | None) -> None:
        if kind is None or (stack := Stack.here()).is_host_work(kind):
            return
        site = stack.site(kind)
        # In `x.cpu().numpy()`, only the first call would wait.
        is_on_host = site == self._just_copied and name != "cpu"
        self._just_copied = site if name == "cpu" else None
        if not is_on_host:
            self._count(site)
