"""Decodes the events that hold a few scalars and nothing else, faster than protobuf."""

import re
import struct
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, groupby
from typing import Any, NamedTuple

_VALUE = (
    rb"\n[\0-\x7f]\n.([ -\xff]*)"  # the tag, if it is short and has no control character
    rb"(?:\x15|B\x08\x08\x01\x2a\x04(?=.{4}J))(.{4})"  # the float, for `new_style` in a tensor,
    rb"(?:J\x0b\n\t\n\x07scalars)?"  # and then the plugin's name
)
_FEW_SCALARS = re.compile(
    rb"\x09(.{8})(?:\x10([\x80-\xff]{0,8}[\0-\x7f]))?"  # the time, and the step unless it is 0
    rb"\x2a(?P<padding>[\x80-\xff]\x80\x80)?[\0-\x7f]((?:%b)+)" % _VALUE,  # under 128 bytes
    re.DOTALL,
)
_POINT = re.compile(rb"(\0)?" + _VALUE, re.DOTALL)  # in summaries that are joined by a zero


class Scalars(NamedTuple):
    """Holds consecutive events that have only scalars, as columns."""

    steps: list[int]
    times: Sequence[float]
    events: list[int]  # for each point, the index of its step and its time
    names: list[str]
    values: Sequence[float]
    is_from_logger: bool


def gather_scalars(events: list[bytes]) -> Iterator[Scalars | bytes]:
    """Decode each stretch of events with a few scalars. Yield the other events as they are."""
    at, found = 0, map(_FEW_SCALARS.fullmatch, events)
    for is_padded, group in groupby(found, lambda match: match and bool(match["padding"])):
        matches: list[Any] = list(group)
        if is_padded is None:
            yield from events[at : at + len(matches)]
        else:
            times, steps, _, summaries, *_ = zip(*map(re.Match.groups, matches), strict=True)
            joints, tags, values = zip(*_POINT.findall(b"\0".join(summaries)), strict=True)
            yield Scalars(
                list(map(_to_step, steps)),
                struct.unpack(f"<{len(times)}d", b"".join(times)),
                list(accumulate(map(len, joints))),
                [tag.decode("utf-8", "backslashreplace") for tag in tags],
                struct.unpack(f"<{len(values)}f", b"".join(values)),
                bool(is_padded),
            )
        at += len(matches)


@lru_cache(maxsize=16)
def _to_step(varint: bytes | None) -> int:
    step = 0
    for digit in reversed((varint or b"").rstrip(b"\x80\0")):
        step = step << 7 | digit & 0x7F
    return step
