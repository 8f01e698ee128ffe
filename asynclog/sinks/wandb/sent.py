"""Telling from a run's file which of the items that were sent to it have arrived."""

import json
import math
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from asynclog.core.batch import Batch, Item, Row
from asynclog.core.media import Config, Media
from asynclog.sinks.wandb.hooks import Message
from asynclog.sinks.wandb.rows import AXIS, key_of

_OVERHEAD_BYTES = 2**10


class Sent(NamedTuple):
    item: Item
    offset: int  # it is not in the file before this
    called_at: Sequence[float] | None  # of each row, if wandb and not we gave it its time

    @property
    def nbytes(self) -> int:
        size = self.item._nbytes if isinstance(self.item, Batch) else self.item.nbytes
        return size + _OVERHEAD_BYTES

    @property
    def config(self) -> Config | None:
        content = self.item.content if isinstance(self.item, Media) else None
        return content if isinstance(content, Config) else None

    @property
    def steps(self) -> list[int]:
        """Of each row."""
        if isinstance(self.item, Batch):
            return self.item.steps[self.item._row_bounds[:-1]].tolist()
        return [self.item.step]

    def rows(self) -> Iterable[Row]:
        item = self.item
        return (
            item.rows() if isinstance(item, Batch) else [Row(item.step, item.time, {item.name: 0})]
        )

    def only(self, rows: list[bool]) -> "Sent | None":
        if not any(rows):
            return None
        item = self.item
        if isinstance(item, Batch):
            item = item._where(np.repeat(rows, np.diff(item._row_bounds)))
        return Sent(item, self.offset, self.called_at and list(compress(self.called_at, rows)))


def missing_from(records: Iterable[Message], sent: Sequence[Sent]) -> list[Item]:
    arrived = _Arrived(records, {step for each in sent for step in each.steps})
    return [left.item for each in sent if (left := each.only(arrived.lacks(each))) is not None]


class _Arrived:
    def __init__(self, records: Iterable[Message], steps: set[int]) -> None:
        self._config: dict[str, Any] = {}
        self._times: dict[tuple[int, str], float] = {}  # of the newest row with this step and key
        self._newest = -math.inf
        for record in records:
            self._config |= {item.key: json.loads(item.value_json) for item in record.config.update}
            row = {item.key or item.nested_key[0]: item.value_json for item in record.history.item}
            if (when := _number(row.get("_timestamp"))) is not None:
                self._newest = max(self._newest, when)
                step = _number(row[AXIS]) if AXIS in row else record.history.step.num
                if step in steps:
                    for key in row:
                        self._times[step, key] = max(when, self._times.get((step, key), when))

    def lacks(self, sent: Sent) -> list[bool]:
        """For each row."""
        if sent.config is not None:
            return [not sent.config.values.items() <= self._config.items()]
        if sent.called_at is not None:  # the file is in order, and no row is sent before its time
            return [called_at >= self._newest for called_at in sent.called_at]
        return [not self._has(row) for row in sent.rows()]

    def _has(self, row: Row) -> bool:
        """The time is a later one if wandb has merged the row with others of its step."""
        times = (self._times.get((row.step, key_of(name)), -math.inf) for name in row.values)
        return any(when >= row.time for when in times)


def _number(text: str | None) -> Any:
    """The user's own rows may have anything under these keys."""
    value = json.loads(text or "null")
    return value if isinstance(value, int | float) else None
