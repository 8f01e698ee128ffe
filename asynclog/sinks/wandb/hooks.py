"""Where asynclog reaches into a wandb run. No other module uses wandb's private names."""

import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from asynclog.sinks.wandb.rows import AXIS


def before_finish(run: Any, action: Callable[[], None]) -> Callable[[], None] | None:
    """Have `run.finish()` call `action` first. Gives the function that undoes it, if it worked."""
    active = [action]

    def call() -> None:
        for each in active[:]:
            with suppress(Exception):  # it would abort finish()
                each()

    try:
        from wandb.sdk.wandb_run import TeardownHook, TeardownStage

        run._teardown_hooks.append(TeardownHook(call, TeardownStage.EARLY))
    except (ImportError, AttributeError):
        return None
    return active.clear  # removing the hook could make a running finish() skip another


def is_finished(run: Any) -> bool:
    return getattr(run, "_is_finished", False) is True


def syncs_tensorboard() -> bool:
    import wandb

    return bool(getattr(wandb, "patched", {}).get("tensorboard"))


class SharedRun:
    """Keeps the user's own `run.log` calls safe beside our rows, for the rest of the run.

    Each of our rows moves wandb's step on, and wandb drops a call whose `step=` is behind it. So a
    call with `step=` is turned into a row like ours, with that step as its `global_step`. Our rows
    would also commit a row that the user left open, so such a row is held here instead.

    The user's threads and the sinks' all pass through it.
    """

    def __init__(self, run: Any) -> None:
        self._run = run
        self._lock = threading.RLock()
        self._on_axis: set[str] = set()
        self._open_row: dict[str, Any] = {}
        self._ours = threading.local()
        self._log = getattr(run, "_log", None)
        self.guarded = callable(self._log)
        if self.guarded:
            run._log = self
            before_finish(run, self.send_open_row)
        run.define_metric(AXIS, hidden=True)

    @classmethod
    def of(cls, run: Any) -> "SharedRun":
        known = getattr(run, "_log", None)
        return known if isinstance(known, cls) else cls(run)

    def put_on_axis(self, keys: Iterable[str]) -> None:
        """By exact name: a glob would give the user's other metrics our stale step."""
        for key in keys:
            if key not in self._on_axis and key != AXIS and "*" not in key:
                self._run.define_metric(key, step_metric=AXIS)
                self._on_axis.add(key)

    def claim_thread(self) -> None:
        """Rows from the calling thread are ours."""
        self._ours.claimed = True

    def send_open_row(self) -> None:
        """Hand the user's open row to wandb, still open."""
        with self._lock:
            row, self._open_row = self._open_row, {}
        if row and self._log is not None:
            self._log(data=row, step=None, commit=False)

    def __call__(self, data: Any, step: int | None = None, commit: bool | None = None) -> None:
        assert self._log is not None
        plain = isinstance(data, Mapping) and all(isinstance(key, str) for key in data)
        if plain and not hasattr(self._ours, "claimed"):
            with self._lock:
                if step is None and commit is False:
                    self._open_row.update(data)
                    return
                data, self._open_row = {**self._open_row, **data}, {}
            if step is not None:
                self.put_on_axis(_flat_keys(data))
                data, step, commit = {AXIS: step, **data}, None, True
        self._log(data=data, step=step, commit=commit)


def _flat_keys(data: Mapping[str, Any]) -> list[str]:
    """wandb joins nested keys with dots."""
    keys = []
    for key, value in data.items():
        if isinstance(value, Mapping):
            keys += [f"{key}.{inner}" for inner in _flat_keys(value)]
        elif not str(key).startswith("_"):
            keys.append(str(key))
    return keys
