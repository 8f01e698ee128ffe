"""What the worker hands to delivery in one turn."""

from collections.abc import Sequence
from typing import NamedTuple

from asynclog.core.batch import Batch, Item
from asynclog.core.entries import Entries

Extra = tuple[int, Item]  # a position in the queue, and media or a summary, which no window reduces


class Turn(NamedTuple):
    entries: Entries
    own: Entries | None  # with other ranks: this rank's new entries, which are ahead of `entries`
    extras: Sequence[Extra]  # by position
    now: float
    hurry: bool  # somebody waits: what is held only for HOLD_S is due
    wanted: Sequence[int]  # and so is what is held under these names
    end: bool  # a flush, or a loop that has gone quiet: everything is due


def step_of(item: Item) -> int:
    return int(item.steps[0]) if isinstance(item, Batch) else item.step
