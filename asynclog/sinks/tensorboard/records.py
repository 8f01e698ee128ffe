"""Encodes and checks the records of event files. Scalars bypass protobuf, which is slower."""

import dataclasses
import html
import json
import re
import struct
import time
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from asynclog.core.batch import Batch
from asynclog.core.entries import Indices, run_bounds
from asynclog.core.media import Config, Histogram, Image, Media, Text
from asynclog.limits import MAX_NAMES
from asynclog.sinks.base import WarnOnce

# After the record's header, an Event begins: field 1, its time; field 2, its step; and field 5, its
# summary, with its length. The varints are padded, which gives every event the same head.
_HEADER_BYTES, _TIME_AT, _STEP_AT = 12, 13, 22
_STEP_DIGITS, _LENGTH_DIGITS = 9, 4
_VALUE_BYTES = _CHECKSUM_BYTES = 4
_SPARE_TEMPLATE_BYTES = 2**20  # an encoder drops its unused templates after making this many

# A logger's scalars may correct earlier ones, so readers must tell them from other writers'. Only
# a logger pads the summary's length. An event that protobuf encodes has no padding, so there a
# logger adds field 1000, which TensorBoard ignores.
LOGGERS_FIELD = b"\xc2\x3e\x08asynclog"
_PADDED_HEAD = re.compile(rb"\x09.{8}\x10[\x80-\xff]{8}[\0-\x7f]\x2a[\x80-\xff]{3}", re.DOTALL)

_USUAL = "config/text"  # the tag of a config, unless the user logs under it
_SPARE = "config/text_config"
CONFIG_TAGS = (_USUAL, _SPARE)


class _Template(NamedTuple):
    """Holds one record or more, without the numbers. Templates are joined field by field."""

    records: bytes
    sizes: bytes  # an int64 for each point. An event's first also counts its head and checksum
    events: bytes  # the format with which `struct` cuts out the events


_Blank = _Template  # its name in the pickles of 0.2


class _ValueTemplates(dict[int, bytes]):
    """Maps the ids of one list of names to their templates, which are made at first use."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names

    def __missing__(self, id: int) -> bytes:
        return self.setdefault(id, _value_template(self.names[id]))


class ScalarEncoder:
    """Lays out a batch as template records, and puts each kind of number into all of them at once.

    It keeps the templates, as the batches of the next tick are likely to need the same.
    `event_for_each` writes as torch does: each point has its own event, and corrects no other.
    """

    def __init__(self, event_for_each: bool = False) -> None:
        self._event_for_each = event_for_each
        self._values = _ValueTemplates(())
        self._templates: dict[bytes, _Template] = {}  # by the ids in the event
        self._new_bytes = 0  # of the templates that were made since the unused ones were dropped

    def encode(self, batch: Batch) -> bytes:
        """Make one record for each group of adjacent points with the same step and time."""
        alone = self._event_for_each
        bounds = np.arange(len(batch) + 1) if alone else run_bounds(batch.steps, batch.times)
        records, sizes, event_format = self._lay_out(batch, bounds)
        edges = np.frombuffer(bytes(8) + sizes, np.int64).cumsum()
        with np.errstate(over="ignore"):  # scalars are float32, where 1e39 is inf
            _put(records, edges[1:] - (_VALUE_BYTES + _CHECKSUM_BYTES), batch.values, "<f4")

        firsts, edges = bounds[:-1], edges[bounds]
        _put(records, edges[:-1] + _TIME_AT, batch.times[firsts], "<f8")
        _put_steps(records, edges[:-1] + _STEP_AT, batch.x_values[firsts])
        events = struct.Struct(bytes(event_format)).unpack(records)
        checksums = _checksums(events)
        del events  # the result takes their memory, which is cheaper than new pages
        _put(records, edges[1:] - _CHECKSUM_BYTES, checksums, "<u4")
        return bytes(records)

    def _lay_out(self, batch: Batch, bounds: Indices) -> list[bytearray]:
        """Join the templates of the batch's events. Return the fields of a `_Template`."""
        ids, count, width = batch.ids.tobytes(), len(bounds) - 1, bounds.item(1)
        first = batch.ids[:width].tobytes()
        if ids == first * count and (bounds[1:] - bounds[:-1] == width).all():
            (template,) = self._look_up([first], batch.names)
            return [bytearray(part) * count for part in template]
        cuts = (bounds * batch.ids.itemsize).tolist()
        each = list(map(ids.__getitem__, map(slice, cuts, cuts[1:])))
        return list(map(bytearray().join, zip(*self._look_up(each, batch.names), strict=True)))

    def _look_up(self, events: list[bytes], names: Sequence[str]) -> list[_Template]:
        if names is not self._values.names:  # the ids stand for other names
            self._values, self._templates = _ValueTemplates(names), {}
        needed, digits = set(events), 1 if self._event_for_each else _LENGTH_DIGITS
        for ids in needed.difference(self._templates):
            self._templates[ids] = template = _event_template(ids, self._values, digits)
            self._new_bytes += len(template.records)
        if self._new_bytes > _SPARE_TEMPLATE_BYTES:
            self._templates, self._new_bytes = {x: self._templates[x] for x in needed}, 0
        return list(map(self._templates.__getitem__, events))


