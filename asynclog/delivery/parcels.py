"""What waits in a backlog: items in memory, runs of items on disk, and commands."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple, Self

from asynclog.core.batch import Batch, Item
from asynclog.core.flag import Flag
from asynclog.core.media import Config, Histogram, Text
from asynclog.sinks.calls import SinkCall, count_values
from asynclog.sinks.jsonl_rows import Decoder, JsonRow, to_lines

_OVERHEAD_BYTES = 1024
_PART_SIZE = 2_000  # values or rows at a time, as Python's objects take twenty times their room
_MOST_VALUED = Histogram, Text, Batch, Config  # rising. Images and all else come before them

Kind = type  # Batch, Command, or the class of some media's content


class Command(NamedTuple):
    """A method of the sink to call, such as `flush`. Unlike items, commands are never dropped."""

    method: str
    arguments: tuple[object, ...]
    done: Flag


@dataclass(eq=False)
class Parcel:
    """An item or a command, in memory."""

    serial: int  # its place in the order of all kinds
    content: Item | Command
    pending: int  # values at the item's end that the sink lacks
    nbytes: int = 0  # what it counts towards `backlog_bytes`
    is_taken: bool = False  # the sink's thread has it, so it stays where it is
    call: SinkCall | None = None  # that thread's, once it has been tried

    @classmethod
    def of(cls, serial: int, item: Item) -> Self:
        return cls(serial, item, count_values(item), size_of(item))

    @property
    def kind(self) -> Kind:
        content = self.content
        return type(content if isinstance(content, Batch | Command) else content.content)

    @property
    def item(self) -> Item:
        assert not isinstance(self.content, Command)
        return self.content

    @property
    def unwritten(self) -> Item:
        item = self.item
        return item._slice(len(item) - self.pending) if isinstance(item, Batch) else item


@dataclass(eq=False)
class Segment:
    """Neighbouring items of one kind, in a JSON Lines file that never changes."""

    serial: int  # of the first
    path: str
    pending: int
    nbytes: int  # what they took in memory
    names: list[str]  # the logger's, so that ids come back as they were

    @staticmethod
    def encode(parcels: Iterable[Parcel]) -> bytes:
        return b"".join(encode(each.item, serial=each.serial) for each in parcels)

    def read(self) -> list[Parcel]:
        """Raises OSError or ValueError if the file is no longer whole."""
        decoder = Decoder(self.names)
        with open(self.path, "rb") as file:
            parcels = [
                Parcel(serial, item, count_values(item))
                for serial, rows in groupby(map(json.loads, file), itemgetter("serial"))
                for part in _in_parts(rows)
                for item in decoder.to_items(part)
            ]
        if sum(each.pending for each in parcels) != self.pending:
            raise ValueError(f"{self.path} has been changed")
        return parcels


def size_of(item: Item) -> int:
    return _OVERHEAD_BYTES + (item._nbytes if isinstance(item, Batch) else item.nbytes)


def encode(item: Item, **extra: object) -> bytes:
    parts: Iterable[Item] = [item]
    if isinstance(item, Batch):
        parts = (item._slice(at, at + _PART_SIZE) for at in range(0, len(item), _PART_SIZE))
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


def value_of(kind: Kind) -> int:
    """When room is short, the kinds of least value are given up first."""
    return _MOST_VALUED.index(kind) if kind in _MOST_VALUED else -1
