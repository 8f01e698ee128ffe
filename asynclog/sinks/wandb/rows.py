"""Turns a row into a `run.log` call, in the training process and in the helper alike."""

import hashlib
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from asynclog.core.batch import Batch, Row
from asynclog.core.exact import plain_total
from asynclog.sinks.escaping import escaper
from asynclog.sinks.wandb import hooks

AXIS = "global_step"

# `*` would make a glob in define_metric. The others are wandb's own keys, and our axis.
key_of = escaper(rf"\*|^(?=(?:_step|_timestamp|_runtime|_wandb|{AXIS})\Z)")

# wandb names a media file after its key, and not every key can be a file's name.
_PART_BYTES = 200  # of 255: wandb adds the step, a hash and an extension
_KEY_BYTES = 500  # some systems limit a whole path to 1,024
_FORBIDDEN = re.compile(r'[\x00-\x1f\\:*?"<>|]' if os.name == "nt" else r"\x00")

_sending = ContextVar("asynclog_wandb_row", default=False)
is_sending_our_row = _sending.get


def can_be_filled_in(axis: str) -> bool:
    """wandb reads a dot in an axis as nesting, and would add a nested 0 to every row."""
    return "." not in axis


def rows_of(batch: Batch) -> Iterator[Row]:
    """With an axis, each row has the counter's total, or wandb would fill in the newest."""
    for start, row in zip(batch.row_bounds[:-1], batch.rows(), strict=True):
        if batch.axis is not None and batch.totals is not None:
            row.values.setdefault(batch.axis, plain_total(batch.totals.item(start)))
        yield row


def log_row(
    run: Any, step: int, when: float, values: Mapping[str, object], axes: tuple[str, ...]
) -> None:
    """`axes` are the keys for the step. With none, it is wandb's own step."""
    row: dict[str, object] = dict.fromkeys(axes, step)
    row |= {key_of(name): value for name, value in values.items()}
    if axes and AXIS in values and values[AXIS] == step:  # scripts often log the step too
        del row[key_of(AXIS)]
    row["_timestamp"] = when
    token = _sending.set(True)
    try:
        # With `step=`, the row stays open, so that further values and corrections join it.
        run.log(row, step=None if axes else step)
    finally:
        _sending.reset(token)


@contextmanager
def safe_file_names() -> Iterator[None]:
    """Wrap a `run.log` of media, so that its file gets a valid name. The row keeps its key."""
    thread = threading.get_ident()

    def name_file(call_next: Callable[..., object], key: object, *rest: object) -> object:
        return call_next(_stem_for(str(key)) if threading.get_ident() == thread else key, *rest)

    undo = hooks.intercept_file_names(name_file)
    try:
        yield
    finally:
        undo()


def _stem_for(key: str) -> str:
    encoded = key.encode()
    parts = encoded.split(b"/")  # each becomes a directory, which must lie within the run's
    is_path = all(part not in (b"", b".", b"..") and len(part) <= _PART_BYTES for part in parts)
    if is_path and len(encoded) <= _KEY_BYTES and not _FORBIDDEN.search(key):
        return key
    start = re.sub(r"\W", "_", key[:40])
    return f"{start}-{hashlib.sha256(encoded).hexdigest()[:16]}"
