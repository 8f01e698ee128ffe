"""`replay` checks the files, sends their values and reports. It runs on the user's thread."""

import os
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

from tqdm import tqdm

from asynclog.core.batch import Item
from asynclog.core.locks import Flag
from asynclog.core.media import Image
from asynclog.core.state import Outcome
from asynclog.errors import AsyncLogError
from asynclog.outbox.queued import kind_of
from asynclog.replaying import targets
from asynclog.replaying.saved_log import SavedLog
from asynclog.replaying.sending import MEDIA, VALUES, Hung, Sending
from asynclog.replaying.target_contents import TargetContents, event_file_prefix, sort_jsonl
from asynclog.runtime.diagnostics import Diagnostics
from asynclog.runtime.terminal import command_line
from asynclog.sinks import Jsonl, Sink, Wandb
from asynclog.sinks.base import Loop, ReplayContext, check_count, is_second_run
from asynclog.sinks.binding import Binding
from asynclog.sinks.calls import count_values
from asynclog.sinks.paths import without_passwords

_Path = str | os.PathLike[str]


@dataclass(frozen=True)
class ReplayReport:
    """This counts what a replay did. A value is one point, config, text, histogram or image."""

    __module__ = "asynclog"  # for pickles

    target: str
    sent: int = 0
    skipped: int = 0  # an earlier replay has dealt with them
    left_out: int = 0  # the target does not take their kind or their name
    refused: int = 0
    unsent: int = 0
    torn: tuple[str, ...] = ()  # lines whose row was cut off
    held: int = 0  # the target has them or newer ones, or a restart in it has discarded them
    advice: str = ""  # what the user must do to see them

    def __str__(self) -> str:
        lines = [f"Sent {_values(self.sent)} to {self.target}"]
        if self.skipped:
            lines.append(f"Skipped {_values(self.skipped)}, as asked")
        if self.held:
            lines.append(
                f"Left out {_values(self.held)} that it has already, or that a later job replaced"
            )
        if self.left_out:
            lines.append(
                f"Left out {_values(self.left_out)} of a kind or name that it takes none of"
            )
        if self.torn:
            others = f", and {len(self.torn) - 1:,} more" * (len(self.torn) > 1)
            lines.append(f"Passed over a row that was cut off: {self.torn[0]}{others}")
        if self.refused:
            lines.append(f"It refused {_values(self.refused)}")
        if self.unsent:
            lines.append(f"It still lacks {_values(self.unsent)}")
        if self.advice and self.sent:
            lines.append(self.advice)
        return "\n".join(lines)


def how_to_resume(paths: list[str], target: list[str], values: int, media: int) -> str:
    if not target:
        return f"To go on from there, pass skip=({values}, {media})"
    skip = ["--skip", f"{values},{media}"] if values or media else []
    return "To go on from there, run\n    " + command_line(
        ["asynclog", "replay", *paths, *target, *skip]
    )


def _values(count: int) -> str:
    return f"{count:,} value{'s' * (count != 1)}"


def replay(
    paths: _Path | Iterable[_Path],
    target: object,
    *,
    outcome: Outcome | None = None,
    skip: tuple[int, int] = (0, 0),
    progress: bool = True,
) -> ReplayReport:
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
    targets.check_target_is_not_input(files, sink)
    bar = partial(tqdm, disable=not progress, mininterval=0.5)
    with bar(desc="checking", unit=" rows", delay=1, leave=False) as checking:
        axis = getattr(sink, "axis", None)
        log = SavedLog(files, checking.update, axis if isinstance(axis, str) else None)
    if values + media > log.size:
        raise ValueError(f"cannot skip {values + media:,} values: the log has only {log.size:,}")
    # `skip` is a position in the whole log, so the target's contents must not be left out too.
    contents = _read_target(None if values or media else sink)
    session = _Session(files, log, sink, outcome, (values, media), contents)
    if session.has_work():  # else a new run or event file would be started for nothing
        session.open()
        with bar(desc="replay", unit=" values", total=log.size) as sending:
            session.run(sending)
    report = session.report_or_raise()
    if isinstance(sink, Jsonl) and contents.has_points:
        sort_jsonl(sink.path)
    return report


