"""How a row becomes a `run.log` call, in the training process and in the helper alike."""

from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from asynclog.core.batch import Batch, Row
from asynclog.core.exact import plain_total
from asynclog.sinks.escaping import escaper

AXIS = "global_step"

# `*` would make a glob in define_metric. The others are wandb's own keys, and our axis.
key_of = escaper(rf"\*|^(?=(?:_step|_timestamp|_runtime|_wandb|{AXIS})\Z)")

_sending = ContextVar("asynclog_wandb_row", default=False)
is_sending_our_row = _sending.get


def can_be_filled_in(axis: str) -> bool:
    """wandb's service takes dots for nesting there, and would add a nested 0 to every row."""
    return "." not in axis


def rows_of(batch: Batch) -> Iterator[Row]:
    """With an axis, each row has the counter's total, or wandb would fill in the newest."""
    for start, row in zip(batch._row_bounds[:-1], batch.rows(), strict=True):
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
