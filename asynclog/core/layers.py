"""What a watch has measured, as delivery gets it."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from asynclog.core.exact import Floats
from asynclog.core.media import Media


class Block(NamedTuple):
    """A row for each step, and a column for each name. NaN stands where a step has no point."""

    scope: str  # tells a logger's watches apart
    names: list[str]  # never changed: a new list, no shorter, takes its place
    steps: NDArray[np.int64]
    times: Floats
    values: Floats


LayerItem = Block | Media


def widened(row: NDArray[Any], width: int) -> NDArray[Any]:
    """A row from before the last columns were added."""
    missing = width - len(row)
    return np.append(row, np.full(missing, np.nan, row.dtype)) if missing else row
