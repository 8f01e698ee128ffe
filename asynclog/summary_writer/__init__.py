"""This is torch's `SummaryWriter`, without the waits.

A call that we can make without waiting, and that torch is sure to accept, is queued: a scalar takes
the logger's fast path, and other tensors become `drafts`. Every other call is torch's own, and so
gives torch's data or torch's error. Its events join the same queue, which keeps them in order.
"""

import copy
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling
from torch.utils import tensorboard

from asynclog.capture.media import Draft
from asynclog.capture.torch_compile import uncompiled
from asynclog.errors import AsyncLogError
from asynclog.limits import MAX_NAME_LENGTH, MAX_NAMES, MAX_STEP
from asynclog.outbox import SinkStats
from asynclog.summary_writer import drafts
from asynclog.summary_writer.events import EventQueue, QueuedEventWriter, new_event, tag_text

_Stock = tensorboard.SummaryWriter
_PLAIN_VALUES = frozenset(
    {torch.Tensor, torch.nn.Parameter, float, int, bool, np.float64, np.float32, np.int64}
)


class BadArgumentError(TypeError, ValueError, AssertionError, NotImplementedError):
    """Code that expects the logger's errors catches this, and so does code that expects torch's."""

    def __reduce__(self) -> tuple[type[ValueError], tuple[object, ...]]:
        return ValueError, self.args  # pickles hold public names only


class SummaryWriter(tensorboard.SummaryWriter):
    """A drop-in for `torch.utils.tensorboard.SummaryWriter`.

    `add_scalar`, `add_scalars`, `add_histogram`, `add_image` and `add_images` take CUDA tensors
    without waiting. As with torch, each call makes its own point: nothing is averaged.
    """

    __module__ = "asynclog"  # for pickles

    # None while closed. The helpers are functions, so that a subclass may use any other name.
    _event_queue: EventQueue | None = None

    def __init__(
        self,
        log_dir: Any = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: int = 120,
        filename_suffix: str = "",
    ) -> None:
        super().__init__(log_dir, comment, purge_step, max_queue, flush_secs, filename_suffix)

    def add_scalar(
        self,
        tag: str,
        scalar_value: Any,
        global_step: Any = None,
        walltime: float | None = None,
        new_style: bool = False,
        double_precision: bool = False,
    ) -> None:
        if is_dynamo_compiling():  # as `@uncompiled`, without the cost of its wrapper
            return torch.compiler.disable(SummaryWriter.add_scalar)(
                self, tag, scalar_value, global_step, walltime, new_style, double_precision
            )
        queue = self._event_queue
        step = global_step if type(global_step) is int else _to_step(self, global_step)
        if (
            queue is not None
            and type(scalar_value) in _PLAIN_VALUES
            and type(tag) is str
            and (tag in queue.scalar_tags or _admit(queue, tag))
            and 0 <= step <= MAX_STEP
            and (walltime is None or type(walltime) is float)
            and not new_style
        ):
            try:
                return queue.record(scalar_value, step, tag, 1, 0, walltime)
            except (TypeError, ValueError, AsyncLogError):
                pass  # torch takes some things that the logger does not, and the rest raise below
        style: dict[str, Any] = {"new_style": new_style, "double_precision": double_precision}
        draft = partial(drafts.scalar, **style)
        if not _defer(self, "add_scalar", draft, tag, scalar_value, step, walltime):
            add = partial(super().add_scalar, tag, scalar_value, global_step, walltime, **style)
            _call_torch(add, tag, scalar_value, _size)
        return None

    @uncompiled
    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        step, when = _to_step(self, global_step), time.time() if walltime is None else walltime
        for tag, value in tag_scalar_dict.items():
            run = _run_for(self, main_tag, tag)
            if not _defer(self, "add_scalars", drafts.scalar, main_tag, value, step, when, run):
                add = partial(super().add_scalars, main_tag, {tag: value}, global_step, when)
                _call_torch(add, f"{main_tag}/{tag}", value, _size)

    @uncompiled
    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: Any = None,
        bins: Any = "tensorflow",
        walltime: float | None = None,
        max_bins: int | None = None,
    ) -> None:
        edges = self.default_bins if isinstance(bins, str) and bins == "tensorflow" else bins
        draft = partial(drafts.histogram, bins=edges, max_bins=max_bins)
        if not _defer(self, "add_histogram", draft, tag, values, global_step, walltime):
            values = drafts.widen(values)
            add = partial(super().add_histogram, tag, values, global_step, bins, walltime, max_bins)
            _call_torch(add, tag, values, _shape)

    @uncompiled
    def add_image(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        dataformats: str = "CHW",
    ) -> None:
        _add_image(self, "add_image", tag, img_tensor, global_step, walltime, dataformats)

    @uncompiled
    def add_images(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        dataformats: str = "NCHW",
    ) -> None:
        _add_image(self, "add_images", tag, img_tensor, global_step, walltime, dataformats)

    @uncompiled
    def flush(self) -> None:
        if self._event_queue is not None:
            self._event_queue.pipeline.flush()
        file_writers: dict[str, Any] = self.all_writers or {}
        for file_writer in list(file_writers.values()):
            if not isinstance(file_writer.event_writer, QueuedEventWriter):  # the user put it there
                file_writer.flush()

    @uncompiled
    def close(self) -> None:
        if (queue := self._event_queue) is not None:
            queue.close()
            if queue.is_orphaned:
                return
        self._event_queue = None
        super().close()

    def stats(self) -> dict[str, SinkStats]:
        """Return the same as `AsyncLogger.stats`, while the writer is open."""
        return {} if self._event_queue is None else self._event_queue.pipeline.stats()

    def __getstate__(self) -> dict[str, Any]:
        """A pickle is of a closed writer, which opens a file of its own when it is written to."""
        state = {name: value for name, value in vars(self).items() if name != "_event_queue"}
        return state | dict.fromkeys(("file_writer", "all_writers"))

    def __copy__(self) -> Self:
        """As with torch, the copy writes to the same files."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy of a model that holds an open writer goes on writing to that one."""
        if self._event_queue is not None:
            return self
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    @uncompiled
    def _get_file_writer(self) -> Any:
        """Each of torch's methods starts here, and so opens a closed writer again."""
        closed = self.all_writers is None or self.file_writer is None
        file_writer = super()._get_file_writer()
        if closed:
            self._event_queue = EventQueue(file_writer)
        return file_writer


