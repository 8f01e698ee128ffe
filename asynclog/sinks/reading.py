"""A saved run, read back for analysis. docs/reading.md describes what comes out."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asynclog.limits import LAST_TIME
from asynclog.sinks.curves import Curves
from asynclog.sinks.jsonl_reader import read_rows
from asynclog.sinks.memory import History
from asynclog.sinks.tensorboard.files import is_remote
from asynclog.sinks.tensorboard.reader import is_event_file
from asynclog.sinks.tensorboard.rows import read_event_rows
from asynclog.sinks.urls import without_passwords

_Row = dict[str, Any]


def read_table(path: str | os.PathLike[str]) -> dict[str, NDArray[Any]]:
    """The scalars of a JSON Lines file or a TensorBoard directory, for pandas or polars.

    The columns are `name`, `step`, `time` and `value`, with corrections and restarts applied.
    Times and values are float64, so integers beyond 2**53 are rounded. A missing time is NaN.

        frame = pd.DataFrame(asynclog.read_table("runs/exp1"))
    """
    log = Curves(_rows(path, _check_step_and_time))
    # TensorBoard draws a curve anew from where its steps go back, even without a restart.
    curves = dict(log.take(rising=_is_directory(path)))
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
    """What `logger.config` wrote to a JSON Lines file or a TensorBoard directory, or `{}`.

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


def _rows(path: str | os.PathLike[str], check: Callable[[_Row], None]) -> Iterator[_Row]:
    path = os.fspath(path)
    if is_remote(path) and path.lower().endswith(".jsonl"):
        raise ValueError(f"cannot read {without_passwords(path)}: JSON Lines need a local file")
    if _is_directory(path):
        return read_event_rows(path)
    if is_event_file(path) and os.path.isfile(_local(path)):
        raise ValueError(f"{path} is an event file, and may be one of several: give its directory")
    return read_rows(_local(path), check)


def _is_directory(path: str | os.PathLike[str]) -> bool:
    return is_remote(os.fspath(path)) or os.path.isdir(_local(path))


def _local(path: str | os.PathLike[str]) -> str:
    return os.path.expanduser(os.fspath(path).removeprefix("file://"))


def _check_step_and_time(row: _Row) -> None:
    if not -(2**63) <= row["step"] < 2**63:
        raise ValueError(f"the step is {row['step']}, which does not fit into 64 bits")
    when = row.get("time")
    if when is not None and (type(when) not in (float, int) or abs(when) >= LAST_TIME):
        raise ValueError(f"the time is {when!r:.60}, which is not in seconds since 1970")


def _check_config(row: _Row) -> None:
    if (config := row.get("config")) is not None and not isinstance(config, dict):
        raise ValueError(f'"config" is {config!r:.60}, which is not an object')
