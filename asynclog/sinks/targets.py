"""This module turns the targets that users pass to `AsyncLogger` into sinks."""

import os
from collections.abc import Callable, Iterator, Sequence

from asynclog.core.batch import Batch
from asynclog.core.exact import Number
from asynclog.core.media import is_wandb_object
from asynclog.sinks import paths
from asynclog.sinks.base import BuiltInSink, Sink, check_every
from asynclog.sinks.calls import run_to_end
from asynclog.sinks.jsonl import Jsonl
from asynclog.sinks.tensorboard import TensorBoard, is_summary_writer
from asynclog.sinks.tracker import Tracker, is_tracker
from asynclog.sinks.wandb import Wandb


class Callback(BuiltInSink):
    """This sink calls a function for each row."""

    _keeps_steps = True

    def __init__(self, function: Callable[[int, dict[str, Number]], object]) -> None:
        self._function = function

    def write(self, batch: Batch) -> Iterator[int]:
        for step, _, values in batch.rows():
            run_to_end(self._function(step, values))
            yield 1


def to_sinks(targets: Sequence[object]) -> list[Sink]:
    if not targets:
        return [TensorBoard()]
    return [_to_sink(target) for target in targets if target is not None]


def may_take_wandb_objects(sinks: Sequence[Sink], targets: Sequence[object]) -> bool:
    """A `None` target counts too, because `wandb.run` is None on all ranks but the first."""
    return any(target is None for target in targets) or any(
        isinstance(s, Wandb | Tracker) for s in sinks
    )


def _to_sink(target: object) -> Sink:
    if isinstance(target, str | os.PathLike):
        path = os.fspath(target)
        return Jsonl(path) if paths.is_jsonl_path(path) else TensorBoard(path)
    if is_summary_writer(target):
        return TensorBoard(target)
    if is_wandb_object(target) and hasattr(target, "define_metric"):
        return Wandb(target)
    if isinstance(target, type):
        raise TypeError(f"{target.__name__} is a class: pass {target.__name__}(), an instance")
    if isinstance(target, Sink) and not hasattr(target, "writable"):  # a file has `write` too
        check_every(getattr(target, "every", None))
        return target
    if callable(target):
        return Callback(target)
    if is_tracker(target):
        return Tracker(target)
    raise TypeError(
        f"cannot log to {target!r:.80}: a target is a directory, a .jsonl path, a SummaryWriter, "
        "a wandb run, a sink, a tracker, or a callable(step, values)"
    )
