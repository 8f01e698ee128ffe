"""Reads a saved run back for analysis. docs/reading.md describes what comes out."""

import math
import os
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, MutableSequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from asynclog.core.exact import split
from asynclog.limits import LAST_TIME
from asynclog.sinks.jsonl_rows import RUN, first_discarded_steps, is_restart, read_rows
from asynclog.sinks.memory import History
from asynclog.sinks.paths import without_passwords
from asynclog.sinks.tensorboard.files import is_remote
from asynclog.sinks.tensorboard.reader import EventRows, hparams_among, is_event_file, listing

_Row = dict[str, Any]
# For each name: the numbers of the rows that have it, and its values there.
_Part = dict[str, tuple[MutableSequence[int], MutableSequence[Any]]]


def read_table(path: str | os.PathLike[str]) -> dict[str, NDArray[Any]]:
    """Read the scalars of a JSON Lines file, a TensorBoard directory or an event file as columns.

    The columns are `name`, `step`, `time` and `value`, with corrections and restarts applied.
    Times and values are float64, so integers beyond 2**53 are rounded. A missing time is NaN.

        frame = pd.DataFrame(asynclog.read_table("runs/exp1"))
    """
    steps, times, curves, _ = read_log(path)
    # polars tells strings from other objects by the first one, so it needs a hint if there is none.
    names = np.array(list(curves), object if curves else str)
    sizes = [len(curve.rows) for curve in curves.values()]
    rows = np.concatenate([np.empty(0, np.uint32), *(curve.rows for curve in curves.values())])
    values = np.concatenate([np.empty(0), *(curve.values for curve in curves.values())])
    del curves  # this and `rows` make room for the next columns
    steps, times = steps[rows], times[rows]
    del rows
    return {"name": names.repeat(sizes), "step": steps, "time": times, "value": values}


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return what `logger.config` wrote to a JSON Lines file or to event files, or `{}`.

    Several configs are merged as by `dict.update`, and a restart discards none of them. Event files
    with no such config give other writers' hparams, or the arguments of Hugging Face's Trainer.
    """
    config: dict[str, Any] = {}
    for row in (source := _rows(path, _check_config)):
        config.update(row.get("config") or {})
    if config or not isinstance(source, EventRows):
        return config
    with suppress(NotADirectoryError):
        folders, _ = listing(source.path)
        for settings in hparams_among(folders).values():
            config |= settings
    return config | source.others_settings


def read_jsonl(path: str | os.PathLike[str]) -> History:
    """Return `{name: [(step, value), ...]}` in the file's order, after corrections and restarts.

    Rows that a crash tore off are skipped. Any other bad line is a ValueError with its number.
    """
    log = Curves(read_rows(path), exact=True)
    return {
        name: list(zip(log.steps[rows], values, strict=True)) for name, (rows, values) in log.take()
    }


def read_log(path: str | os.PathLike[str]) -> "Log":
    """Read the points and the settings of one file or directory, in one pass."""
    log = Curves(source := _rows(path, _check_step_and_time))
    if not isinstance(source, EventRows):
        return Log(log.steps, log.times, dict(log.take()), log.config)
    # TensorBoard stops at damage, so a replay sends the points behind the damage again.
    curves = dict(log.take(once=bool(source.damage)))
    return Log(log.steps, log.times, curves, log.config or source.others_settings)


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


class Curve(NamedTuple):
    rows: NDArray[np.uint32]  # each point's index into the log's `steps` and `times`
    values: NDArray[Any]


class Log(NamedTuple):
    steps: NDArray[np.int64]
    times: NDArray[np.float64]
    curves: dict[str, Curve]
    config: dict[str, Any]


class Curves:
    """Finds each name's final points. It reads all the rows, and keeps 12 bytes for each point.

    A restart discards all earlier points from its step on. Of those that are left, a point at the
    step of its name's previous point corrects it, if both are from the same run of a logger.

    With `exact`, steps and values stay Python numbers of any size, and times are not read.
    """

    def __init__(self, rows: Iterable[_Row], *, exact: bool = False) -> None:
        self.config: dict[str, Any] = {}
        self._exact = exact
        self._parts = [self._new_part()]  # between the restarts
        self._restarts: list[int] = []
        steps: MutableSequence[int] = [] if exact else array("q")
        times, runs = array("d"), array("I")
        part = self._parts[0]
        for row in rows:
            number = len(steps)
            if "step" not in row:
                many = row["scalars"]
                for at, name, value in zip(many.events, many.names, many.values, strict=True):
                    numbers, values = part[name]
                    numbers.append(number + at)
                    values.append(value)
                steps.extend(many.steps)
                times.extend(many.times)
                runs.extend([row[RUN]] * len(many.steps))
                continue
            steps.append(row["step"])
            runs.append(row.get(RUN, 1))
            if not exact:
                times.append(math.nan if (when := row.get("time")) is None else when)
            if "config" in row and type(row["config"]) is dict:
                self.config |= row["config"]
            if "resume" in row and is_restart(row):
                self._restarts.append(row["step"])
                self._parts.append(part := self._new_part())
            for name, value in row["values"].items():
                numbers, values = part[name]
                numbers.append(number)
                try:
                    values.append(value)
                except OverflowError:  # an integer beyond float64
                    values.append(split(value)[0])
        self.steps, self.times = self._as_array(steps), np.asarray(times)
        self._runs = np.asarray(runs)

    def take(self, *, once: bool = False) -> Iterator[tuple[str, Curve]]:
        """Yield each name's final points in the log's order. This frees them, so it works once.

        With `once`, only the last copy of a run's point is kept.
        """
        live = self._take_live()
        for name in list(live):
            curve = _joined(live.pop(name))
            yield name, _where(curve, self._are_final(curve, self._runs, once))

    def _are_final(self, curve: Curve, runs: NDArray[Any], once: bool) -> NDArray[np.bool_]:
        is_final = runs[curve.rows] == 0
        rows = curve.rows[at := np.flatnonzero(~is_final)]
        is_final[at] = _differ_from_next(self.steps[rows]) | _differ_from_next(runs[rows])
        if once:
            order = np.lexsort(keys := (self.times[rows], self.steps[rows], runs[rows]))
            is_final[at[order]] &= np.any([_differ_from_next(key[order]) for key in keys], axis=0)
        return is_final

    def _take_live(self) -> dict[str, list[Curve]]:
        """Return the pieces of each curve that no restart discards."""
        live = defaultdict(list)
        for part, discard_from in zip(
            self._parts, first_discarded_steps(self._restarts), strict=True
        ):
            for name in list(part):
                numbers, values = part.pop(name)
                piece = Curve(np.asarray(numbers), self._as_array(values))
                if (are_live := self.steps[piece.rows] < discard_from).any():
                    live[name].append(_where(piece, are_live))
        return live

    def _new_part(self) -> _Part:
        return defaultdict(lambda: (array("I"), [] if self._exact else array("d")))

    def _as_array(self, numbers: MutableSequence[Any]) -> NDArray[Any]:
        return np.asarray(numbers, object if self._exact else None)


def _differ_from_next(column: NDArray[Any]) -> NDArray[np.bool_]:
    return np.append(column[:-1] != column[1:], True)[: len(column)]


def _joined(pieces: list[Curve]) -> Curve:
    return Curve(*map(np.concatenate, zip(*pieces, strict=True))) if pieces[1:] else pieces[0]


def _where(curve: Curve, mask: NDArray[np.bool_]) -> Curve:
    return curve if mask.all() else Curve(curve.rows[mask], curve.values[mask])
