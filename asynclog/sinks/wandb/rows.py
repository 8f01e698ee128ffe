"""How a row becomes a `run.log` call, in the training process and in the helper alike."""

from collections.abc import Mapping
from typing import Any

from asynclog.sinks.escaping import escaper

AXIS = "global_step"

# `*` would make a glob in define_metric. The others are wandb's own keys, and our axis.
key_of = escaper(rf"\*|^(?=(?:_step|_timestamp|_runtime|_wandb|{AXIS})\Z)")


def log_row(run: Any, step: int, when: float, values: Mapping[str, object], native: bool) -> None:
    row = {key_of(name): value for name, value in values.items()}
    row["_timestamp"] = when
    if native:
        run.log(row, step=step)  # stays open, so that further values and corrections join it
    else:
        row[AXIS] = step
        run.log(row)


def wait_for_wandb(run: Any) -> int:
    """wandb's service answers this only after all that this process has sent."""
    return int(run.step)
