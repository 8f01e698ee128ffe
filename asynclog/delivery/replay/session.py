"""One replay, from checking its files to its report. All of this runs on the user's thread."""

import os
import time
from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from typing import Any, get_args

from tqdm import tqdm

from asynclog.core.batch import Item
from asynclog.core.flag import Flag
from asynclog.core.state import Outcome
from asynclog.delivery.replay import targets
from asynclog.delivery.replay.held import Held
from asynclog.delivery.replay.order import place_among_event_files, sort_jsonl
from asynclog.delivery.replay.report import Report, how_to_go_on
from asynclog.delivery.replay.saved_log import SavedLog
from asynclog.delivery.replay.sender import Sender
from asynclog.errors import AsyncLogError
from asynclog.limits import STALL_S
from asynclog.runtime.diagnostics import Diagnostics
from asynclog.runtime.threads import BackgroundThread
from asynclog.sinks import Jsonl, Sink, Wandb
from asynclog.sinks.base import Loop, check_count, is_second_run
from asynclog.sinks.binding import Binding
from asynclog.sinks.calls import count_values
from asynclog.sinks.replaying import ReplayContext
from asynclog.sinks.urls import without_passwords

_POLL_S = 0.1
_HUNG_S = 2 * STALL_S  # in one call of the sink's

_Path = str | os.PathLike[str]


def replay(
    paths: _Path | Iterable[_Path],
    target: object,
    *,
    outcome: Outcome | None = None,
    skip: tuple[int, int] = (0, 0),
    progress: bool = True,
) -> Report:
    """Send JSON Lines logs to a target at their own steps and times, as `asynclog replay` does.

    Args:
        paths: A file, or several that are read as one log.
        target: What `AsyncLogger` takes as a target, or what the command takes.
        outcome: How the run ended. By default, a run that exists keeps its state.
        skip: What an earlier replay has delivered, as its error gives it.
        progress: Whether to show a bar on standard error.

    Raises:
        ValueError: For a bad line, with its number, or for values that would hide later ones in
            TensorBoard. Nothing has been sent.
        AsyncLogError: If not all has arrived. It says how much has, and how to go on. So does a
            note on a `KeyboardInterrupt`.
    """
    if outcome not in (None, *get_args(Outcome)):
        raise ValueError(f"outcome is {outcome!r}: use one of {', '.join(get_args(Outcome))}")
    values, media = (check_count(count, "each part of skip", least=0) for count in skip)
    files = _check_files([paths] if isinstance(paths, str | os.PathLike) else list(paths))
    sink = targets.parse_target(target)
    targets.refuse_to_overlap(files, sink)
    bar = partial(tqdm, disable=not progress, mininterval=0.5)
    with bar(desc="checking", unit=" rows", delay=1, leave=False) as checking:
        axis = getattr(sink, "axis", None)
        log = SavedLog(files, checking.update, axis if isinstance(axis, str) else None)
    if values + media > log.size:
        raise ValueError(f"cannot skip {values + media:,} values: the log has only {log.size:,}")
    held = _read_target(None if values or media else sink)  # `skip` counts in the whole log
    session = _Session(files, log, sink, outcome, (values, media), held)
    if session.has_work():  # else a new run or event file would be started for nothing
        session.open()
        with bar(desc="replay", unit=" values", total=log.size) as sending:
            session.run(sending)
    report = session.conclude()
    if isinstance(sink, Jsonl) and held.has_points:
        sort_jsonl(sink.path)
    return report


def _read_target(sink: Sink | None) -> Held:
    try:
        return Held(sink)
    except Exception as error:
        raise AsyncLogError(
            f"nothing was sent, as reading the target failed with {_describe(error)}"
        ) from error


def _check_files(paths: list[_Path]) -> list[str]:
    files = [os.path.expanduser(path) for path in paths]
    if not files:
        raise ValueError("there is no file to send")
    seen = set()
    for path in files:
        if not os.path.exists(path):
            raise FileNotFoundError(f"there is no file {path!r}")
        if not os.path.isfile(path):
            raise ValueError(f"{path} is a directory or a pipe: give a JSON Lines file")
        if os.path.realpath(path) in seen:
            raise ValueError(f"{path} is given twice")
        seen.add(os.path.realpath(path))
    return files