def frame(events: Iterable[bytes]) -> bytes:
    """Make a record of each serialised event: its length, a checksum, the event, a checksum."""
    return b"".join(record_header(len(event)) + event + checksum(event) for event in events)


def unframe(records: bytes) -> Iterator[bytes]:
    at = 0
    while at < len(records):
        (length,) = struct.unpack_from("<Q", records, at)
        yield records[at + 12 : at + 12 + length]
        at += length + 16


def valid_events(block: bytes) -> list[bytes]:
    """Return the events of a block's records, up to the first that is cut off or damaged."""
    events, checksums = [], []
    at, size = 0, len(block)
    while length := length_in(block[at : (start := at + _HEADER_BYTES)]):
        if (at := (end := start + length) + _CHECKSUM_BYTES) > size:
            break
        events.append(block[start:end])
        checksums.append(block[end:at])
    damaged = np.flatnonzero(_checksums(events) != np.frombuffer(b"".join(checksums), "<u4"))
    return events[: damaged[0]] if len(damaged) else events


@lru_cache(maxsize=4096)
def length_in(header: bytes) -> int | None:
    """Return the length of the event that follows, or None if the header is not valid."""
    length = int.from_bytes(header[:8], "little")
    return length if header == record_header(length) else None


def is_from_logger(event: bytes) -> bool:
    return bool(_PADDED_HEAD.match(event)) or event.endswith(LOGGERS_FIELD)


def file_header() -> bytes:
    return _record(wall_time=time.time(), file_version="brain.Event:2")


def restart(step: int) -> bytes:
    """Tell the Python loader to forget old points from `step` on. It ignores the first it sees."""
    return 2 * _record(wall_time=time.time(), step=step, session_log={"status": "START"})


def encode_media(media: Media) -> bytes:
    content, tag = media.content, media.name
    if isinstance(content, Histogram):
        value = {"histo": _histogram(content)}
    elif isinstance(content, Image):
        height, width, channels = content.pixels.shape
        image = {"height": height, "width": width, "colorspace": channels}
        value = {"image": {**image, "encoded_image_string": content.png()}}
    elif isinstance(content, Text):
        value = _text(content.text)
    elif isinstance(content, Config):
        value = _text(json.dumps(content.values, indent=2, ensure_ascii=False))
    else:
        return b""
    return _record(
        wall_time=media.time, step=media.x_value, summary={"value": [{"tag": tag, **value}]}
    )


def _histogram(histogram: Histogram) -> dict[str, Any]:
    return {
        "min": histogram.min,
        "max": histogram.max,
        "num": histogram.finite,
        "sum": histogram.sum,
        "sum_squares": histogram.sum_squares,
        "bucket_limit": histogram.edges[1:].tolist(),  # each bin's right edge
        "bucket": histogram.counts.tolist(),
    }


def _text(text: str) -> dict[str, Any]:
    """TensorBoard renders Markdown and HTML, which would eat `<eos>` and `*`, unless in <pre>."""
    shown = f"<pre>{html.escape(text, quote=False)}</pre>".encode()
    return {
        "metadata": {"plugin_data": {"plugin_name": "text"}},
        "tensor": {"dtype": "DT_STRING", "string_val": [shown]},
    }


