"""Who passes on whose messages, and sets of ranks as bits.

Ranks form groups of neighbours, and the first of each group is its leader. A leader merges its
followers' messages into its own. The coordinator leads the first group, and reads the other
leaders.
"""

import math

import numpy as np
from numpy.typing import NDArray

from asynclog.core.entries import Entries

# The column of an entry that has a bit for each member of one group whose values are in it. The
# order of the calls, which it held before, means nothing across ranks.
MEMBERS = "order"

_SMALLEST_GROUP = 16
_LARGEST_GROUP = 63  # so that its bits fit that column


def group_size(world: int) -> int:
    """The square root keeps both the first rank's and a leader's share of the work small."""
    return min(max(_SMALLEST_GROUP, math.isqrt(world - 1) + 1), _LARGEST_GROUP)


def leaders(world: int) -> range:
    """Other than the coordinator."""
    return range(group_size(world), world, group_size(world))


def followers(rank: int, world: int) -> range:
    size = group_size(world)
    return range(0) if rank % size else range(rank + 1, min(rank + size, world))


def senders(entries: Entries, world: int) -> int:
    """The ranks whose values are in these entries, which must not have merged across groups."""
    their_leaders = entries["rank"] - entries["rank"] % group_size(world)
    bits = 0
    for leader in np.unique(their_leaders).tolist():
        bits |= int(np.bitwise_or.reduce(entries[MEMBERS][their_leaders == leader])) << leader
    return bits


def as_bits(by_rank: NDArray[np.bool_]) -> int:
    return int.from_bytes(np.packbits(by_rank, bitorder="little").tobytes(), "little")


def ranks_in(bits: int) -> list[int]:
    return [rank for rank in range(bits.bit_length()) if bits >> rank & 1]
