"""Recognising what most loops log: the same names at step after step.

Such entries are a *table*, with a row for each step. They are in order as they stand, have nothing
to combine, and end in each name's newest. So whoever has one can do without sorting it.
"""

from array import array

import numpy as np
from numpy.typing import NDArray

from asynclog.core.entries import Entries, sort_by


def row_width(ids: NDArray[np.uint16]) -> int:
    """If the ids are one row of different names, over and over, its length. Otherwise 0."""
    packed = ids.tobytes()
    names = array("H", packed + packed[: ids.itemsize])  # so that the first is sure to come again
    width = names.index(names[0], 1) if packed else 0
    repeats = width and packed == packed[: width * ids.itemsize] * (len(ids) // width)
    return width if repeats and len(set(names[:width])) == width else 0


def table_width(entries: Entries) -> int:
    """As `row_width`, if they are also in the order of the calls, and each name's steps rise."""
    if width := row_width(entries["name"]):
        step, order = entries["step"], entries["order"]
        if (step[width:] > step[:-width]).all() and (order[1:] >= order[:-1]).all():
            return width
    return 0


def last_of_each(entries: Entries) -> Entries:
    """Give the last entry of each name, by rising id."""
    if width := row_width(entries["name"]):
        row = entries[-width:]
        ids = row["name"].tolist()
        return row if ids == sorted(ids) else sort_by(row, "name")
    last = np.full(int(entries["name"].max(initial=0)) + 1, -1)
    last[entries["name"]] = np.arange(len(entries))  # of repeated indices, the last wins
    return entries.take(last[last >= 0])


def names_in(ids: NDArray[np.uint16]) -> list[int]:
    """Give each id once, in rising order."""
    if width := row_width(ids):
        return sorted(ids[:width].tolist())
    return np.flatnonzero(np.bincount(ids)).tolist()
