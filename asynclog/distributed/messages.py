"""Ranks send each other these messages. They merge, so a leader sends one for its group.

Messages travel up a tree of two levels. Ranks form groups of neighbours, and the first of each is
its leader. The coordinator leads the first group, and reads the other leaders.
"""

import math
import pickle
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from asynclog.core.entries import (
    ENTRY,
    NO_ENTRIES,
    WATERMARK,
    Entries,
    combine,
    combine_by_name,
    join,
    run_starts,
)
from asynclog.core.metrics import Metric
from asynclog.core.names import Names

RankSet = int  # has one bit for each rank, so that a large set is cheap to send and to combine

# This column of an entry has a bit for each member of one group whose values are in the entry. It
# held the order of the calls before, which means nothing across ranks.
MEMBERS = "order"

_SMALLEST_GROUP = 16
_LARGEST_GROUP = 63  # so that its bits fit that column

Key = tuple[Any, ...]

# The key of a request for totals is (TOTALS, its number). The key of an answer is TOTALS and then,
# for each rank, the number of its last request that is answered.
TOTALS = None

# A rank's watermark says how far it has got: 2 * step once it has logged at a step, plus 1 if it
# has flushed there. An entry's WATERMARK is what every rank's must reach before it is written.
FINISHED = 2**63 - 1  # the watermark of a rank that is closing
MAX_WATERMARK_STEP = FINISHED // 2 - 1
LATE = -1  # the WATERMARK of an entry whose rank had already logged at a higher step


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


class Packed(NamedTuple):
    """Entries travel with their metrics, since ids differ between ranks."""

    metrics: list[tuple[Any, ...]]  # a column for each field of `Metric`, which pickles faster
    entries: bytes  # their ids are indices into those columns

    @property
    def size(self) -> int:
        return len(self.entries) // ENTRY.itemsize


class Status(NamedTuple):
    """A rank reports its state, which includes all entries that it has sent before."""

    watermark: int = -1
    failed_at: int = FINISHED  # its last watermark, if a failure made it close
    dropped: int = 0  # entries, so far
    queued: int = 0  # entries and messages, so far
    # For `logger.total`.
    asked: int = 0  # requests, so far
    asked_for: str | None = None  # the counter of the last, or None for all
    asked_at: int = -1  # the highest step that the rank had logged by then
    first_step: int = -1
    counted: Mapping[str, tuple[int, int]] = {}  # by counter: its last step, and the calls there


class Refusal(NamedTuple):
    """The rank that read these entries could not register their name."""

    name: str
    reason: str
    entries: Entries


class PartialSummary(NamedTuple):
    """This is the part of one summary that comes from `ranks`."""

    entries: Entries
    epoch_name: str
    order: int  # among the summaries of that name
    step: int | None
    time: float
    ranks: int  # has a bit for each rank
    local: bool = False  # no other rank contributes

    def merged(self, other: Self, names: Names) -> Self:
        steps = [step for step in (self.step, other.step) if step is not None]
        return self._replace(
            step=max(steps, default=None),
            time=max(self.time, other.time),
            ranks=self.ranks | other.ranks,
            entries=combine_by_name((self.entries, other.entries), names),
        )


@dataclass
class Message:
    """In memory, entries carry this process's name ids."""

    entries: Entries = field(default_factory=lambda: NO_ENTRIES)
    partials: dict[Key, PartialSummary] = field(default_factory=dict)
    statuses: dict[int, Status] = field(default_factory=dict)
    refusals: list[Refusal] = field(default_factory=list)
    more: bool = False  # it was cut to size, and the rest is waiting

    def split(self, max_entries: int) -> tuple[Self, Self | None]:
        """Return what fits one value of the store, and the rest.

        The statuses go with the last piece, as a watermark says that all before it has been sent.
        """
        room = max_entries - len(self.entries)
        partials: dict[Key, PartialSummary] = {}
        for key, partial in self.partials.items():
            room -= len(partial.entries) + 1
            if room < 0 and (partials or len(self.entries)):
                break
            partials[key] = partial
        if len(self.entries) <= max_entries and len(partials) == len(self.partials):
            return self, None
        others = {key: partial for key, partial in self.partials.items() if key not in partials}
        return (
            type(self)(self.entries[:max_entries], partials, more=True),
            type(self)(self.entries[max_entries:], others, self.statuses),
        )


