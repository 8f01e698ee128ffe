"""A sink that the loop also writes to, such as a wandb run, follows the loop through this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from asynclog.capture.recorder import Recorder
from asynclog.capture.steps import LogListeners, NameIds
from asynclog.core.entries import NO_STEP
from asynclog.core.names import Names
from asynclog.runtime.diagnostics import Diagnostics
from asynclog.sinks.base import Loop


class RecordedLoop(Loop):
    """Shows a sink the loop's current step, which is ahead of what the sink has been given."""

    def __init__(
        self,
        recorder: Recorder,
        names: Names,
        diagnostics: Diagnostics,
        catch_up: Callable[[Sequence[int]], None],
        has_ranks: bool,
    ) -> None:
        self.has_ranks = has_ranks
        self._steps = recorder.steps
        self._listeners = recorder.log_listeners
        self._names = names
        self._diagnostics = diagnostics
        self._catch_up = catch_up

    @property
    def step(self) -> int | None:
        step = self._steps.current_or(NO_STEP)
        return None if step == NO_STEP else step

    @property
    def counts_steps(self) -> bool:
        return self._steps.fixed is None and self._steps.current > self._steps.highest_given

    def catch_up(self, names: Sequence[str] | None = None) -> None:
        wanted = self._names.table if names is None else names
        ids = [id for name in wanted for id in self._names.find_all(name)]
        has_summary = not self._names.summary_names.isdisjoint(wanted)
        # With ranks this could deadlock, as the other ranks may be waiting for this one.
        if (ids or has_summary or names is None) and not self.has_ranks:
            self._catch_up(ids)

    def at_next_log(self, action: Callable[[int], None]) -> None:
        self._listeners.add(_Listener(action, self._listeners, self._diagnostics))


@dataclass(unsafe_hash=True)  # so that asking twice for one action adds it once
class _Listener:
    action: Callable[[int], None]
    listeners: LogListeners = field(compare=False)
    diagnostics: Diagnostics = field(compare=False)

    def see_log(self, step: int, names: NameIds) -> None:
        self.listeners.discard(self)  # first, as the action may ask again
        try:
            self.action(step)
        except Exception as error:  # a sink's failure must not end the training
            self.diagnostics.fail_once("at next log", f"a sink failed with {error!r}", error)
