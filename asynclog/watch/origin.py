"""Where a step's first NaN or inf began."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from asynclog.watch.backward_order import BackwardOrder
from asynclog.watch.statistics import Source
from asynclog.watch.sums import Totals


class Origin(NamedTuple):
    source: Source
    layer: str
    value: float  # NaN if there is one, else inf
    detail: str

    def place(self) -> str:
        return f"the {self.source.replace('grad', 'gradient')} of {self.layer!r}"


def find_origin(
    totals: Mapping[Source, Totals],
    parameters: Sequence[str],
    modules: Sequence[str],
    forward_order: Sequence[int] | None,
    backward: BackwardOrder,
) -> Origin | None:
    """The first bad output, or else a weight that was bad already, or else the bad gradient that is
    nearest to the loss. The totals are of the sources that count.

    `forward_order` has the modules, if their outputs were not measured in that order.
    """
    bad = {source: np.flatnonzero(each.nonfinite) for source, each in totals.items()}
    bad_layers = {source: totals[source].layer[rows] for source, rows in bad.items() if len(rows)}
    weight = parameters[bad_layers["weight"].min()] if "weight" in bad_layers else None

    def origin(source: Source, names: Sequence[str], layer: int, remark: str) -> Origin:
        found = totals[source]
        row = bad[source][found.layer[bad[source]] == layer][0]
        detail = f"{found.nonfinite[row]:,.0f} of its {found.size[row]:,.0f} elements{remark}"
        return Origin(source, names[layer], math.nan if found.nans[row] else math.inf, detail)

    if "output" in bad_layers:
        spoilt = bad_layers["output"].tolist()
        first = next(filter(set(spoilt).__contains__, forward_order or spoilt))
        remark = "" if weight is None else f"; the weight {weight!r} was not finite before it"
        return origin("output", modules, first, remark)
    if weight is not None:
        return origin("weight", parameters, parameters.index(weight), ", before the step")
    if "grad" in bad_layers:
        names = [parameters[layer] for layer in np.sort(bad_layers["grad"]).tolist()]
        remark = f"; of {len(names):,} such gradients, it is nearest to the loss" * (len(names) > 1)
        return origin("grad", parameters, parameters.index(backward.nearest(names)), remark)
    return None
