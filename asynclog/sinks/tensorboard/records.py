"""The bytes of event files. Scalars are filled in directly, at a fraction of protobuf's cost."""

import html
import json
import struct
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import google_crc32c
import numpy as np

from asynclog.core.batch import Batch
from asynclog.core.entries import run_starts
from asynclog.core.media import Config, Histogram, Image, Media, Text

# An Event begins: field 1, its time; field 2, its step, as a varint padded to 9 bytes; field 5,
# its summary, whose length is a varint padded to 4. The padding gives every event the same head.
_HEAD = np.dtype(
    [
        ("time_tag", "u1"),
        ("time", "<f8"),
        ("step_tag", "u1"),
        ("step", "u1", 9),
        ("summary_tag", "u1"),
        ("length", "u1", 4),
    ]
)


class ScalarEncoder:
    """Keeps the bytes for each name, for as long as the batches come from one logger.

    `event_for_each` gives each point an event of its own, as torch's writer does.
    """

    def __init__(self, event_for_each: bool = False) -> None:
        self._event_for_each = event_for_each
        self._names: Sequence[str] = ()
        self._blanks: list[bytes] = []  # by name id: a Summary.Value, ending in 4 bytes for it
        self._sizes = np.zeros(0, np.int64)

    def encode(self, batch: Batch) -> bytes:
        """One record for each run of points with the same step and time."""
        if batch.names is not self._names:  # the same ids now stand for other names
            self._names, self._blanks = batch.names, []
        if new := batch.names[len(self._blanks) :]:
            self._blanks += map(_blank_value, new)
            self._sizes = np.fromiter(map(len, self._blanks), np.int64)
        ends = np.cumsum(self._sizes.take(batch.ids))
        filled = bytearray().join(map(self._blanks.__getitem__, batch.ids.tolist()))
        # A float32 view that starts at every byte, since the values' places are not aligned.
        at_any_byte = np.ndarray((len(filled) - 3,), "<f4", filled, strides=(1,))
        with np.errstate(over="ignore"):  # scalars are float32, where 1e39 is inf
            at_any_byte[ends - 4] = batch.values.astype(np.float32)

        alone = self._event_for_each
        starts = np.arange(len(batch)) if alone else run_starts(batch.steps, batch.times)
        bounds = np.concatenate([[0], ends[starts[1:] - 1], ends[-1:]])
        heads = np.empty(len(starts), _HEAD)
        heads["time_tag"], heads["step_tag"], heads["summary_tag"] = 0x09, 0x10, 0x2A
        heads["time"] = batch.times[starts]
        heads["step"] = _padded_varints(batch.steps[starts], 9)
        heads["length"] = _padded_varints(np.diff(bounds), 4)
        body = bytes(filled)
        spans = map(slice, bounds[:-1].tolist(), bounds[1:].tolist())
        head_bytes = heads.view(f"V{_HEAD.itemsize}").tolist()
        return frame(map(bytes.__add__, head_bytes, map(body.__getitem__, spans)))


def frame(events: Iterable[bytes]) -> bytes:
    """Serialised events as records: length, its checksum, the event, its checksum."""
    events = list(events)
    crcs = _mask(np.fromiter(map(google_crc32c.value, events), np.uint32, len(events)))
    parts: list[bytes] = [b""] * (3 * len(events))
    parts[0::3] = map(record_header, map(len, events))
    parts[1::3] = events
    parts[2::3] = crcs.astype("<u4").view("V4").tolist()
    return b"".join(parts)


def unframe(records: bytes) -> Iterator[bytes]:
    at = 0
    while at < len(records):
        (length,) = struct.unpack_from("<Q", records, at)
        yield records[at + 12 : at + 12 + length]
        at += length + 16


def file_header() -> bytes:
    return _record(wall_time=time.time(), file_version="brain.Event:2")


def restart(step: int) -> bytes:
    """Tells the Python loader to forget old points from `step` on. It ignores the first it sees."""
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
        wall_time=media.time, step=media.step, summary={"value": [{"tag": tag, **value}]}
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


def _blank_value(name: str) -> bytes:
    tag = name.encode()
    value = b"\x0a" + _varint(len(tag)) + tag + b"\x15" + bytes(4)
    return b"\x0a" + _varint(len(value)) + value


def _varint(number: int) -> bytes:
    return (
        bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
    )


def _padded_varints(numbers: Any, width: int) -> Any:
    digits = (numbers[:, None] >> (7 * np.arange(width))).astype(np.uint8) | 0x80
    digits[:, -1] &= 0x7F
    return digits


@lru_cache(maxsize=4096)
def record_header(length: int) -> bytes:
    packed = struct.pack("<Q", length)
    return packed + struct.pack("<I", _mask(google_crc32c.value(packed)))


def _mask(crc: Any) -> Any:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