class Answer(NamedTuple):
    """An answer has a summary or the totals over all ranks, or else an error."""

    key: Key
    entries: Entries
    error: str | None
    highest_step: int = -1  # with totals: that of the ranks that asked


class Receipt(NamedTuple):
    """The coordinator tells the peers what became of their values. Each field is a set of ranks."""

    finished: int = 0  # it has dealt with all of their values
    left_out: int = 0  # it has discarded some of their values


def merge(messages: Sequence[Message], names: Names) -> Message:
    merged = Message(merge_entries((message.entries for message in messages), names))
    for message in messages:
        merged.statuses.update(message.statuses)
        merged.refusals += message.refusals
        merged.more |= message.more
        for key, partial in message.partials.items():
            known = merged.partials.get(key)
            merged.partials[key] = partial if known is None else known.merged(partial, names)
    return merged


def rewinds_of(entries: Entries) -> NDArray[np.int64]:
    """A name rewinds when it goes back to a lower step. Its points must then not merge with the
    earlier ones at those steps, so its entries' WATERMARK is LATE minus the number of its rewinds.
    """
    return np.maximum(LATE - entries[WATERMARK], 0)


def merge_entries(parts: Iterable[Entries], names: Names) -> Entries:
    """Return one entry for each name, step and watermark, sorted by rewind and step."""
    filled = [part for part in parts if len(part)]
    if not filled:
        return NO_ENTRIES
    entries = join(filled)
    entries = entries.take(np.lexsort((entries["name"], entries["step"], rewinds_of(entries))))
    merged = combine(entries, names, "step", WATERMARK)
    if len(merged) < len(entries):
        starts = run_starts(entries["name"], entries["step"], entries[WATERMARK])
        merged[MEMBERS] = np.bitwise_or.reduceat(entries[MEMBERS], starts)
    return merged


def encode(message: Message, names: Names) -> bytes:
    packed = pack(message.entries, names)
    partials = [(key, pack(own, names), *rest) for key, (own, *rest) in message.partials.items()]
    statuses = [(rank, *status) for rank, status in message.statuses.items()]
    return pickle.dumps((packed, partials, statuses, message.refusals, message.more))


def decode(data: bytes, names: Names) -> Message:
    packed, partials, statuses, refusals, more = pickle.loads(data)
    return Message(
        unpack(packed, names, refusals),
        {key: PartialSummary(unpack(own, names, refusals), *rest) for key, own, *rest in partials},
        {rank: Status(*rest) for rank, *rest in statuses},
        refusals,
        more,
    )


def pack(entries: Entries, names: Names) -> Packed:
    if not len(entries):
        return Packed([], b"")
    used = np.flatnonzero(np.bincount(entries["name"]))
    packed = join([entries])
    packed["name"] = np.searchsorted(used, entries["name"])
    metrics = map(names.metrics.__getitem__, used.tolist())
    return Packed(list(zip(*metrics, strict=True)), packed.tobytes())


def unpack(packed: Packed, names: Names, refusals: list[Refusal]) -> Entries:
    """Entries of a metric that cannot be registered here go to `refusals` instead."""
    columns, data = packed
    if not data:
        return NO_ENTRIES
    entries = np.frombuffer(bytearray(data), ENTRY)
    metrics: list[Any] = list(zip(*columns, strict=True))  # a plain tuple equals its `Metric`
    ids = list(map(names.id_of, metrics))
    try:
        if None in ids:
            ids = [*names.register(list(map(Metric._make, metrics)))]
    except ValueError:
        for index, metric in enumerate(map(Metric._make, metrics)):
            try:
                (ids[index],) = names.register([metric])
            except ValueError as error:
                ids[index], refused = 0, entries["name"] == index
                refusals.append(Refusal(metric.name, str(error), entries[refused]))
                entries = entries[~refused]
    entries["name"] = np.array(ids, np.uint16)[entries["name"]]
    return entries
