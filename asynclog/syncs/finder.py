"""Watches a block of code, and counts its waits for the GPU.

Once the program has started CUDA, torch says which calls waited, and the finder times them. Until
then it predicts from the kind of call, and the predictions are reported if CUDA never starts.
"""

import inspect
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch.amp.grad_scaler import GradScaler

from asynclog.epoch import Epoch
from asynclog.logger import AsyncLogger
from asynclog.runtime import terminal
from asynclog.runtime.diagnostics import warn
from asynclog.syncs.blame import Kind, Site, Stack, kind_of
from asynclog.syncs.hooks import (
    DebugMode,
    TensorCalls,
    checks_overflow_itself,
    intercept,
    unwatched_compilations,
)
from asynclog.syncs.report import SyncReport, Tally

_SYNCHRONIZERS = (torch.accelerator, torch.cpu, torch.cuda, torch.cuda.Event, torch.cuda.Stream)
_OWN_WAITS = {"__getitem__": Epoch, "summary": Epoch, "total": AsyncLogger, "flush": AsyncLogger}

# While the finder predicts, `y.device` returns this object. Its identity tells `x.to(y.device)`,
# which would move nothing, from `x.to(device)`. A parameter's `device` is left alone, because
# programs send their batches there.
_A_TENSORS_DEVICE = torch.device("cpu")


@contextmanager
def find_syncs(*, quiet: bool = False) -> Iterator[SyncReport]:
    """Find the lines in the block that wait for the GPU or, without one, that would.

    However the block ends, the report is then filled in and, unless `quiet`, printed on standard
    error. The block runs slower, compiles its code again, and leaves attention's inference fast
    path. It misses `torch.Event.synchronize()`, a `synchronize` that was imported by name earlier,
    and without a GPU, a GradScaler that was made earlier. Other threads' waits are not timed.
    """
    finder, report = _Finder(), SyncReport()
    pid, began, missed = os.getpid(), time.perf_counter(), unwatched_compilations()
    try:
        with finder.watching():
            yield report
    finally:
        if os.getpid() == pid:  # a forked child may leave the block too
            finder.fill(report, time.perf_counter() - began)
            if not quiet:
                terminal.write(str(report), sys.stderr)
            if unwatched_compilations() > missed:
                warn(
                    "with this version of torch, the report may lack waits at the graph breaks "
                    "of compiled code: leave out torch.compile, or use torch 2.7 or later"
                )


class _TimedCall(threading.local):
    """Holds the state of the call that each thread is timing."""

    is_running = False
    has_waited = False


class _Finder:
    """Any thread may wait. The tallies are changed under the lock."""

    def __init__(self) -> None:
        self._debug_mode = DebugMode(self._on_warning)
        self._call = _TimedCall()
        self._lock = threading.Lock()
        self._measured: defaultdict[Site, Tally] = defaultdict(Tally)
        self._predicted: defaultdict[Site, Tally] = defaultdict(Tally)
        self._predictor = _Predictor(self._count_prediction)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self._debug_mode, ExitStack() as stack:
            for module_or_class in _SYNCHRONIZERS:
                stack.enter_context(intercept(module_or_class, "synchronize", self._handle))
            for name, owner in _OWN_WAITS.items():
                stack.enter_context(intercept(owner, name, self._handle_own_wait))
            stack.enter_context(self._predictor.watching_scalers())
            stack.enter_context(TensorCalls(self._handle))
            self._debug_mode.enable()
            yield

    def fill(self, report: SyncReport, seconds: float) -> None:
        on_gpu = self._debug_mode.has_gpu()
        with self._lock:
            report.fill(self._measured if on_gpu else self._predicted, on_gpu, seconds)

    def _handle(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        call = self._call
        if call.is_running:  # part of a call that is being timed already
            return function(*args, **kwargs)
        if not self._debug_mode.enable():
            return self._predictor.call(function, args, kwargs)
        name = getattr(function, "__name__", "")
        # The debug mode misses most of these.
        call.has_waited = name == "synchronize" and function.__module__ != "torch.cpu"
        began = time.perf_counter()
        try:
            call.is_running = True
            return function(*args, **kwargs)
        finally:
            call.is_running = False
            if call.has_waited:  # once, however many warnings it gave
                seconds = time.perf_counter() - began
                self._count(kind_of(name, args, kwargs) or Kind.OTHER, seconds)

    def _handle_own_wait(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Reading a summary after its epoch is the fix for other waits, and so is not listed."""
        is_after_epoch = isinstance(args[0], Epoch) and not args[0]._is_open
        began = time.perf_counter()
        result = function(*args, **kwargs)
        seconds = time.perf_counter() - began
        if not is_after_epoch and not (stack := Stack()).is_host_work(Kind.LOGGER):
            self._count(Kind.LOGGER, seconds)
            self._count_prediction(stack.site(Kind.LOGGER))
        return result

    def _on_warning(self) -> None:
        if self._call.is_running:
            self._call.has_waited = True
        else:  # on another thread, or from a function that takes no tensor
            self._count(Kind.OTHER, None)

    def _count(self, kind: Kind, seconds: float | None) -> None:
        if site := Stack().site(kind):
            with self._lock:
                self._measured[site].add(seconds)

    def _count_prediction(self, site: Site | None) -> None:
        if site:
            with self._lock:
                self._predicted[site].add(None)


class _Predictor:
    """Predicts, in a run on the CPU, which calls would wait on a GPU, and tells `count`."""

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
            intercept(GradScaler, "__init__", self._make_scaler),
            intercept(GradScaler, "step", self._use_scaler),
            intercept(GradScaler, "get_scale", self._use_scaler),
        ):
            yield

    def _make_scaler(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        function(*args, **kwargs)
        given = inspect.signature(function).bind(*args, **kwargs).arguments
        if given.get("enabled", True):
            self._wanted_scalers.add(args[0])

    def _use_scaler(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """`step` waits unless its optimizer is fused. `get_scale` has none, and always waits."""
        scaler, optimizer = args[0], args[1] if len(args) > 1 else kwargs.get("optimizer")
        is_on = scaler.is_enabled() or scaler in self._wanted_scalers
        if is_on and not checks_overflow_itself(optimizer):
            self._count(Stack().site(Kind.SCALER))
        return function(*args, **kwargs)

    def _predict(self, name: str, kind: Kind | None) -> None:
        if kind is None or (stack := Stack()).is_host_work(kind):
            return
        site = stack.site(kind)
        # In `x.cpu().numpy()`, only the first call would wait.
        is_on_host = site == self._just_copied and name != "cpu"
        self._just_copied = site if name == "cpu" else None
        if not is_on_host:
            self._count(site)
