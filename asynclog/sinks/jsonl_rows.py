"""This module converts items to JSON Lines rows and back. docs/sinks.md has the format.

The reader also accepts other writers' flat rows, and files that were cut off, joined, or saved
again on Windows.
"""

import base64
import dataclasses
import io
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate, groupby, pairwise
from typing import Any

import numpy as np

from asynclog.core.batch import Batch, Item, has_steps, on_axis
from asynclog.core.entries import run_bounds
from asynclog.core.exact import Number, plain_total, split_any, to_python
from asynclog.core.media import Config, Histogram, Image, Media, Text
from asynclog.core.names import ID_COUNT
from asynclog.limits import LAST_TIME, MAX_DAMAGE_BYTES, MAX_ROW_BYTES
from asynclog.runtime.diagnostics import warn
from asynclog.runtime.terminal import listed, printable

JsonRow = Mapping[str, Any]

# A reader adds this key to a row. A point corrects only an earlier one with the same number there,
# and none if the number is 0, which stands for other writers. A logger's JSON Lines all count as 1.
RUN = "asynclog.run"

_encode = json.JSONEncoder(allow_nan=False).encode
_MEDIA_KEYS = {Config: "config", Text: "text", Histogram: "histogram", Image: "image"}

_ROW_START = '{"step":'
_JOINT = re.compile(r'(?=\{"step": \d+, "time": [^,]+, "values": )')
NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_ONE_WORD = re.compile(r"[\w.+\\-]*")  # what a cut leaves of a number, a `true` or an escape
_UNDECODED = re.compile(r"\\x[0-9a-f]{2}")
_PADDING = "\ufeff\0 \t\r\n"  # a power cut can leave zeros
_EXTRA = "Extra data"
_TORN = object()  # in place of a row

_STEP_KEYS = ("step", "global_step", "_step")  # of a flat row, in the order of preference
_TIME_KEYS = ("time", "timestamp", "_timestamp")
_FIRST_TIME = 1e8  # in 1973. A smaller "time" is a duration, and so a metric
_ROWS_SEARCHED = 1000  # for a first step, so that a data set is not read to its end

_decode = json.JSONDecoder().raw_decode  # `json.loads` takes half as long again for a short row


def line(step: int, when: float, values: dict[str, Number], **extra: object) -> str:
    row = {"step": step, "time": when, "values": values, **extra}
    try:
        return _encode(row) + "\n"
    except (ValueError, TypeError):
        return _encode(as_json(row)) + "\n"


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
    return {media.name: as_json(dataclasses.asdict(content))}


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


def as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: as_json(inner) for key, inner in value.items()}
    if isinstance(value, list | np.ndarray):
        return list(map(as_json, value if isinstance(value, list) else value.tolist()))
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def read_rows(
    path: str | os.PathLike[str],
    check: Callable[[dict[str, Any]], None] = lambda row: None,
    note_torn: Callable[[int], None] = lambda number: None,
) -> Iterator[dict[str, Any]]:
    """Yield each whole row, with an integer for its step and numbers for its values.

    `check` may raise ValueError, which gets the line's number. `note_torn` is given that number.
    """
    number, found_step, is_ours = 1, False, False
    stepless, first_stepless = 0, 0  # the count of flat rows with no step, and the first one's line
    their_keys: dict[str, Any] = {}
    try:
        for line in _lines(os.path.expanduser(path)):
            for row in _rows(line):
                if row is _TORN:
                    note_torn(number)
                    continue
                if type(row) is not dict:
                    raise ValueError(f"it is {row!r:.60}, which is not an object")
                if is_ours or (type(row.get("values")) is dict and "step" in row):
                    is_ours = is_ours or not found_step  # the first row binds the others
                elif "step" in (converted := _from_flat(row)):
                    row = converted
                elif "config" in converted:
                    yield converted | {"step": 0, "values": {}}
                    continue
                else:
                    stepless, first_stepless = stepless + 1, first_stepless or number
                    their_keys |= {} if found_step else dict.fromkeys(row)
                    continue
                found_step = True
                _check_row(row)
                check(row)
                yield row
            if stepless >= _ROWS_SEARCHED and not found_step:
                break
            number += 1
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{os.fspath(path)}, line {number}: {error}") from None
    if stepless:
        lack = 'no "step", "global_step" or "_step"'
        if not found_step:
            raise ValueError(f"{os.fspath(path)} has {lack}: its keys are {listed(their_keys)}")
        warn(
            f"{printable(os.fspath(path))} has {lack} in {stepless:,} of its rows, first on line "
            f"{first_stepless}: they were not read"
        )


