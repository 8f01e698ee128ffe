"""Messages travel up a tree of two levels.

Ranks form groups of neighbours, and the first of each group is its leader. A leader merges its
followers' messages into its own. The coordinator leads the first group, and reads the other
leaders.
"""

import math

import numpy as np
from numpy.typing import NDArray

from asynclog.core.entries import Entries

RankSet = int  # has one bit for each rank, so that a large set is cheap to send and to combine

# This column of an entry has a bit for each member of one group whose values are in the entry. It
# held the order of the calls before, which means nothing across ranks.
MEMBERS = "order"

_SMALLEST_GROUP = 16
_LARGEST_GROUP = 63  # so that its bits fit that column


def group_size(world: int) -> int:
    """The square root keeps the work small both for the first rank and for each leader."""
    return min(max(_SMALLEST_GROUP, math.isqrt(world - 1) + 1), _LARGEST_GROUP)


def leaders(world: int) -> range:
    """Return the leaders of all groups but the first."""
    return range(group_size(world), world, group_size(world))


def followers(rank: int, world: int) -> range:
    size = group_size(world)
    return range(0) if rank % size else range(rank + 1, min(rank + size, world))


def senders(entries: Entries, world: int) -> RankSet:
    """Return the ranks whose values are in the entries. No entry may span several groups."""
    their_leaders = entries["rank"] - entries["rank"] % group_size(world)
    bits = 0
    for leader in np.unique(their_leaders).tolist():
        bits |= int(np.bitwise_or.reduce(entries[MEMBERS][their_leaders == leader])) << leader
    return bits


def rank_set(by_rank: NDArray[np.bool_]) -> RankSet:
    return int.from_bytes(np.packbits(by_rank, bitorder="little").tobytes(), "little")


def ranks_in(ranks: RankSet) -> list[int]:
    packed = np.frombuffer(ranks.to_bytes(ranks.bit_length() // 8 + 1, "little"), np.uint8)
    return np.flatnonzero(np.unpackbits(packed, bitorder="little")).tolist()