def _defer(
    writer: SummaryWriter,
    method: str,
    make_draft: Callable[[str, Any], Draft | None],
    tag: Any,
    value: Any,
    step: Any,
    walltime: Any,
    file_writer: Any = None,
) -> bool:
    """Queue the value without waiting for it. Return False if the call is left to torch."""
    events = (file_writer or writer._get_file_writer()).event_writer
    if not isinstance(events, QueuedEventWriter) or not _may_bypass(events.queue, method):
        return False
    event = new_event(_to_step(writer, step), walltime)
    draft = make_draft(tag_text(tag), value)
    return draft is not None and events.add_draft(event, draft, tag)


def _add_image(
    writer: SummaryWriter, method: str, tag: Any, image: Any, step: Any, when: Any, axes: Any
) -> None:
    if not _defer(writer, method, partial(drafts.image, axes=axes), tag, image, step, when):
        add = getattr(super(SummaryWriter, writer), method)
        _call_torch(partial(add, tag, image, step, when, axes), tag, image, _shape)


def _run_for(writer: SummaryWriter, main_tag: str, tag: str) -> Any:
    """Return the file writer for one curve of `add_scalars`, named and kept as torch does it."""
    directory = writer._get_file_writer().get_logdir()
    directory += "/" + main_tag.replace("/", "_") + "_" + tag
    runs: Any = writer.all_writers
    if directory not in runs:
        options = writer.max_queue, writer.flush_secs, writer.filename_suffix
        run = tensorboard.FileWriter(directory, *options)
        if writer._event_queue is not None:
            writer._event_queue.adopt(run)
        runs.setdefault(directory, run)
    return runs[directory]


def _admit(queue: EventQueue, tag: str) -> bool:
    """Tell whether a new tag may take the fast path, which limits tags where torch does not."""
    fits = 0 < len(tag_text(tag)) <= MAX_NAME_LENGTH and len(queue.scalar_tags) < MAX_NAMES
    if fits and _may_bypass(queue, "add_scalar"):
        queue.scalar_tags.add(tag)
    return tag in queue.scalar_tags


def _may_bypass(queue: EventQueue, method: str) -> bool:
    """Return False if a library has patched torch's writer to see what is logged."""
    file_writer = tensorboard.FileWriter
    for function in (getattr(_Stock, method), file_writer.add_summary, file_writer.add_event):
        # Not `__module__`, which functools.wraps copies to a patch.
        if getattr(function, "__globals__", {}).get("__name__") != _Stock.__module__:
            queue.pipeline.diagnostics.warn_once(
                "patched",
                "a library has patched torch's SummaryWriter to see what is logged, as "
                "mlflow.autolog() and ClearML do. So that it misses nothing, each call waits for "
                "the device, as torch's does: use AsyncLogger with a sink for that library instead",
            )
            return False
    return True


def _to_step(writer: SummaryWriter, step: Any) -> int:
    if isinstance(step, torch.Tensor) and not step.is_cpu and writer._event_queue is not None:
        writer._event_queue.pipeline.diagnostics.warn_once(
            "step on a device",
            f"global_step is on {step.device}, so each call waits for the device to read it: "
            "count steps in a Python int",
        )
    return 0 if step is None else int(step)


def _call_torch(
    add: Callable[[], None], tag: Any, value: Any, describe: Callable[[Any], str]
) -> None:
    """torch's errors do not say which tag they are about, so add that."""
    try:
        add()
    except (AssertionError, NotImplementedError) as error:
        is_array = isinstance(value, torch.Tensor | np.ndarray)
        found = f"has {describe(value)}" if is_array else f"is of type {type(value).__name__}"
        raise BadArgumentError(f"{tag!r} {found}: {' '.join(str(error).split())}") from error


def _size(array: Any) -> str:
    return f"{np.prod(array.shape, dtype=int)} elements"


def _shape(array: Any) -> str:
    return f"shape {tuple(array.shape)}"
