"""What ranks tell each other. Messages merge, so a leader passes on one for its whole group."""

import pickle
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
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
from asynclog.distributed.tree import MEMBERS

Key = tuple[Any, ...]

# Begins the key of a request for totals, before its number; and of the answer, before the number of
# each rank's last request that it is for.
TOTALS = None

# A rank's watermark says how far it has got: 2 * step once it has logged at a step, plus 1 if it
# has flushed there. An entry's WATERMARK is what every rank's must reach before it is written.
FINISHED = 2**63 - 1  # the watermark of a rank that is closing
MAX_WATERMARK_STEP = FINISHED // 2 - 1
LATE = -1  # the WATERMARK of an entry whose rank had already logged at a higher step
# A name that goes back to a lower step begins a new lap, whose points are not those of the lap
# before. The WATERMARK of its entries is then LATE minus the number of that lap.


class Packed(NamedTuple):
    """Entries travel with their metrics, since ids differ between ranks."""

    metrics: list[tuple[Any, ...]]  # a column for each field of `Metric`, which pickles faster
    entries: bytes  # their ids are indices into those columns

    @property
    def size(self) -> int:
        return len(self.entries) // ENTRY.itemsize


class Status(NamedTuple):
    """Of one rank, as of the entries that it has sent before."""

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
    """Entries under a name that their reader cannot take."""

    name: str
    reason: str
    entries: Entries


@dataclass(frozen=True)
class Share:
    """Some ranks' share of one summary."""

    epoch_name: str
    order: int  # among the summaries of that name
    step: int | None
    time: float
    ranks: int  # a bit for each
    entries: Entries
    local: bool = False  # nobody else has a share

    def merged(self, other: Self, names: Names) -> Self:
        steps = [step for step in (self.step, other.step) if step is not None]
        return replace(
            self,
            step=max(steps, default=None),
            time=max(self.time, other.time),
            ranks=self.ranks | other.ranks,
            entries=combine_by_name((self.entries, other.entries), names),
        )


@dataclass
class Message:
    """In memory, entries carry this process's name ids."""

    entries: Entries = field(default_factory=lambda: NO_ENTRIES)
    shares: dict[Key, Share] = field(default_factory=dict)
    statuses: dict[int, Status] = field(default_factory=dict)
    refusals: list[Refusal] = field(default_factory=list)
    more: bool = False  # it was cut to size, and the rest is waiting

    def split(self, max_entries: int) -> tuple[Self, Self | None]:
        """What fits one value of the store, and the rest.

        The statuses go with the last piece, as a watermark says that all before it has been sent.
        """
        room = max_entries - len(self.entries)
        shares: dict[Key, Share] = {}
        for key, share in self.shares.items():
            room -= len(share.entries) + 1
            if room < 0 and (shares or len(self.entries)):
                break
            shares[key] = share
        if len(self.entries) <= max_entries and len(shares) == len(self.shares):
            return self, None
        others = {key: share for key, share in self.shares.items() if key not in shares}
        return (
            type(self)(self.entries[:max_entries], shares, more=True),
            type(self)(self.entries[max_entries:], others, self.statuses),
        )


class SummaryResult(NamedTuple):
    """A summary or the totals over all ranks, or why there is none."""

    key: Key
    entries: Entries
    error: str | None
    highest_step: int = -1  # with totals: that of the ranks that asked


class Verdict(NamedTuple):
    """What the coordinator has made of the peers' values. Each field has a bit for each rank."""

    finished: int = 0  # it has dealt with all of their values
    left_out: int = 0  # it has discarded some of their values


def merge(messages: Sequence[Message], names: Names) -> Message:
    merged = Message(merge_entries((message.entries for message in messages), names))
    for message in messages:
        merged.statuses.update(message.statuses)
        merged.refusals += message.refusals
        merged.more |= message.more
        for key, share in message.shares.items():
            known = merged.shares.get(key)
            merged.shares[key] = share if known is None else known.merged(share, names)
    return merged


def laps_of(entries: Entries) -> NDArray[np.int64]:
    return np.maximum(LATE - entries[WATERMARK], 0)


def merge_entries(parts: Iterable[Entries], names: Names) -> Entries:
    """One entry for each name, step and watermark, in the order of the laps and steps."""
    filled = [part for part in parts if len(part)]
    if not filled:
        return NO_ENTRIES
    entries = join(filled)
    entries = entries.take(np.lexsort((entries["name"], entries["step"], laps_of(entries))))
    merged = combine(entries, names, "step", WATERMARK)
    if len(merged) < len(entries):
        starts = run_starts(entries["name"], entries["step"], entries[WATERMARK])
        merged[MEMBERS] = np.bitwise_or.reduceat(entries[MEMBERS], starts)
    return merged


def encode(message: Message, names: Names) -> bytes:
    shares = {
        key: (share.epoch_name, share.order, share.step, share.time, share.ranks, share.local)
        for key, share in message.shares.items()
    }
    own_and_shared = [message.entries, *(share.entries for share in message.shares.values())]
    parts = [pack(entries, names) for entries in own_and_shared]
    statuses = [(rank, *status) for rank, status in message.statuses.items()]
    return pickle.dumps((parts, shares, statuses, message.refusals, message.more))


def decode(data: bytes, names: Names) -> Message:
    parts, shares, statuses, refusals, more = pickle.loads(data)
    entries, *shared = [unpack(part, names, refusals) for part in parts]
    message = Message(
        entries, {}, {rank: Status(*rest) for rank, *rest in statuses}, refusals, more
    )
    for (key, (epoch_name, order, step, time, ranks, local)), own in zip(
        shares.items(), shared, strict=True
    ):
        message.shares[key] = Share(epoch_name, order, step, time, ranks, own, local)
    return message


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
