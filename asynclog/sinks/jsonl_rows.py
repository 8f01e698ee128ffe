"""Batches and media are converted to JSON Lines rows and back. docs/sinks.md has the format."""

import base64
import dataclasses
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from asynclog.core.axis import has_steps, on_axis
from asynclog.core.batch import Batch, Item
from asynclog.core.entries import run_bounds
from asynclog.core.exact import Number, plain_total, split_any, to_python
from asynclog.core.media import Config, Histogram, Image, Media, Text
from asynclog.core.names import ID_COUNT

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
    """Return False for an object that is meant for one sink, such as a `wandb.Table`."""
    return isinstance(item, Batch) or type(item.content) in _MEDIA_KEYS


def to_lines(item: Item, **extra: object) -> str:
    """Return rows from which `Decoder` rebuilds the same item, with each point's own time."""
    if isinstance(item, Media):
        key = _MEDIA_KEYS[type(item.content)]
        extra = {key: _media_as_json(item), **_axis_key(item.axis, item.total), **extra}
        return line(item.step, item.time, {}, **extra)
    steps, times = item.steps.tolist(), item.times.tolist()
    totals = [None] * len(item) if item.totals is None else item.totals.tolist()
    return "".join(
        line(steps[at], times[at], values, **_axis_key(item.axis, totals[at]), **extra)
        for at, values in _rows_of_calls(item)
    )


class Decoder:
    """A decoder turns rows into items. A name's id is its index in `names`, which it extends.

    A log may have more names than there are ids. Before the ids run out, the decoder starts a new
    list.
    """

    def __init__(self, names: list[str]) -> None:
        self._names = names
        self._ids = {name: index for index, name in enumerate(names[:])}

    def to_items(self, rows: Iterable[JsonRow]) -> Iterator[Item]:
        """Decode rows that are known to be valid. Consecutive rows of scalars make one batch."""
        for (only_scalars, axis), same_kind in groupby(rows, _kind_of):
            group = list(same_kind)
            is_one_batch = only_scalars and sum(len(row["values"]) for row in group) <= ID_COUNT
            for part in [group] if is_one_batch else ([row] for row in group):
                totals = np.array([row["axis"][axis] for row in part if axis], np.float64)
                if len(batch := self._to_batch(part)):
                    sizes = [len(row["values"]) for row in part if axis]
                    yield on_axis(batch, axis, totals.repeat(sizes)) if axis else batch
                for media in () if only_scalars else _to_media(part[0]):
                    yield on_axis(media, axis, totals) if axis and has_steps(media) else media

    def _to_batch(self, rows: list[JsonRow]) -> Batch:
        sizes = [len(row["values"]) for row in rows]
        if len(self._names) + sum(sizes) > ID_COUNT:
            self._names, self._ids = [], {}
        ids = [self._id_of(name) for row in rows for name in row["values"]]
        numbers = [split_any(number) for row in rows for number in row["values"].values()]
        values, rests = np.array(numbers, np.float64).reshape(-1, 2).T.copy()
        steps = np.array([row["step"] for row in rows], np.int64).repeat(sizes)
        times = np.array([row["time"] for row in rows], np.float64).repeat(sizes)
        return Batch(self._names, np.array(ids, np.uint16), steps, times, values, rests)

    def _id_of(self, name: str) -> int:
        if name not in self._ids:
            self._ids[name] = len(self._names)
            self._names.append(name)
        return self._ids[name]


def _axis_key(axis: str | None, total: float | None) -> dict[str, Any]:
    return {} if total is None else {"axis": {axis: plain_total(total)}}


def _kind_of(row: JsonRow) -> tuple[bool, str | None]:
    """Return whether the row has only scalars, and its axis."""
    return row.keys().isdisjoint(_MEDIA_KEYS.values()), next(iter(row.get("axis", ())), None)


def _rows_of_calls(batch: Batch) -> Iterator[tuple[int, dict[str, Number]]]:
    """Group points by step and time. Yield each group's first index, and its values."""
    names = list(map(batch.names.__getitem__, batch.ids.tolist()))
    numbers = to_python(batch.values, batch.remainders)
    for start, end in pairwise(run_bounds(batch.steps, batch.times).tolist()):
        values = dict(zip(names[start:end], numbers[start:end], strict=True))
        if len(values) == end - start:
            yield start, values
        else:  # a name repeats, as the drop-in writer allows
            yield from ((at, {names[at]: numbers[at]}) for at in range(start, end))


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
