"""`logger.watch` returns a `Watch`. `Watches` starts and lists the watches of one logger."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self
from weakref import WeakValueDictionary

from torch import nn
from torch.optim import Optimizer

from asynclog.capture.torch_compile import uncompiled
from asynclog.errors import AsyncLogError
from asynclog.sinks.base import check_count
from asynclog.watch.context import Context
from asynclog.watch.model import choose_modules, unwrap
from asynclog.watch.observer import Observer, Observers, Spike
from asynclog.watch.optimizers import check_optimizers
from asynclog.watch.statistics import check_statistics
from asynclog.watch.watcher import Watcher


class Watch:
    """`AsyncLogger.watch` makes this. It measures until you close it or its logger.

    A copy of a watch is closed and empty. Copying a model that holds a watch makes such a copy.
    """

    __module__ = "asynclog"  # for pickles

    _watcher: Watcher | None = None
    _observer: Observer | None = None
    _statistics: Sequence[str] = ()
    _flush: Callable[[], object]

    @uncompiled
    def measure(self, optimizer: Optimizer | None = None) -> None:
        """Take this step's gradients now, and not as the last backward pass left them.

        Call it if your loop completes the gradients itself, as with an all-reduce of its own.
        If you pass one of several optimizers, it takes only that optimizer's gradients.
        """
        if self._watcher is not None and self._watcher.is_open:
            self._watcher.measure(optimizer)

    @property
    def spikes(self) -> list[Spike]:
        """List the spikes of `grad_norm/total` so far, on the rank that writes. It never waits."""
        return [] if self._observer is None else self._observer.spikes.copy()

    @uncompiled
    def heatmap(self, statistic: str = "grad_norm") -> Any:
        """Return a PIL image of the statistic, by layer and step. It waits for the steps so far."""
        if self._observer is None:
            raise AsyncLogError("this is a copy of a watch, and has none of its values")
        if statistic not in self._statistics:
            watched = ", ".join(self._statistics)
            raise ValueError(f"{statistic!r:.60} is not watched: use one of {watched}")
        self._flush()
        return self._observer.picture(statistic)

    def close(self) -> None:
        """Remove the hooks, and log the heat map. A second call does nothing."""
        self.__exit__(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._watcher is not None:
            self._watcher.close(has_failed=kind is not None)
            self._watcher = None  # this frees the model too

    def __reduce__(self) -> tuple[type["Watch"], tuple[()]]:
        return Watch, ()


class Watches:
    """Each logger has one, which only the user's threads use."""

    def __init__(self, observers: Observers, context: Context, flush: Callable[[], object]) -> None:
        self.graph = context.graph
        self._observers = observers
        self._context = context
        self._flush = flush
        self._by_scope: WeakValueDictionary[str, Watcher] = WeakValueDictionary()

    def start(
        self,
        logger: object,
        model: nn.Module,
        optimizer: object,
        stats: object,
        outputs: object,
        every: int,
    ) -> Watch:
        if not isinstance(model, nn.Module):
            raise TypeError(f"watch takes a torch.nn.Module, not {model!r:.80}")
        every = check_count(every, "every")
        modules = {} if outputs is None else choose_modules(model, outputs)
        statistics = check_statistics(stats, has_outputs=bool(modules))
        optimizers = check_optimizers(optimizer)
        self._context.recorder.queue.accepts_calls()  # or raise
        for earlier in self.open_watchers():  # as in a notebook, or with a new optimizer
            if unwrap(earlier.model)[-1] is unwrap(model)[-1] and earlier.overlaps(optimizers):
                earlier.close()
        scope = self._free_scope(type(unwrap(model)[-1]).__name__)
        context = replace(self._context, scope=scope, logger=logger)

        watch = Watch()
        watch._observer, watch._statistics = self._observers.get(scope), statistics
        watch._flush = self._flush
        watch._watcher = self._by_scope[scope] = Watcher(
            model, optimizers, modules, statistics, every, watch._observer, context
        )
        return watch

    def open_watchers(self) -> list[Watcher]:
        return [each for each in list(self._by_scope.values()) if each.is_open]

    def _free_scope(self, kind: str) -> str:
        """The first watch has no scope in its names. A further watch has its model's class."""
        taken = {scope for scope, each in list(self._by_scope.items()) if each.is_open}
        scopes = itertools.chain(["", kind], (f"{kind}-{n}" for n in itertools.count(2)))
        return next(scope for scope in scopes if scope not in taken)
