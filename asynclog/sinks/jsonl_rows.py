"""Batches and media as rows of JSON Lines, and back. docs/sinks.md describes the format."""

import base64
import dataclasses
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from asynclog.core.batch import Batch, Item
from asynclog.core.entries import run_starts
from asynclog.core.exact import Number, split, to_python
from asynclog.core.media import Config, Histogram, Image, Media, Text

JsonRow = Mapping[str, Any]

_encode = json.JSONEncoder(allow_nan=False).encode
_MEDIA_KEYS = {Config: "config", Text: "text", Histogram: "histogram", Image: "image"}


def line(step: int, when: float, values: dict[str, Number], **extra: object) -> str:
    row = {"step": step, "time": when, "values": values, **extra}
    try:
        return _encode(row) + "\n"
    except (ValueError, TypeError):
        return _encode(_as_json(row)) + "\n"


def can_encode(item: Item) -> bool:
    """Not an object that is meant for one sink, such as a `wandb.Table`."""
    return isinstance(item, Batch) or type(item.content) in _MEDIA_KEYS


def to_lines(item: Item, **extra: object) -> str:
    """Rows from which `Decoder` makes the same item again, with each point's own time."""
    if isinstance(item, Media):
        key = _MEDIA_KEYS[type(item.content)]
        return line(item.step, item.time, {}, **{key: _media_as_json(item)}, **extra)
    return "".join(line(step, at, values, **extra) for step, at, values in _rows_of_calls(item))


class Decoder:
    """Gives each name its index in `names`, to which it appends those that are new."""

    def __init__(self, names: list[str]) -> None:
        self._names = names
        self._ids = {name: index for index, name in enumerate(names[:])}

    def to_items(self, rows: Iterable[JsonRow]) -> Iterator[Item]:
        """Of rows that are known to be valid. Neighbouring scalars make one batch."""
        for only_scalars, run in groupby(rows, frozenset(_MEDIA_KEYS.values()).isdisjoint):
            for part in [list(run)] if only_scalars else ([row] for row in run):
                if len(batch := self._to_batch(part)):
                    yield batch
                if not only_scalars:
                    yield from _to_media(part[0])

    def _to_batch(self, rows: list[JsonRow]) -> Batch:
        sizes = [len(row["values"]) for row in rows]
        ids = [self._id_of(name) for row in rows for name in row["values"]]
        numbers = [
            split(number) if type(number) is int else (float(number), math.nan)
            for row in rows
            for number in row["values"].values()
        ]
        values, rests = np.array(numbers, np.float64).reshape(-1, 2).T.copy()
        steps = np.array([row["step"] for row in rows], np.int64).repeat(sizes)
        times = np.array([row["time"] for row in rows], np.float64).repeat(sizes)
        return Batch(self._names, np.array(ids, np.uint16), steps, times, values, rests)

    def _id_of(self, name: str) -> int:
        if name not in self._ids:
            self._ids[name] = len(self._names)
            self._names.append(name)
        return self._ids[name]


def _rows_of_calls(batch: Batch) -> Iterator[tuple[int, float, dict[str, Number]]]:
    names = list(map(batch.names.__getitem__, batch.ids.tolist()))
    numbers = to_python(batch.values, batch._rests)
    starts = run_starts(batch.steps, batch.times)
    spans = pairwise([*starts.tolist(), len(batch)])
    for (start, end), step, when in zip(
        spans, batch.steps[starts].tolist(), batch.times[starts].tolist(), strict=True
    ):
        values = dict(zip(names[start:end], numbers[start:end], strict=True))
        if len(values) == end - start:
            yield step, when, values
        else:  # a name repeats, as the drop-in writer allows
            yield from ((step, when, {names[at]: numbers[at]}) for at in range(start, end))


def _media_as_json(media: Media) -> dict[str, Any]:
    content = media.content
    if isinstance(content, Config):
        return content.values
    if isinstance(content, Text):
        return {media.name: content.text}
    if isinstance(content, Image):
        pixels = base64.b64encode(content.pixels.tobytes()).decode()
        return {media.name: {"shape": content.pixels.shape, "pixels": pixels}}
    assert isinstance(content, Histogram)
    return {media.name: _as_json(dataclasses.asdict(content))}


def _to_media(row: JsonRow) -> Iterator[Media]:
    step, when = row["step"], row["time"]
    if "config" in row:
        yield Media("config", step, when, Config(row["config"]), 0)
    for name, text in row.get("text", {}).items():
        yield Media(name, step, when, Text(text), len(text))
    for name, fields in row.get("histogram", {}).items():
        edges, counts = np.array(fields["edges"], np.float64), np.array(fields["counts"], np.int64)
        low, high, total, squares = (float(fields[k]) for k in ("min", "max", "sum", "sum_squares"))
        histogram = Histogram(edges, counts, low, high, total, squares, fields["finite"])
        yield Media(name, step, when, histogram, edges.nbytes + counts.nbytes)
    for name, fields in row.get("image", {}).items():
        pixels = np.frombuffer(bytearray(base64.b64decode(fields["pixels"])), np.uint8)
        yield Media(name, step, when, Image(pixels.reshape(fields["shape"])), pixels.nbytes)


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_json(inner) for key, inner in value.items()}
    if isinstance(value, list | np.ndarray):
        return list(map(_as_json, value if isinstance(value, list) else value.tolist()))
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value