def _from_flat(flat: dict[str, Any]) -> dict[str, Any]:
    """Make a row of ours from one such as `{"step": 3, "loss": 0.5}`. It may lack a step."""
    row: dict[str, Any] = {RUN: 0}
    if type(flat.get("config")) is dict:
        row["config"] = flat.pop("config")
    if not (key := next((key for key in _STEP_KEYS if flat.get(key) is not None), None)):
        return row
    row["step"] = flat.pop(key)
    for key in _TIME_KEYS:
        if type(flat.get(key)) in (float, int) and _FIRST_TIME <= flat[key] < LAST_TIME:
            row.setdefault("time", flat.pop(key))
    row["values"] = {
        name: value
        for name, value in Config(flat).flat().items()
        if type(value) in (float, int) or (type(value) is str and value in NON_FINITE)
    }
    return row


def is_restart(row: dict[str, Any]) -> bool:
    return bool(row.get("resume") == 1)  # pandas writes `true` back as 1.0


def first_discarded_steps(restarts: list[int]) -> list[float]:
    """Return the first discarded step of the rows before each restart, and after the last."""
    return list(accumulate(reversed(restarts), min, initial=math.inf))[::-1]


def _lines(path: str) -> Iterator[str]:
    """An undecodable byte becomes an escape that JSON forbids, so the parser reports its line."""
    with (
        open(path, "rb") as file,
        # Three bytes hold a byte-order mark. In four, a power cut's zeros would pass for UTF-32.
        io.TextIOWrapper(file, json.detect_encoding(file.peek()[:3]), "backslashreplace") as text,
    ):
        while line := text.readline(MAX_DAMAGE_BYTES):
            if len(line) == MAX_DAMAGE_BYTES and line[-1] != "\n":
                line += _rest_of_long_line(line, text)
            yield line.strip(_PADDING)


def _rest_of_long_line(start: str, text: io.TextIOWrapper) -> str:
    """Measure the line before reading it, so that a refusal takes little memory."""
    if not start.lstrip(_PADDING).startswith(_ROW_START) or start[-1] == "\0":
        raise ValueError(f"it is no row, and is over the limit of {MAX_DAMAGE_BYTES >> 20} MiB")
    position, size = text.tell(), len(start)
    while (part := text.readline(2**20)) and part[-1] != "\n":
        if (size := size + len(part)) > MAX_ROW_BYTES:
            raise ValueError(f"it is over the limit of {MAX_ROW_BYTES >> 30} GiB for a row")
    text.seek(position)
    return text.readline()


def _rows(line: str) -> Iterable[Any]:
    """Parse the rows of a line. Joining files puts a row right behind a last line with no end."""
    if not line:
        return []
    try:
        row, end = _decode(line)
        if end < len(line):
            raise json.JSONDecodeError(_EXTRA, line, end)
    except json.JSONDecodeError as error:
        if _JOINT.search(line, 1):
            return (row for part in _JOINT.split(line) for row in _rows(part.rstrip(_PADDING)))
        if _is_torn(line, error):
            return [_TORN]
        if byte := _UNDECODED.match(line, error.pos):
            raise ValueError(f"it is not valid text (the byte {byte[0]}): use UTF-8") from None
        raise ValueError(f"it is not JSON ({error.msg}, at column {error.colno})") from None
    return [row]


def _is_torn(line: str, error: json.JSONDecodeError) -> bool:
    """A torn line opens an object, and is valid up to its last word or unfinished string."""
    if not '{"'.startswith(line[:2]) or error.msg == _EXTRA:
        return False
    return error.msg.startswith("Unterminated string") or bool(_ONE_WORD.fullmatch(line, error.pos))


def _check_row(row: dict[str, Any]) -> None:
    if type(values := row.get("values")) is not dict:
        raise ValueError('it has no object of "values", as the first row has')
    if type(step := row.get("step")) is not int:
        if type(step) is not float or not step.is_integer():
            raise ValueError(f"the step is {step!r}, which is not an integer")
        row["step"] = int(step)  # pandas may write it back as a float
    for name, value in values.items():
        if type(value) is not float and type(value) is not int:
            if type(value) is not str or value not in NON_FINITE:
                raise ValueError(f"{name!r} is {value!r:.60}, which is not a number")
            values[name] = NON_FINITE[value]
