"""A figure with its spread, found in one way for all parts."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

RESAMPLES = 400


class Estimate(NamedTuple):
    value: float
    spread: float | None  # half of the 95% interval. One block alone has none

    def times(self, factor: float) -> "Estimate":
        return Estimate(self.value * factor, self.spread and self.spread * factor)

    def plus(self, other: "Estimate") -> "Estimate":
        """The two must be independent."""
        spread = self.spread and math.hypot(self.spread, other.spread)
        return Estimate(self.value + other.value, spread)


def estimate(blocks: Sequence, statistic: Callable = np.median) -> Estimate:
    """A statistic of all samples. A block is one sample, or several that were taken together.

    The bootstrap draws whole blocks, since the samples within one are not independent.
    """
    samples, count = np.asarray(blocks, float), len(blocks)
    if count < 2:
        return Estimate(float(statistic(samples)), None)
    draws = np.random.default_rng(0).integers(count, size=(RESAMPLES, count))
    error = np.std([statistic(samples[draw]) for draw in draws]) * (count / (count - 1)) ** 0.5
    students_t = 1.96 + 2.4 / (count - 1) + 2.4 / (count - 1) ** 2 + 6 / (count - 1) ** 4
    return Estimate(float(statistic(samples)), float(students_t * error))


def midmean(samples: np.ndarray) -> float:
    """The mean of the middle half: it ignores stalls as the median does, and scatters less."""
    quarter = samples.size // 4
    return np.sort(samples, axis=None)[quarter : samples.size - quarter].mean()
