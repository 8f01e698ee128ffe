"""Which values a terminal shows first, and lines of them that fit it.

A number is never cut. A value that is left out is counted, as in `+287 more`.
"""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple, TextIO

from tqdm.utils import disp_len, disp_trim

from asynclog.core.exact import Number
from asynclog.core.words import words_of
from asynclog.limits import MAX_NAMES
from asynclog.runtime import terminal

INDENT = "  "
_TRAINING = {"/", "train", "training", "total", "step", "batch"}
_ABOUT_A_LOSS = {"scale", "scaler", "weight", "coef", "max", "min", "rank", "std", "var", "count"}
_SHORTEST_VALUE = len(" a=1")
_SHORTEST_NAME = len("ab...yz")


class _Kind(IntEnum):
    LOSS = 0
    TRAINING_LOSS = 1  # train/loss, Loss/train
    OTHER_LOSS = 2  # val_loss, Loss/val, lm_loss
    PERHAPS_A_LOSS = 3  # loss_bbox, loss_ema
    OTHER = 4  # also loss_scale and loss_max
    TIMING = 5


@lru_cache(maxsize=MAX_NAMES)
def priority(name: str, globs: tuple[str, ...] | None) -> tuple[int, int]:
    """A key to sort by: the order of the user's globs, and within each the losses first."""
    places = (i for i, glob in enumerate(globs or ()) if name == glob or fnmatchcase(name, glob))
    return next(places, 0), _kind(name)


def _kind(name: str) -> _Kind:
    if name == "loss":
        return _Kind.LOSS
    if name.startswith("time/"):
        return _Kind.TIMING
    if "loss" not in name.lower():
        return _Kind.OTHER
    words = words_of(name)
    places = [i for i, word in enumerate(words) if word.endswith(("loss", "losses"))]
    if not places:
        return _Kind.OTHER
    before, after = words[: places[-1]], words[places[-1] + 1 :]
    if _ABOUT_A_LOSS.intersection(after):
        return _Kind.OTHER
    if _TRAINING.issuperset(before + after):
        return _Kind.TRAINING_LOSS
    return _Kind.OTHER_LOSS if not after or after[0] == "/" else _Kind.PERHAPS_A_LOSS


class Value(NamedTuple):
    name: str
    number: Number
    heading: str = ""  # such as "step 7: ". Neighbours on a line share theirs


class Layout:
    """For a stream as it is now. A terminal can be resized, so make one for each output."""

    def __init__(self, stream: TextIO | None, separator: str = " ") -> None:
        self.width = terminal.width(stream)
        self.most_values = self.width // _SHORTEST_VALUE + 1  # on a line
        self._stream = stream
        self._separator = separator

    def escape(self, text: str) -> str:
        """As it will be written, which is what must be measured."""
        return terminal.encodable(terminal.printable(text), self._stream)

    def join(self, values: Sequence[Value], total: int) -> str:
        """One line, however long, with these out of `total` values."""
        pieces = map(self._piece, values, [None, *values])
        return "".join(pieces) + self._more(total - len(values))

    def fit(self, values: Sequence[Value], total: int, room: int) -> str:
        """One line of `room` columns. The first value is always on it, shortened if need be."""
        values = values[: self.most_values]
        whole = self.join(values, total)
        if not values or columns(whole) <= room:
            return whole
        last, left = values[0], total - 1
        line = self._shortened(last, room - len(self._more(left)))
        for value in values[1:]:
            piece = self._piece(value, last)
            if columns(line + piece + self._more(left - 1)) <= room:
                line, last, left = line + piece, value, left - 1
            elif columns(value.name) < self.width // 2:  # a longer one would hide all after it
                break
        return line + self._more(left)

    def wrap(self, values: Iterable[Value]) -> list[str]:
        """All the values, with their names in full, on as many lines as that takes."""
        lines: list[str] = []
        last = None
        for value in values:
            if last and columns(longer := lines[-1] + self._piece(value, last)) <= self.width:
                lines[-1] = longer
            else:
                lines += self._folded(value)
            last = value
        return lines

    def fill(self, first: str, phrases: Iterable[str]) -> list[str]:
        """Lines that break only between phrases. One that is too long is left to the terminal."""
        lines = [self.escape(first)]
        for phrase in map(self.escape, phrases):
            if columns(longer := f"{lines[-1]} {phrase}") <= self.width:
                lines[-1] = longer
            else:
                lines.append(INDENT + phrase)
        return lines

    def _piece(self, value: Value, last: Value | None) -> str:
        """What a value adds to a line that ends with `last`."""
        pair = f"{self.escape(value.name)}={_digits(value.number)}"
        if last and last.heading == value.heading:
            return self._separator + pair
        return f"{' | ' if last else ''}{self.escape(value.heading)}{pair}"

    def _more(self, count: int) -> str:
        return f"{self._separator}+{count:,} more" if count else ""

    def _shortened(self, value: Value, room: int) -> str:
        if columns(whole := self._piece(value, None)) <= room:
            return whole
        heading, name = self.escape(value.heading), self.escape(value.name)
        ending = "=" + min(_digits(value.number), f"{value.number:.4g}", key=len)
        room = max(room - columns(heading + ending), _SHORTEST_NAME)
        if columns(name) > room:
            half = (room - len("...")) // 2
            name = f"{_start(name, half)}...{_start(name[::-1], half)[::-1]}"
        return heading + name + ending

    def _folded(self, value: Value) -> list[str]:
        text, ending = self.escape(value.heading + value.name), f"={_digits(value.number)}"
        lines = []
        while text.strip() and columns(text + ending) > self.width:
            lines.append(_start(text, self.width))
            text = INDENT + text[len(lines[-1]) :]
        return [*lines, text + ending]


def columns(text: str) -> int:
    return len(text) if text.isascii() else disp_len(text)


def _start(text: str, room: int) -> str:
    return disp_trim(text[:room], room)  # it measures again for each character that it drops


def _digits(number: Number) -> str:
    """Integers of up to 64 bits are counts, and stay exact."""
    return str(number) if isinstance(number, int) and abs(number) < 2**64 else f"{number:.4g}"
