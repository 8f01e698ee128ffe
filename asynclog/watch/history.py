"""The whole run in bounded memory, for the heat map."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from asynclog.core.exact import Floats
from asynclog.core.layers import widened

_MOST_BINS = 400


class Bin(NamedTuple):
    first_step: int
    last_step: int
    steps: int
    peaks: NDArray[np.float32]  # see `History.add`

    def merged(self, later: "Bin") -> "Bin":
        peaks = np.fmax(widened(self.peaks, len(later.peaks), np.nan), later.peaks)
        return Bin(self.first_step, later.last_step, self.steps + later.steps, peaks)


class History:
    """When the bins are full, neighbours merge. The worker adds, and any thread may copy `bins`."""

    def __init__(self) -> None:
        self.bins: list[Bin] = []
        self._steps_per_bin = 1

    def add(self, steps: list[int], values: Floats) -> None:
        """A bin keeps each column's greatest decimal logarithm.

        That is inf for a value of NaN or inf, and NaN where there is no point.
        """
        with np.errstate(divide="ignore", invalid="ignore"):
            logarithms = np.log10(np.where(np.isnan(values), np.inf, values)).astype(np.float32)
        for step, row in zip(steps, logarithms, strict=True):
            bins = self.bins
            is_correction = bool(bins) and bins[-1].last_step == step
            new = Bin(step, step, not is_correction, row.copy())
            if is_correction or (bins and bins[-1].steps < self._steps_per_bin):
                bins[-1] = bins[-1].merged(new)
            elif len(bins) < _MOST_BINS:
                bins.append(new)
            else:
                self.bins = [*map(Bin.merged, bins[::2], bins[1::2]), new]
                self._steps_per_bin *= 2
