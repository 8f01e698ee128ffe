"""Reads the runs of a sweep together. docs/reading.md has the rules."""

import math
import os
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from asynclog.core.media import Config
from asynclog.runtime.diagnostics import warn
from asynclog.runtime.terminal import listed
from asynclog.sinks.base import Globs, Only, check_only, matches
from asynclog.sinks.jsonl_rows import NON_FINITE, as_json, as_text
from asynclog.sinks.paths import has_jsonl_suffix
from asynclog.sinks.reading import read_log
from asynclog.sinks.run_search import find_runs, warn_unread

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Settings = dict[str, Any]  # flat, with NaN and infinities as text, as JSON Lines hold them

_COLUMNS = ("run", "name", "step", "time", "value")


class Points(NamedTuple):
    steps: NDArray[np.int64]
    times: NDArray[np.float64]
    values: NDArray[np.float64]


class Run(NamedTuple):
    name: str
    settings: Settings
    metrics: set[str]  # all names, also those that were not asked for
    curves: dict[str, Points]


_NO_POINTS = Points(np.empty(0, np.int64), np.empty(0), np.empty(0))


def read_runs(paths: Paths, *, only: Only = None) -> dict[str, NDArray[Any]]:
    """Read a folder of runs, a glob or a list of either, as one table with a row for each point.

    It has a `run` column, the columns of `read_table`, and one for each setting that differs
    between the runs. `only` takes the names or globs of the metrics to keep. A run that cannot be
    read is named in a warning.

        frame = pd.DataFrame(asynclog.read_runs("runs", only="val/loss"))
    """
    runs = list(each_run(paths, globs := check_only(only)))
    metrics = sorted(set().union(*(run.metrics for run in runs)))
    if unmatched := [x for x in globs or () if not any(matches(name, (x,)) for name in metrics)]:
        warn(f"no metric matches {listed(unmatched)} of only=: the runs have {listed(metrics)}")
    curves = [curve for run in runs for curve in run.curves.items()]
    run_sizes = [sum(len(points.steps) for points in run.curves.values()) for run in runs]
    sizes = [len(points.steps) for _, points in curves]
    columns = [
        _column_of_names([run.name for run in runs], run_sizes),
        _column_of_names([name for name, _ in curves], sizes),
        *_joined(points for _, points in curves),
    ]
    table = dict(zip(_COLUMNS, columns, strict=True))
    for heading, key in headings(differing([run.settings for run in runs]), _COLUMNS).items():
        table[heading] = _column([run.settings.get(key) for run in runs]).repeat(run_sizes)
    return table


def differing(settings: list[Settings]) -> list[str]:
    """Return the keys whose value is not the same in all runs. None counts as a missing key."""
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if any(each.get(key) != settings[0].get(key) for each in settings)]


def headings(keys: list[str], taken: Collection[str]) -> dict[str, str]:
    """Map each column's name to its setting's key. A key that is taken gets a prefix."""
    found = {}
    for key in keys:
        heading = key
        while heading in taken or (heading != key and heading in keys):
            heading = f"config.{heading}"
        found[heading] = key
    return found


def _column(values: list[Any]) -> NDArray[Any]:
    """A column holds either numbers or text, so that pandas can group by it and polars takes it."""
    numbers = [math.nan if x is None else NON_FINITE.get(as_text(x), x) for x in values]
    if all(isinstance(x, int | float) for x in numbers) and np.array(numbers).dtype != object:
        return np.array(numbers)
    return np.array([None if x is None else as_text(x) for x in values], object)


def _column_of_names(names: list[str], sizes: list[int]) -> NDArray[Any]:
    # polars tells strings from other objects by the first one, so it needs a hint if there is none.
    return np.array(names, object if any(sizes) else str).repeat(sizes)


def _joined(pieces: Iterable[Points]) -> Points:
    return Points(*map(np.concatenate, zip(_NO_POINTS, *pieces, strict=True)))


def each_run(paths: Paths, globs: Globs | None, *, progress: bool = False) -> Iterator[Run]:
    """Read one run at a time. A log with neither points nor settings is not yet a run."""
    given = [os.fspath(x) for x in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    found = find_runs(given)
    settings_of: dict[str, Settings] = {}  # by path, for each run that was read
    for name, logs in tqdm(found.items(), unit=" runs", delay=1, leave=False, disable=not progress):
        for run in _read_logs(name, logs, globs):
            around, folder = os.path.split(logs[0])
            # `add_scalars` makes a subdirectory for each curve, and names it after the metric.
            if any(folder.startswith(x.replace("/", "_") + "_") for x in run.metrics):
                run.settings.update(settings_of.get(around, {}) | run.settings)
            settings_of.setdefault(logs[0], run.settings)
            if run.metrics or run.settings:
                yield run
    if not settings_of:
        raise ValueError("no run can be read: the warnings say why")


def _read_logs(name: str, logs: list[str], globs: Globs | None) -> list[Run]:
    """Read a run's logs. A JSON Lines file whose settings contradict them is another run."""
    runs: list[Run] = []
    own: set[str] = set()  # the metrics of the first log
    for path in logs:
        try:
            log = read_log(path)
        except (OSError, ValueError) as error:
            warn_unread(path, error)
            continue
        settings, is_file = as_json(Config(log.config).flat(".")), has_jsonl_suffix(path)
        if not runs:
            runs, own = [Run(name, {}, set(), {})], set(log.curves)
        elif is_file and any(runs[0].settings.get(key, x) != x for key, x in settings.items()):
            runs.append(Run(f"{name}/{os.path.basename(path)}", {}, set(), {}))
        run = runs[-1]  # a file comes last
        run.settings.update(settings | run.settings)
        for metric, (rows, values) in log.curves.items():
            if metric in own and path != logs[0] and not is_file:  # a final score of `add_hparams`
                metric = f"hparams/{metric}"
            run.metrics.add(metric)
            if globs is None or matches(metric, globs):
                both = (
                    run.curves.get(metric, _NO_POINTS),
                    Points(log.steps[rows], log.times[rows], values),
                )
                run.curves[metric] = (
                    max(both, key=lambda x: len(x.steps)) if is_file else _joined(both)
                )
    return runs
