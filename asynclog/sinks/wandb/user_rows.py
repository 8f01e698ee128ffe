"""Keeps the rows of the user's own `run.log` and `run.watch` at their steps, beside ours.

wandb's service builds one row at a time, and counts steps by rows. Ours come late and in between,
so they would commit the user's open row, and put their `step=` behind, where wandb drops it. So the
user's rows are built here instead, by wandb's rules, and reach the service whole, with their step
as `global_step`.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from asynclog.sinks.wandb import hooks
from asynclog.sinks.wandb.axes import Axes
from asynclog.sinks.wandb.hooks import Message, Send, messages
from asynclog.sinks.wandb.rows import AXIS, is_sending_our_row

_ADDED_ROWS_ATTRIBUTE = "_asynclog_added_rows"
_WATCH_PREFIXES = ("gradients/", "parameters/")

Items = dict[tuple[str, ...], Message]  # a row's values, by the keys that each has when flattened


@dataclass
class _OpenRow:
    items: Items = field(default_factory=dict)
    step: int | None = None
    keeps_pace: bool = False  # its step is not behind the loop's, which will thus pass it
    followed_at: int | None = None  # the step of the first `logger.log` after it


class UserRows:
    """Builds the user's rows for one run. Callers hold SharedRun's lock."""

    def __init__(self, send: Send, axes: Axes) -> None:
        self._send = send
        self._axes = axes
        self._row = _OpenRow()
        self._watched: Items = {}  # `watch` leaves it to the next call to give these a step
        self.step = 0  # what wandb's own would be, if the user's were the only rows

    @property
    def wait_for_loop(self) -> bool:
        """Tell whether `loop_logged` has something to do."""
        row = self._row
        return bool(self._watched or (row.items and (row.keeps_pace or row.followed_at is None)))

    def start_at(self, step: int, *, is_open: bool) -> None:
        """With `is_open`, the service may hold a row of that step, which our first would join."""
        self.step = step
        if is_open:
            axis = {"key": AXIS, "value_json": str(step)}
            self._send(messages().PartialHistoryRequest(item=[axis], action={"flush": True}))

    def log(self, call: Message, loop_step: int | None) -> None:
        """Take one call of the user's. `loop_step` is the loggers' current step, if any."""
        items = {tuple(_flat_keys(item)): item for item in call.item}
        if is_from_watch(call):
            self._watched |= items
            return
        step = call.step.num if call.HasField("step") else None
        commits = call.action.flush if call.HasField("action") else step is None
        if self._is_over(step, commits):
            self._commit(loop_step)
        row = self._row
        if step is not None:
            row.step = self.step = step
            row.keeps_pace = loop_step is None or loop_step <= step
        if commits or step is not None:
            items, self._watched = self._watched | items, {}
        row.items |= items
        row.followed_at = None
        if commits:
            self._commit(loop_step)

    def loop_logged(self, step: int) -> None:
        """`logger.log` has taken the place of a `run.log` that would have ended these rows."""
        watched, self._watched = self._watched, {}
        self._write(watched, step)
        row = self._row
        if row.items and row.followed_at is None:
            row.followed_at = step
        if row.keeps_pace and row.step is not None and step > row.step:
            self._commit(step)

    def finish(self, loop_step: int | None) -> None:
        self._commit(loop_step)
        watched, self._watched = self._watched, {}
        self._write(watched, self.step if loop_step is None else max(self.step, loop_step + 1))

    def _is_over(self, step: int | None, commits: bool) -> bool:
        """Tell whether the open row ends before a call with these arguments."""
        if self._row.step is not None:
            return step is not None and step != self._row.step
        return self._row.followed_at is not None and not (commits and step is None)

    def _commit(self, loop_step: int | None) -> None:
        row, self._row = self._row, _OpenRow()
        if not row.items:
            return
        step = row.followed_at if row.step is None else row.step
        step = max(self.step, loop_step or 0) if step is None else step
        self.step = step + 1
        self._write(row.items, step)

    def _write(self, items: Items, step: int) -> None:
        if not items:
            return
        row = messages().PartialHistoryRequest(action={"flush": True})
        self._axes.check_row(_keys_of(items), is_ours=False)
        self._axes.add(_keys_of(items))
        if (AXIS,) not in items:
            row.item.add(key=AXIS, value_json=str(step))
        for axis, total in self._axes.totals_for(_keys_of(items)).items():
            row.item.add(key=axis, value_json=json.dumps(total))
        row.item.extend(items.values())
        self._send(row)


def is_from_watch(call: Message) -> bool:
    keys = [item.key for item in call.item if item.key != "_timestamp"]
    leaves_open = call.HasField("action") and not call.action.flush and not call.HasField("step")
    return leaves_open and len(keys) == 1 and keys[0].startswith(_WATCH_PREFIXES)


def _keys_of(items: Items) -> list[str]:
    return [key for keys in items for key in keys if not key.startswith("_")]


def _flat_keys(item: Message) -> Iterator[str]:
    """wandb joins nested keys with dots. A mapping with a `_type` is one value: an image, say."""

    def walk(key: str, value: object) -> Iterator[str]:
        if isinstance(value, dict) and value and "_type" not in value:
            for inner in value:
                yield from walk(f"{key}.{inner}", value[inner])
        else:
            yield key

    text = item.value_json
    return walk(item.key, json.loads(text) if text.startswith("{") else None)


class AddedRows:
    """Hides from a script the rows that its run has only because we log every step of a framework.

    Each such row moves wandb's step on, and wandb drops a call whose `step=` is behind. So this
    adds their count to the script's steps, for the rest of the run's life.
    """

    def __init__(self, run: Any) -> None:
        self.count = 0
        hooks.intercept(run, hooks.ROW, hooks.Layer.ADDED_ROWS, self._on_row)
        hooks.intercept(run, hooks.STEP_READ, hooks.Layer.ADDED_ROWS, self._on_step_read)

    @classmethod
    def of(cls, run: Any) -> "AddedRows":
        if _ADDED_ROWS_ATTRIBUTE not in vars(run):
            vars(run)[_ADDED_ROWS_ATTRIBUTE] = cls(run)
        return vars(run)[_ADDED_ROWS_ATTRIBUTE]

    def _on_row(self, send: Send, call: Message) -> None:
        if call.HasField("step") and not is_sending_our_row():
            call.step.num += self.count
        send(call)

    def _on_step_read(self, read: Callable[[], int]) -> int:
        return read() - self.count