def _read_target(sink: Sink | None) -> TargetContents:
    try:
        return TargetContents(sink)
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
        contents: TargetContents,
    ) -> None:
        self._files = files
        self._log = log
        self._outcome = outcome  # of the logged run, if it is known
        self._loop = Loop()
        self._diagnostics = Diagnostics(strict=False)
        self._contents, self._held_count = contents, 0
        self._prefix = event_file_prefix(contents, log) if contents.files else None
        context = ReplayContext(
            None, self._warn_once, lambda: True, self._loop, outcome, self._prefix
        )
        self._binding = Binding(sink, context)
        self._sending = Sending(self._binding, skip)
        self._left_out = 0  # by the sink's `only`, or of a kind that it does not take
        self._is_resumed = targets.has_wandb_run_id(sink)
        self._error: Exception | None = None  # from reading the log, or from a sink that hangs
        self._interrupt: KeyboardInterrupt | None = None
        self._advice: str | None = None  # from the sink, if its upload was not waited for
        self._closed: Flag | None = None

    def has_work(self) -> bool:
        if all(self._contents.missing_part(item) is None for item in self._log.items()):
            self._held_count = self._log.size
            return bool(self._outcome) and not self._contents.is_known
        return True

    def open(self) -> None:
        try:
            if self._is_resumed:
                self._outcome = self._outcome or targets.keep_wandb_state(self._binding.target)
            elif isinstance(self._binding.target, Wandb):
                self._outcome = self._outcome or "finished"
            self._sending.open()
        except Exception as error:
            raise AsyncLogError(
                f"nothing was sent, as the target failed to open with {_describe(error)}"
            ) from error

    def run(self, bar: Any) -> None:
        """The first Ctrl-C lets the sink close. The second does not wait for that."""

        def update() -> None:
            bar.update(self._handled() - bar.n)

        def send() -> None:
            self._sending.send(self._items_to_send(), update)

        def flush() -> None:
            self._sending.wait(self._sending.command("flush"), update)

        def close() -> None:
            self._sending.wait(self._close(), update)

        for stage in send, flush, close, close:  # the second close keeps waiting after one Ctrl-C
            try:
                stage()
            except Exception as error:  # the sink hangs, or a file changed after its check
                self._error = error
                if isinstance(error, Hung):
                    break
            except KeyboardInterrupt as interrupt:
                is_second, self._interrupt = self._interrupt is not None, interrupt
                self._sending.cancel()
                if is_second or self._binding.upload_advice:
                    break
        self._advice = self._binding.upload_advice
        self._sending.finish(self._close().is_set())
        update()

    def report_or_raise(self) -> ReplayReport:
        sending, report, arguments = self._sending, self._report(), self._target_arguments()
        error = self._error or sending.error
        if self._interrupt is None and error is None:
            return report
        cause = "it was interrupted" if self._interrupt else _describe(error)
        lines = [f"the replay is incomplete: {cause}", str(report)]
        if self._advice:
            lines.append(f"Its upload was cut short; {self._advice}")
        elif report.unsent or sending.is_unsure:
            if sending.is_unsure and report.unsent:
                lines.append("Some of those may have arrived without being confirmed")
            if self._outcome and arguments and "--outcome" not in arguments:
                arguments += "--outcome", self._outcome
            if arguments and (axis := getattr(self._binding.target, "axis", None)):
                arguments += "--axis", axis
            files = list(map(os.path.abspath, self._files))
            done = sending.progress(VALUES).position, sending.progress(MEDIA).position
            lines.append(
                how_to_resume(files, arguments, *((0, 0) if self._contents.is_known else done))
            )
        if self._interrupt is not None:
            self._interrupt.add_note("\n".join(lines))
            raise self._interrupt
        raise AsyncLogError("\n".join(lines)) from error

    def _close(self) -> Flag:
        """Ask for the sink to be closed, once. The flag is set when it has closed."""
        if self._closed is None:
            if self._is_resumed or not (self._interrupt or self._error or self._sending.error):
                self._loop.outcome = self._outcome or "finished"
            else:  # a new run that lacks something must not look like a success
                self._loop.outcome = "killed" if self._interrupt else "failed"
            self._closed = self._sending.command("close")
        return self._closed

    def _items_to_send(self) -> Iterator[Item]:
        """Yield the log's items, without those that the target already has or does not take."""
        options, takes_images = self._binding.options(), not isinstance(self._binding.target, Jsonl)
        for item in self._log.items(by_step=options.steps_only_rise):
            if (rest := self._contents.missing_part(item)) is None:
                self._held_count += count_values(item)
                continue
            taken = options.select([rest]) if takes_images or kind_of(rest) is not Image else []
            self._held_count += count_values(item) - count_values(rest)
            self._left_out += count_values(rest) - sum(map(count_values, taken))
            yield from taken

    def _handled(self) -> int:
        sent = sum(self._sending.progress(part).position for part in (VALUES, MEDIA))
        return sent + self._left_out + self._held_count

    def _report(self) -> ReplayReport:
        values, media = map(self._sending.progress, (VALUES, MEDIA))
        if "--outcome" in (target := self._target_arguments()):
            del target[target.index("--outcome") :]
        sync = targets.wandb_sync_advice(self._binding.target)
        return ReplayReport(
            " ".join(target) or type(self._binding.target).__name__,
            sent=values.written + media.written,
            skipped=values.skipped + media.skipped,
            left_out=self._left_out,
            refused=values.refused + media.refused,
            unsent=max(self._log.size - self._handled(), 0),
            torn=tuple(self._log.torn),
            held=self._held_count,
            advice="If TensorBoard is running, restart it" if self._prefix else sync,
        )

    def _target_arguments(self) -> list[str]:
        """Name the target for a command line. The list is empty if no command can name it."""
        targets = [] if self._binding.is_wrapper else self._binding.replay_targets()
        return list(targets[0]) if targets else []

    def _warn_once(self, key: Hashable, message: str) -> None:
        """Skip the warning that the target already has a run, which is normal for a replay."""
        if not is_second_run(key):
            self._diagnostics.warn_once(key, message)


def _describe(error: BaseException | None) -> str:
    return without_passwords(f"{type(error).__name__}: {error}")
