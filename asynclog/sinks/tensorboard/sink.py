"""Writes event files: in a local directory, one write for each batch, readable at once."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import filterfalse
from typing import Any

import numpy as np

from asynclog.core.batch import Batch, Item
from asynclog.core.entries import Indices, run_bounds
from asynclog.core.exact import MAX_X_VALUE
from asynclog.core.media import Config, Media
from asynclog.core.pickling import pickled_by_arguments
from asynclog.errors import Gone
from asynclog.sinks import paths
from asynclog.sinks.base import (
    SECOND_RUN_FIX,
    BuiltInSink,
    Layers,
    Only,
    ReplayContext,
    SinkContext,
    WarnOnce,
    check_axis,
    check_every,
    check_layers,
    check_only,
)
from asynclog.sinks.binding import current_binding
from asynclog.sinks.guard import _lock_of, guarded
from asynclog.sinks.paths import without_passwords
from asynclog.sinks.tensorboard import hparams, records
from asynclog.sinks.tensorboard.files import EventFiles, RemoteFiles, absolute, is_remote
from asynclog.sinks.tensorboard.given import GivenWriter, directory_of
from asynclog.sinks.tensorboard.records import ConfigTag


class AxisCheck:
    """Warns once if two steps have the same x value, which in TensorBoard is a whole number."""

    def __init__(self, warn_once: WarnOnce) -> None:
        self._warn_once = warn_once
        self._slots: dict[str, int] = {}  # by name, as its id may differ between batches
        self._steps = self._xs = np.empty(0, np.int64)  # by slot: of the name's last point
        self._has_warned = False

    def note(self, batch: Batch) -> None:
        if batch.axis is not None and not self._has_warned and (tie := self._find_tie(batch)):
            self._has_warned, (name, x) = True, tie
            fix = "count at least 1 at each step, with the step that log() has"
            self._warn_once(
                ("axis tie", batch.axis),
                f"{name!r} has several steps at which {batch.axis!r} is {x:,}, and TensorBoard "
                f"shows only the last: {'count in larger units' if x == MAX_X_VALUE else fix}",
            )

    def _find_tie(self, batch: Batch) -> tuple[str, int] | None:
        """Return a name that has two steps at one x value, and that value."""
        order = batch.ids.argsort(kind="stable")
        ids, steps, xs = batch.ids[order], batch.steps[order], batch.x_values[order]
        bounds = run_bounds(ids)
        firsts, lasts = bounds[:-1], bounds[1:] - 1
        slots = self._slots_of(list(map(batch.names.__getitem__, ids[firsts].tolist())))
        before = np.arange(-1, len(ids) - 1)
        steps_before, xs_before = steps[before], xs[before]
        steps_before[firsts], xs_before[firsts] = self._steps[slots], self._xs[slots]
        self._steps[slots], self._xs[slots] = steps[lasts], xs[lasts]
        (ties,) = ((xs == xs_before) & (steps != steps_before)).nonzero()
        return (batch.names[ids[ties[0]]], xs.item(ties[0])) if len(ties) else None

    def _slots_of(self, names: list[str]) -> Indices:
        for name in filterfalse(self._slots.__contains__, names):
            self._slots[name] = len(self._slots)
        if missing := len(self._slots) - len(self._steps):
            unknown = np.full(missing, -1)
            self._steps, self._xs = np.append(self._steps, unknown), np.append(self._xs, unknown)
        return np.fromiter(map(self._slots.__getitem__, names), np.intp)


@guarded
@pickled_by_arguments
class TensorBoard(BuiltInSink):
    """`target` is a directory (local, or a URL for fsspec) or a `SummaryWriter`, which stays open.

    By default it is a new directory under `runs/`. Scalars are stored as float32. With an `axis`,
    that counter's total takes the place of the step. Of a watch that is longer than 1,000 steps it
    gets only the layers' peaks, unless `layers` is "all".
    """

    layers: Layers | None = None
    axis: str | None
    _default_layers = "peaks"
    _config_tag: ConfigTag  # set by `open`
    _axis_check: AxisCheck  # likewise

    def __init__(
        self,
        target: Any = None,
        *,
        every: int | None = None,
        only: Only = None,
        layers: Layers | None = None,
        axis: str | None = None,
    ) -> None:
        self.every = check_every(every)
        if layers is not None:  # else a subclass's own attribute holds
            self.layers = check_layers(layers)
        self.axis = check_axis(axis)
        self._only_globs = check_only(only)
        self._encoder = records.ScalarEncoder()
        self._output: EventFiles | RemoteFiles | GivenWriter | None = None
        self._settings: dict[str, Any] = {}  # those that the HParams tab has yet to get
        self._opened_at: str | None = None  # `directory`, absolute
        self._writer: Any = target if is_summary_writer(target) else None
        if self._writer is not None:
            self.directory = directory_of(target)
        elif target is None:
            self.directory = _new_run_directory()
        elif isinstance(target, str | os.PathLike) and os.fspath(target):
            self.directory = os.fspath(target)
        else:
            raise TypeError(f"TensorBoard takes a directory or a SummaryWriter, not {target!r:.80}")

    def open(self, context: SinkContext) -> None:
        self._encoder = records.ScalarEncoder()
        self._config_tag = ConfigTag(context.warn_once)
        self._axis_check = AxisCheck(context.warn_once)
        self._opened_at = absolute(self.directory)
        if self._writer is not None:
            self._output = GivenWriter(self._writer)
            with suppress(Gone):  # the first write reports it, where it cannot stop the script
                self._append(records.file_header())  # it tells readers that a run begins
                self.restart(context)
        else:
            shown = without_passwords(self.directory)
            paths.check_directory_name(shown, context)
            if self._open_files(context) and context.resume_step is None:
                context.warn_once(
                    ("second run", self.directory),
                    f"{shown} already holds a run, and TensorBoard will mix the two: "
                    + SECOND_RUN_FIX,
                )
            self.restart(context)

    def restart(self, context: SinkContext) -> None:
        self._axis_check = AxisCheck(context.warn_once)
        if (x := context._resume_x_value(self.axis)) is not None:
            self._append(records.restart(x))

    def write(self, batch: Batch) -> Iterator[int]:
        # `@guarded` runs this generator to its end before the call returns.
        self._config_tag.note(batch)
        self._axis_check.note(batch)
        self._write_hparams()
        if isinstance(self._output, GivenWriter) and self._output.overrides_add_scalar():
            yield from self._output.add_scalars(batch)
        else:
            self._append(self._encoder.encode(batch), batch)

    def write_media(self, media: Media) -> None:
        if data := records.encode_media(self._config_tag.tagged(media)):
            self._append(data, media)
        if isinstance(media.content, Config):
            self._settings |= media.content.values

    def flush(self) -> None:
        self._write_hparams()
        if isinstance(self._output, GivenWriter | RemoteFiles):
            self._output.flush()

    def close(self) -> None:
        if isinstance(self._output, RemoteFiles):
            self._output.close()

    def _unconfirmed(self) -> list[Item]:
        return self._output.unconfirmed() if isinstance(self._output, RemoteFiles) else []

    def _replay_arguments(self) -> list[str]:
        directory = without_passwords(self._opened_at or self.directory)
        with suppress(OSError):  # the working directory may be gone
            directory = absolute(directory)
        return [directory + "/" * paths.has_jsonl_suffix(directory)]

    def _write_hparams(self) -> None:
        """TensorBoard shows only a directory's first settings. So ours wait for a point or a flush,
        which lets several configs merge, and lets a framework write its own first.
        """
        if self._settings:
            self._append(hparams.encode(Config(self._settings)))
            self._settings = {}

    def _open_files(self, context: SinkContext) -> bool:
        """Return whether the directory already holds a run."""
        # Two loggers may open it at once, and both must go on in the file that sorts last.
        with _lock_of(self):
            if isinstance(self._output, RemoteFiles) and self._output.unconfirmed():
                return True  # they are another logger's, whose `flush` must still find them
            prefix = context.file_prefix if isinstance(context, ReplayContext) else None
            if is_remote(self.directory):
                self._output = RemoteFiles(self.directory, prefix)
            else:
                self._output = EventFiles(self.directory, prefix)
            return self._output.had_others

    def _append(self, data: bytes, item: Item | None = None) -> None:
        assert self._output is not None, "the guard opens the sink first"
        if not isinstance(self._output, RemoteFiles):
            return self._output.append(data)
        # Records may wait only if a logger is sure to flush them, even past a wrapper.
        binding = current_binding()
        if binding is not None and not any(each is self for each in binding.to_flush_and_close):
            binding.adopt(self)
        return self._output.append(data, item, may_wait=binding is not None)


def is_summary_writer(target: object) -> bool:
    methods = ("add_scalar", "all_writers", "file_writer")
    return not isinstance(target, type) and all(hasattr(target, name) for name in methods)


def _new_run_directory() -> str:
    """Name a directory as `SummaryWriter()` does, but never one that exists."""
    directory = base = os.path.join("runs", time.strftime("%b%d_%H-%M-%S_") + socket.gethostname())
    number = 1
    while os.path.exists(directory):
        number += 1
        directory = f"{base}_{number}"
    return directory