def _record(**fields: Any) -> bytes:
    from tensorboard.compat.proto.event_pb2 import Event

    return frame([Event(**fields).SerializeToString()])


def _put(records: bytearray, offsets: Indices, numbers: NDArray[Any], dtype: str) -> None:
    """Write through a view that has an element at every byte, as the offsets are not aligned."""
    numbers = numbers.astype(dtype, copy=False)
    count = len(records) - numbers.itemsize + 1
    np.ndarray(count, numbers.dtype, records, 0, 1)[offsets] = numbers


def _put_steps(records: bytearray, offsets: Indices, steps: NDArray[np.int64]) -> None:
    """Write only the digits that are in use. The template has zeros for the others."""
    for digit, shift in enumerate(range(0, int(steps.max()).bit_length(), 7)):
        goes_on = 0x80 if digit < _STEP_DIGITS - 1 else 0
        _put(records, offsets + digit, steps >> shift | goes_on, "u1")


def _event_template(ids: bytes, by_id: _ValueTemplates, length_digits: int) -> _Template:
    values = list(map(by_id.__getitem__, array("H", ids)))
    sizes = np.fromiter(map(len, values), np.int64, len(values))
    summary = b"".join(values)
    head = b"\x09" + bytes(8) + b"\x10" + _varint(0, _STEP_DIGITS)
    head += b"\x2a" + _varint(len(summary), length_digits)
    event = head + summary
    sizes[0] += _HEADER_BYTES + len(head) + _CHECKSUM_BYTES
    return _Template(
        record_header(len(event)) + event + bytes(_CHECKSUM_BYTES),
        sizes.tobytes(),
        b"%dx%ds%dx" % (_HEADER_BYTES, len(event), _CHECKSUM_BYTES),
    )


@lru_cache(maxsize=2 * MAX_NAMES)
def _value_template(name: str) -> bytes:
    """Encode a Summary.Value, which ends in the bytes for its number."""
    tag = name.encode()
    value = b"\x0a" + _varint(len(tag)) + tag + b"\x15" + bytes(_VALUE_BYTES)
    return b"\x0a" + _varint(len(value)) + value


def _varint(number: int, least_digits: int = 1) -> bytes:
    if number < 0x80 and least_digits <= 1:
        return bytes([number])
    return bytes([number & 0x7F | 0x80]) + _varint(number >> 7, least_digits - 1)


@lru_cache(maxsize=4096)
def record_header(length: int) -> bytes:
    packed = struct.pack("<Q", length)
    return packed + checksum(packed)


def checksum(data: bytes) -> bytes:
    return struct.pack("<I", _mask(google_crc32c.value(data)))


def checksum_of_parts(parts: Iterable[bytes]) -> bytes:
    return struct.pack("<I", _mask(reduce(google_crc32c.extend, parts, 0)))


def _checksums(events: Sequence[bytes]) -> NDArray[np.uint32]:
    return _mask(np.fromiter(map(google_crc32c.value, events), np.uint32, len(events)))


def _mask(crc: Any) -> Any:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


class ConfigTag:
    """Each logger's run has one. The user's values keep their name, and the config is renamed."""

    def __init__(self, warn_once: WarnOnce) -> None:
        self._warn_once = warn_once
        self._has_config = False
        self._is_taken = False

    def note(self, batch: Batch) -> None:
        if not self._is_taken and _USUAL in batch.names:
            self._give_up()

    def tagged(self, media: Media) -> Media:
        """Give the media its tag as its name."""
        if not isinstance(media.content, Config):
            if media.name == _USUAL:
                self._give_up()
            return media
        self._has_config = True
        if self._is_taken:
            self._warn_once(
                "config tag",
                f"{_USUAL!r} names other values, so TensorBoard gets the config as {_SPARE!r}",
            )
        return dataclasses.replace(media, name=_SPARE if self._is_taken else _USUAL)

    def _give_up(self) -> None:
        if self._has_config and not self._is_taken:
            self._warn_once(
                "config tag",
                f"{_USUAL!r} already holds the config in TensorBoard, which shows only one kind of "
                "data under a tag and may hide what is now logged under it: use another name. "
                f"Later configs go to {_SPARE!r}",
            )
        self._is_taken = True
