"""A saved run, read back for analysis. docs/reading.md describes what comes out."""

import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asynclog.limits import LAST_TIME
from asynclog.sinks.curves import Curves
from asynclog.sinks.jsonl_reader import read_rows
from asynclog.sinks.memory import History
from asynclog.sinks.tensorboard.files import is_remote
from asynclog.sinks.tensorboard.reader import is_event_file
from asynclog.sinks.tensorboard.rows import EventRows
from asynclog.sinks.urls import without_passwords

_Row = dict[str, Any]


def read_table(path: str | os.PathLike[str]) -> dict[str, NDArray[Any]]:
    """The scalars of a JSON Lines file, a TensorBoard directory or an event file, as columns.

    The columns are `name`, `step`, `time` and `value`, with corrections and restarts applied.
    Times and values are float64, so integers beyond 2**53 are rounded. A missing time is NaN.

        frame = pd.DataFrame(asynclog.read_table("runs/exp1"))
    """
    log = Curves(source := _rows(path, _check_step_and_time))
    if isinstance(source, EventRows):
        # TensorBoard stops at damage, so a replay sends the points behind the damage again.
        curves = dict(log.take(source.runs, once=bool(source.damage)))
    else:
        curves = dict(log.take())
    # polars tells strings from other objects by the first one, so it needs a hint if there is none.
    names = np.array(list(curves), object if curves else str)
    sizes = [len(curve.rows) for curve in curves.values()]
    rows = np.concatenate([np.empty(0, np.uint32), *(curve.rows for curve in curves.values())])
    values = np.concatenate([np.empty(0), *(curve.values for curve in curves.values())])
    del curves  # this and `rows` make room for the next columns
    steps, times = log.steps[rows], log.times[rows]
    del rows
    return {"name": names.repeat(sizes), "step": steps, "time": times, "value": values}


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """What `logger.config` wrote to a JSON Lines file or to event files, or `{}`.

    Several configs are merged as by `dict.update`, and a restart voids none of them.
    """
    config: dict[str, Any] = {}
    for row in _rows(path, _check_config):
        config.update(row.get("config") or {})
    return config


def read_jsonl(path: str | os.PathLike[str]) -> History:
    """`{name: [(step, value), ...]}` in the file's order, with corrections and restarts applied.

    Rows that a crash tore off are passed over. Any other bad line is a ValueError with its number.
    """
    log = Curves(read_rows(path), exact=True)
    return {
        name: list(zip(log.steps[rows], values, strict=True)) for name, (rows, values) in log.take()
    }


def _rows(path: str | os.PathLike[str], check: Callable[[_Row], None]) -> Iterable[_Row]:
    path = os.fspath(path)
    is_jsonl = path.lower().endswith(".jsonl")
    if is_remote(path) and is_jsonl:
        raise ValueError(f"cannot read {without_passwords(path)}: JSON Lines need a local file")
    local = os.path.expanduser(path.removeprefix("file://"))
    if is_remote(path) or os.path.isdir(local) or (is_event_file(path) and not is_jsonl):
        return EventRows(path)
    return read_rows(local, check)


def _check_step_and_time(row: _Row) -> None:
    if not -(2**63) <= row["step"] < 2**63:
        raise ValueError(f"the step is {row['step']}, which does not fit into 64 bits")
    when = row.get("time")
    if when is not None and (type(when) not in (float, int) or abs(when) >= LAST_TIME):
        raise ValueError(f"the time is {when!r:.60}, which is not in seconds since 1970")


def _check_config(row: _Row) -> None:
    if (config := row.get("config")) is not None and not isinstance(config, dict):
        raise ValueError(f'"config" is {config!r:.60}, which is not an object')
