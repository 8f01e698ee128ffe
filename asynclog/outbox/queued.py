"""What waits in a backlog: items and commands in memory, and segments of items on disk."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import Self

from asynclog.core.batch import Batch, Item
from asynclog.core.locks import Flag
from asynclog.core.media import Config, Histogram, Text
from asynclog.sinks.base import SinkContext
from asynclog.sinks.calls import SinkCall, count_values
from asynclog.sinks.jsonl_rows import Decoder, JsonRow, to_lines

_OVERHEAD_BYTES = 1024
_PART_SIZE = 2_000  # values or rows at a time, as Python's objects take twenty times their room
_MOST_VALUED = Histogram, Text, Batch, Config  # rising. Images and all else come before them

Kind = type  # Batch, Command, or the class of some media's content


class DeferredCall(ABC):
    """A call that the loop would have made itself. It is a `Media`'s content, and its sink runs it.

    It holds all its own values. A file cannot hold a call, so it is never spilled.
    """

    @abstractmethod
    def to_items(self, time: float) -> list[Item] | None:
        """Return the items to save if the call is never made, or None if it cannot be saved."""


@dataclass(frozen=True)
class Command:
    """A method of the sink to call, such as `flush`."""

    method: str
    done: Flag = field(default_factory=Flag)


@dataclass(frozen=True)
class Restart:
    """The sink is to discard its points from the context's `resume_step` on."""

    context: SinkContext
    time: float


@dataclass(eq=False)
class Queued:
    """An item, a command or a restart, in memory. Only an item has values and bytes."""

    number: int  # its place in the order of all kinds
    kind: Kind
    content: Item | Command | Restart
    pending: int = 0  # values at the item's end that the sink lacks
    nbytes: int = 0  # what it counts towards `backlog_bytes`
    is_taken: bool = False  # the sender has it, so it stays where it is
    call: SinkCall | None = None  # the sender's, once it has been tried

    @classmethod
    def of(cls, number: int, item: Item, nbytes: int = 0) -> Self:
        return cls(number, kind_of(item), item, count_values(item), nbytes)

    @property
    def item(self) -> Item:
        assert isinstance(self.content, Item)
        return self.content

    @property
    def unwritten(self) -> Item:
        item = self.item
        return item.slice(len(item) - self.pending) if isinstance(item, Batch) else item


@dataclass(eq=False)
class Segment:
    """Neighbouring items of one kind, in a JSON Lines file that never changes."""

    number: int  # of the first
    kind: Kind
    path: str
    pending: int
    nbytes: int  # what they took in memory
    names: list[str]  # the logger's, so that ids come back as they were

    @staticmethod
    def encode(items: Iterable[Queued]) -> bytes:
        return b"".join(encode(each.item, serial=each.number) for each in items)

    def read(self) -> list[Queued]:
        """Raises OSError, ValueError or LookupError if the file is no longer whole."""
        decoder = Decoder(self.names)
        with open(self.path, "rb") as file:
            items = [
                Queued.of(number, item)
                for number, rows in groupby(map(json.loads, file), itemgetter("serial"))
                for part in _in_parts(rows)
                for item in decoder.to_items(part)
            ]
        if sum(each.pending for each in items) != self.pending:
            raise ValueError(f"{self.path} has been changed")
        return items


def kind_of(item: Item) -> Kind:
    return type(item if isinstance(item, Batch) else item.content)


def value_of(kind: Kind) -> int:
    """When room is short, the kinds of least value are given up first."""
    return _MOST_VALUED.index(kind) if kind in _MOST_VALUED else -1


def size_of(item: Item) -> int:
    return _OVERHEAD_BYTES + item.nbytes


def encode(item: Item, **extra: object) -> bytes:
    parts: Iterable[Item] = [item]
    if isinstance(item, Batch):
        parts = (item.slice(at, at + _PART_SIZE) for at in range(0, len(item), _PART_SIZE))
    return b"".join(to_lines(part, **extra).encode() for part in parts)


def _in_parts(rows: Iterable[JsonRow]) -> Iterator[list[JsonRow]]:
    """A step stays in one part."""
    part: list[JsonRow] = []
    for _, of_one_step in groupby(rows, itemgetter("step")):
        part += of_one_step
        if len(part) >= _PART_SIZE:
            yield part
            part = []
    yield part
