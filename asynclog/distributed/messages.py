"""What ranks tell each other. Messages merge, so a leader passes on one for its whole group."""

import pickle
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from asynclog.core.entries import (
    ENTRY,
    NO_ENTRIES,
    WATERMARK,
    Entries,
    combine,
    combine_by_name,
    join,
)
from asynclog.core.names import ID_COUNT, Names

Key = tuple[object, ...]

# A rank's watermark says how far it has got: 2 * step once it has logged at a step, plus 1 if it
# has flushed there. An entry's WATERMARK is what every rank's must reach before it is written.
FINISHED = 2**63 - 1  # the watermark of a rank that is closing
LATE = -1  # the WATERMARK of an entry whose rank had already logged at a higher step


class Packed(NamedTuple):
    """Entries with their names spelled out, since ids differ between ranks."""

    names: list[str]
    entries: bytes  # their ids are indices into `names`


class Status(NamedTuple):
    watermark: int
    results_seen: int  # the serial number of the last result that it has taken from the board
    gone: bool  # it will not touch the store again


@dataclass(frozen=True)
class Share:
    """Some ranks' share of one summary."""

    epoch_name: str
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
    more: bool = False  # it was cut to size, and the rest is waiting
    sender: int = 0  # the rank that put it into the store
    serial: int = 0  # counts that rank's messages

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
    """A summary over all ranks, or why there is none."""

    key: Key
    entries: Entries
    error: str | None


def merge(messages: Sequence[Message], names: Names) -> Message:
    merged = Message(merge_entries((message.entries for message in messages), names))
    for message in messages:
        merged.statuses.update(message.statuses)
        for key, share in message.shares.items():
            known = merged.shares.get(key)
            merged.shares[key] = share if known is None else known.merged(share, names)
    return merged


def merge_entries(parts: Iterable[Entries], names: Names) -> Entries:
    """One entry for each name, step and watermark, in the order of the steps."""
    entries = join(parts)
    entries = entries.take(np.lexsort((entries["name"], entries["step"])))
    return combine(entries, names, "step", WATERMARK)


def encode(message: Message, run: str, names: Names) -> bytes:
    shares = {
        key: (replace(p, entries=NO_ENTRIES), pack(p.entries, names))
        for key, p in message.shares.items()
    }
    statuses = [(rank, *status) for rank, status in message.statuses.items()]
    envelope = message.more, message.sender, message.serial
    return pickle.dumps((run, pack(message.entries, names), shares, statuses, envelope))


def decode(data: bytes, run: str, names: Names) -> Message | None:
    """None for a message of an earlier run: keys survive a restart."""
    its_run, entries, shares, statuses, envelope = pickle.loads(data)
    if its_run != run:
        return None
    return Message(
        unpack(entries, names),
        {key: replace(share, entries=unpack(own, names)) for key, (share, own) in shares.items()},
        {rank: Status(*status) for rank, *status in statuses},
        *envelope,
    )


def pack(entries: Entries, names: Names) -> Packed:
    used = np.flatnonzero(np.bincount(entries["name"]))
    packed = entries.copy()
    packed["name"] = np.searchsorted(used, entries["name"])
    return Packed([names.table[name] for name in used.tolist()], packed.tobytes())


def unpack(packed: Packed, names: Names) -> Entries:
    spelled, data = packed
    entries = np.frombuffer(bytearray(data), ENTRY)
    entries["name"] = np.array(names.ids(spelled, ID_COUNT), np.uint16)[entries["name"]]
    return entries
