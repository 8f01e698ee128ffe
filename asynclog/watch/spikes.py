"""The spike finder notices a jump in the gradient's norm, and names the layers that caused it."""

import math
from collections import deque
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import numpy as np

from asynclog.core.exact import Floats
from asynclog.watch.statistics import widened

_PAST_STEPS, _LEAST_PAST_STEPS = 50, 5
_LEAST_FACTOR = 3.0
# A run whose norm is noisy also needs this many of its median deviations, in logarithms.
_LEAST_DEVIATIONS = 7.0
_EXPLAINED = 0.9  # layers are named until they make up this part of the rise in the squared norm
_MOST_LAYERS = 5


class Spike(NamedTuple):
    step: int
    factor: float  # of `grad_norm/total` over its median in the steps before
    layers: tuple[str, ...]  # the parameters that caused it, with the largest share first

    def __str__(self) -> str:
        return (
            f"step {self.step}: the gradient's norm is {self.factor:,.3g} times its recent median, "
            f"from {', '.join(self.layers)}"
        )


Spike.__module__ = "asynclog"  # for pickles


class SpikeFinder:
    """The worker owns it."""

    def __init__(self) -> None:
        self._totals: deque[float] = deque(maxlen=_PAST_STEPS)
        self._norms: deque[Floats] = deque(maxlen=_PAST_STEPS)
        self._ongoing = 0.0  # the factor of the spike that the last step was part of

    def see(self, step: int, total: float, norms: Floats, layers: Sequence[str]) -> Spike | None:
        """A lasting spike is reported at its first step, and again whenever it triples."""
        if not 0 < total < math.inf:
            return None
        factor, spike = self._factor(total), None
        if factor > self._ongoing * _LEAST_FACTOR:
            spike, self._ongoing = Spike(step, factor, self._causes(total, norms, layers)), factor
        elif not factor:
            self._ongoing = 0.0
        self._totals.append(total)
        self._norms.append(norms.copy())
        return spike

    def _factor(self, total: float) -> float:
        """Return the total over its recent median, or 0 if it is no spike."""
        if len(self._totals) < _LEAST_PAST_STEPS:
            return 0.0
        usual = median(self._totals)
        if (factor := total / usual) < _LEAST_FACTOR:
            return 0.0
        deviation = median(abs(math.log(each) - math.log(usual)) for each in self._totals)
        return factor if math.log(factor) >= _LEAST_DEVIATIONS * deviation else 0.0

    def _causes(self, total: float, norms: Floats, layers: Sequence[str]) -> tuple[str, ...]:
        usual = np.median([widened(each, len(norms), 0) for each in self._norms], 0)
        rises = np.maximum((norms / total) ** 2 - (usual / total) ** 2, 0)
        order = np.argsort(-rises)
        needed = np.searchsorted(rises[order].cumsum(), _EXPLAINED * rises.sum()) + 1
        return tuple(layers[at] for at in order[: min(int(needed), _MOST_LAYERS)].tolist())