class _Session:
    def __init__(
        self,
        files: list[str],
        log: SavedLog,
        sink: Sink,
        outcome: Outcome | None,
        skip: tuple[int, int],
        held: Held,
    ) -> None:
        self._files = files
        self._log = log
        self._outcome = outcome  # of the logged run, if it is known
        self._loop = Loop()
        self._diagnostics = Diagnostics(strict=False)
        self._held, self._held_count = held, 0
        self._prefix = place_among_event_files(held, log) if held.files else None
        context = ReplayContext(
            None, self._warn_once, lambda: True, self._loop, outcome, self._prefix
        )
        self._binding = Binding(sink, context)
        self._sender = Sender(self._binding, skip)
        self._is_resumed = targets.names_a_wandb_run(sink)
        self._interrupt: KeyboardInterrupt | None = None
        self._advice: str | None = None  # the sink's, for an upload that was not waited for
        self._done = Flag()

    def has_work(self) -> bool:
        if all(self._held.lacking(item) is None for item in self._log.items()):
            self._held_count = self._log.size
            return bool(self._outcome) and not self._held.is_known
        return True

    def open(self) -> None:
        try:
            if self._is_resumed:
                self._outcome = self._outcome or targets.keep_wandb_state(self._binding.target)
            elif isinstance(self._binding.target, Wandb):
                self._outcome = self._outcome or "finished"
            self._sender.open()
        except Exception as error:
            raise AsyncLogError(
                f"nothing was sent, as the target failed to open with {_describe(error)}"
            ) from error

    def run(self, bar: Any) -> None:
        """The first Ctrl-C lets the sink close. The second does not wait for that."""
        thread = BackgroundThread("replay")
        thread.wake(self._send)
        thread.stop()
        while not self._done.is_set():
            try:
                self._watch(bar)
                break
            except KeyboardInterrupt as interrupt:
                is_second, self._interrupt = self._interrupt is not None, interrupt
                self._sender.stop()
                if is_second or self._binding.upload_advice:
                    break
        if not self._done.is_set():
            self._advice = self._binding.upload_advice
            self._sender.stop()
            self._sender.doubt()
        bar.update(self._handled() - bar.n)

    def conclude(self) -> Report:
        sender, report, arguments = self._sender, self._report(), self._target_arguments()
        if self._interrupt is None and sender.error is None:
            return report
        cause = "it was interrupted" if self._interrupt else _describe(sender.error)
        lines = [f"the replay is incomplete: {cause}", str(report)]
        if self._advice:
            lines.append(f"Its upload was cut short; {self._advice}")
        elif report.unsent or sender.is_unsure:
            if sender.is_unsure and report.unsent:
                lines.append("Some of those may have arrived without being confirmed")
            if self._outcome and arguments and "--outcome" not in arguments:
                arguments += "--outcome", self._outcome
            if arguments and (axis := getattr(self._binding.target, "axis", None)):
                arguments += "--axis", axis
            files = list(map(os.path.abspath, self._files))
            done = sender.values.position, sender.media.position
            lines.append(how_to_go_on(files, arguments, *((0, 0) if self._held.is_known else done)))
        if self._interrupt is not None:
            self._interrupt.add_note("\n".join(lines))
            raise self._interrupt
        raise AsyncLogError("\n".join(lines)) from sender.error

    def _send(self) -> None:
        """On the sink's thread."""
        sender = self._sender
        try:
            sender.send(self._lacking())
        except Exception as error:  # a file has changed or gone since it was checked
            sender.error = error
        try:
            sender.command("flush")
            if sender.is_complete or self._is_resumed:
                self._loop.outcome = self._outcome or "finished"
            else:  # a new run that lacks something must not pass for a success
                self._loop.outcome = "killed" if self._interrupt else "failed"
            sender.command("close")
        finally:
            self._done.set()

    def _lacking(self) -> Iterator[Item]:
        for item in self._log.items(by_step=targets.refuses_late_steps(self._binding.target)):
            rest = self._held.lacking(item)
            self._held_count += count_values(item) - (0 if rest is None else count_values(rest))
            if rest is not None:
                yield rest

    def _watch(self, bar: Any) -> None:
        """Until the sink is closed, or hangs. A library's last upload takes as long as it takes."""
        while not self._done.wait(_POLL_S):
            bar.update(self._handled() - bar.n)
            if self._binding.upload_advice:
                self._sender.active_at = time.monotonic()
            elif time.monotonic() - self._sender.active_at > _HUNG_S:
                self._sender.error = TimeoutError(f"the target did not answer for {_HUNG_S:g} s")
                return

    def _handled(self) -> int:
        sender = self._sender
        return sender.values.position + sender.media.position + sender.left_out + self._held_count

    def _report(self) -> Report:
        values, media, target = self._sender.values, self._sender.media, self._target_arguments()
        if "--outcome" in target:
            del target[target.index("--outcome") :]
        sync = targets.wandb_sync_advice(self._binding.target)
        return Report(
            " ".join(target) or type(self._binding.target).__name__,
            sent=values.written + media.written,
            skipped=values.skipped + media.skipped,
            left_out=self._sender.left_out,
            refused=values.refused + media.refused,
            unsent=max(self._log.size - self._handled(), 0),
            torn=tuple(self._log.torn),
            held=self._held_count,
            advice="If TensorBoard is running, restart it" if self._prefix else sync,
        )

    def _target_arguments(self) -> list[str]:
        """Empty for a sink that no command line can name."""
        return list(getattr(self._binding.target, "_replay_arguments", list)())

    def _warn_once(self, key: Hashable, message: str) -> None:
        """Adding to a run that is there is what a replay is for."""
        if not is_second_run(key):
            self._diagnostics.warn_once(key, message)


def _describe(error: BaseException | None) -> str:
    return without_passwords(f"{type(error).__name__}: {error}")
