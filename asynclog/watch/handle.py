"""What `logger.watch` gives, and a logger's register of its watches."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import TracebackType
from typing import Any, Self
from weakref import WeakValueDictionary

from torch import nn
from torch.optim import Optimizer

from asynclog.capture.torch_compile import uncompiled
from asynclog.errors import AsyncLogError
from asynclog.sinks.base import check_count
from asynclog.watch.context import Context
from asynclog.watch.model import choose_modules, unwrap
from asynclog.watch.optimizers import check_optimizers
from asynclog.watch.spikes import Spike
from asynclog.watch.statistics import check_statistics
from asynclog.watch.table import Table
from asynclog.watch.tables import Tables
from asynclog.watch.watcher import Watcher


class Watch:
    """Made by `AsyncLogger.watch`. It goes on until it, or its logger, is closed.

    A copy, as in that of a model which holds one, is closed and empty.
    """

    __module__ = "asynclog"  # for pickles

    _watcher: Watcher | None = None
    _table: Table | None = None
    _statistics: Sequence[str] = ()
    _catch_up: Callable[[], object]

    @uncompiled
    def measure(self, optimizer: Optimizer | None = None) -> None:
        """Take this step's gradients now, and not as the last backward pass left them.

        Call it if your loop completes them itself, as with an all-reduce of its own. Given one of
        several optimizers, it takes only that one's.
        """
        if self._watcher is not None and self._watcher.is_open:
            self._watcher.measure(optimizer)

    @property
    def spikes(self) -> list[Spike]:
        """Those of `grad_norm/total` that have arrived, on the rank that writes. Never waits."""
        return [] if self._table is None else self._table.spikes.copy()

    @uncompiled
    def heatmap(self, statistic: str = "grad_norm") -> Any:
        """A PIL image of that statistic, by layer and step. It waits for the steps so far."""
        if self._table is None:
            raise AsyncLogError("this is a copy of a watch, and has none of its values")
        if statistic not in self._statistics:
            watched = ", ".join(self._statistics)
            raise ValueError(f"{statistic!r:.60} is not watched: use one of {watched}")
        self._catch_up()
        return self._table.picture(statistic)

    def close(self) -> None:
        """Take the hooks off, and log the heat map. Idempotent."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._watcher is not None:
            self._watcher.close(has_failed=kind is not None)
            self._watcher = None  # and with it the model

    def __reduce__(self) -> tuple[type["Watch"], tuple[()]]:
        return Watch, ()


class Watches:
    """Of one logger. For the user's threads."""

    def __init__(self, tables: Tables, context: Context, catch_up: Callable[[], object]) -> None:
        self.graph = context.graph
        self._tables = tables
        self._context = context
        self._catch_up = catch_up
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
        watch._table, watch._statistics = self._tables.table(scope), statistics
        watch._catch_up = self._catch_up
        watch._watcher = self._by_scope[scope] = Watcher(
            model, optimizers, modules, statistics, every, watch._table, context
        )
        return watch

    def open_watchers(self) -> list[Watcher]:
        return [each for each in list(self._by_scope.values()) if each.is_open]

    def load_kernel(self) -> None:
        for watcher in self.open_watchers():
            watcher.load_kernel()

    def _free_scope(self, kind: str) -> str:
        """The first watch's names have none. Those of one beside it have its model's class."""
        taken = {scope for scope, each in list(self._by_scope.items()) if each.is_open}
        scopes = itertools.chain(["", kind], (f"{kind}-{n}" for n in itertools.count(2)))
        return next(scope for scope in scopes if scope not in taken)
