"""A watch hands its measurements to the sinks' views in these types."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from asynclog.core.exact import Floats
from asynclog.core.media import Media

NO_POINT = -np.inf  # below any statistic, so a maximum passes over it. NaN is a value


class Block(NamedTuple):
    """A block has a row for each step and a column for each name. Empty cells are `NO_POINT`."""

    scope: str  # tells a logger's watches apart
    names: list[str]  # never changed: a new list, no shorter, takes its place
    steps: NDArray[np.int64]
    times: Floats
    values: Floats


LayerItem = Block | Media


def widened(row: NDArray[Any], width: int, fill: float) -> NDArray[Any]:
    """Pad a row that was made before the last columns were added."""
    missing = width - len(row)
    return np.append(row, np.full(missing, fill, row.dtype)) if missing else row
