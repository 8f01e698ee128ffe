"""This module names the statistics of a watch, and computes each from the sums.

Each statistic becomes entries with a rule and a weight, so `combine` reduces them over
micro-batches and ranks. A norm is a root mean square over ranks, to which a shard gives its own
norm times the square root of the number of shards. So shards add up, and replicas count once.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from asynclog.core.entries import ENTRY, Entries
from asynclog.core.exact import Floats
from asynclog.core.metrics import Kind, Metric, Rule
from asynclog.core.names import Names
from asynclog.watch.sums import Source
from asynclog.watch.totals import Totals

RULES = {
    "grad_norm": Rule.RMS,
    "grad_max": Rule.MAX,
    "grad_zeros": Rule.MEAN,
    "weight_norm": Rule.RMS,
    "weight_max": Rule.MAX,
    "update_ratio": Rule.RMS,
    "output_rms": Rule.RMS,
    "output_max": Rule.MAX,
}
DEFAULT_STATISTICS = ("grad_norm", "grad_max", "weight_norm")
# This replaces a weight of 0. Such an entry makes no point, unless it is combined with others.
WEIGHTLESS = 1e-200
NO_VALUE = -np.inf  # fills the gaps in a row of statistics, where NaN is a value

_OF_OUTPUTS = ("output_rms", "output_max")


def source_of(statistic: str) -> str:
    return statistic.partition("_")[0]


def widened(row: NDArray[Any], width: int, fill: float) -> NDArray[Any]:
    """Pad a row of statistics that was made before the last columns were added."""
    missing = width - len(row)
    return np.append(row, np.full(missing, fill, row.dtype)) if missing > 0 else row


def check_statistics(stats: Any, has_outputs: bool) -> list[str]:
    asked = list(stats) if isinstance(stats, Iterable) and not isinstance(stats, str) else [stats]
    for each in asked:
        if not isinstance(each, str) or each not in RULES:
            raise ValueError(f"{each!r:.60} is no statistic: stats takes {', '.join(RULES)}")
        if each in _OF_OUTPUTS and not has_outputs:
            raise ValueError(f"{each} needs outputs=, which says whose outputs to watch")
    if has_outputs and set(asked).isdisjoint(_OF_OUTPUTS):
        asked += _OF_OUTPUTS
    if not asked:
        raise ValueError("stats is empty and there are no outputs, so nothing would be watched")
    return list(dict.fromkeys(asked))


class Layers:
    """This holds the id of each statistic of some parameters or modules. It never changes."""

    def __init__(
        self,
        layer_names: Sequence[str],
        shards: Sequence[int],
        statistics: Sequence[str],
        scope: str,
        names: Names,
    ) -> None:
        self.layer_names = layer_names
        self.statistics = statistics
        self._roots = np.sqrt(shards)
        # One call registers all, so that a model that is past the limit uses up no statistic's id.
        ids = names.register(
            [
                Metric(Kind.STATISTIC, layer, RULES[statistic], statistic, scope)
                for statistic in statistics
                for layer in layer_names
            ]
        )
        # For each statistic, an entry for each layer that lacks only its value, step and time.
        blanks = np.zeros(len(ids), ENTRY)
        blanks["name"], blanks["weight"], blanks["rest"] = ids, 1, np.nan
        by_statistic = blanks.reshape(len(statistics), len(layer_names))
        self._blanks = dict(zip(statistics, by_statistic, strict=True))

    def entries(self, source: Source, totals: Totals) -> Iterator[Entries]:
        """Yield all statistics but `update_ratio`. The caller fills in the step and the time."""
        layer, size = totals.layer, totals.size
        for statistic in self.statistics:
            match statistic.removeprefix(source):
                case "_norm":
                    yield self._entries(statistic, layer, totals.norm * self._roots[layer])
                case "_max":
                    yield self._entries(statistic, layer, totals.largest)
                case "_zeros":
                    zeros = (size - totals.nonfinite - totals.nonzero) / np.maximum(size, 1)
                    yield self._entries(statistic, layer, zeros, size)
                case "_rms":
                    rms = totals.norm / np.sqrt(np.maximum(size, 1))
                    yield self._entries(statistic, layer, rms, size)

    def update_ratios(self, updates: Totals, weights: Totals) -> Entries:
        count = max(updates.measurement[-1], weights.measurement[-1]) + 1
        table = np.zeros((count, len(self.layer_names)))
        table[weights.measurement, weights.layer] = weights.norm
        norms = np.maximum(table[updates.measurement, updates.layer], WEIGHTLESS**0.5)
        squares = np.where(np.isfinite(updates.norm), np.fmin(norms, 1e150) ** 2, 1)
        return self._entries("update_ratio", updates.layer, updates.norm / norms, squares)

    def _entries(
        self,
        statistic: str,
        layer: NDArray[np.int64],
        value: Floats,
        weight: ArrayLike | None = None,
    ) -> Entries:
        entries = self._blanks[statistic].take(layer)
        entries["value"] = value
        if weight is not None:
            entries["weight"] = np.maximum(weight, WEIGHTLESS)
        return entries
