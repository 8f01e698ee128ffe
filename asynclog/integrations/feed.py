"""A feed passes a framework's values to a logger, from the right ranks and without repeats."""

import logging
from collections.abc import Container, Mapping
from typing import Any

from asynclog import AsyncLogError, AsyncLogger, NonFiniteError
from asynclog.capture.flattening import flatten
from asynclog.core.metrics import Rule, Rules
from asynclog.core.state import State
from asynclog.engine import checkpoints


class Feed:
    """The training thread owns it."""

    def __init__(self, logger: AsyncLogger) -> None:
        if not isinstance(logger, AsyncLogger):
            raise TypeError(f"expected an AsyncLogger, not {logger!r:.60}: pass AsyncLogger(...)")
        self.logger = logger
        self.is_active = self._first = True
        self._counters: Container[str] = ()
        self._has_warned_of_repeats = False
        self._last_steps: dict[str, int | None] = {}

    def start(self, *, first_rank: bool, counters: tuple[str, ...]) -> None:
        """As with the frameworks' own loggers, only the first rank writes. Other ranks log only
        if the logger is distributed.

        `counters` are names like `epoch`, which show progress. They are reduced by "last".
        """
        self._first = first_rank
        self.is_active = first_rank or self.logger.distributed
        self._counters = counters
        self.logger._pipeline.names.default_to_last(counters)

    def log(
        self,
        values: Mapping[str, Any],
        step: int | None,
        *,
        results: bool = False,
        of_all_ranks: Container[str] = (),
    ) -> None:
        """Log a step's values, or `results` that cover many steps, which no window may reduce.

        The values named in `of_all_ranks` are the same on each rank, and so must not be added up.
        """
        if not self.is_active:
            return
        values = self._without_repeats(values, step)
        if not self._first:
            values = {k: v for k, v in values.items() if k not in of_all_ranks or not self._sums(k)}
        try:
            self._log(values, step, results)
        except (TypeError, ValueError):
            for name, value in values.items():
                self._log_or_warn(name, value, step, results)

    def note_step(self, step: int | None) -> None:
        """Set the step for the script's own counts, timers and watches. None ends training."""
        self.logger._recorder.step_clock.framework_step = step

    def has_logged(self, name: str, step: int) -> bool:
        return self._last_steps.get(name) == step

    def config(self, settings: Mapping[str, Any]) -> None:
        if self.is_active and settings:
            self.logger.config(settings)

    def flush(self) -> None:
        if self.is_active:
            self.logger.flush()

    def state_dict(self) -> dict[str, Any] | None:
        """Return the state for a checkpoint. This raises only errors that the user asked for."""
        diagnostics = self.logger._pipeline.diagnostics
        try:
            return self.logger.state_dict() if self.is_active else None
        except AsyncLogError as error:
            if isinstance(error, NonFiniteError) or diagnostics.strict:
                raise
            if self._first:
                diagnostics.warn_once("no state", f"checkpoints lack the logger's state: {error}")
            return None

    def resume(self, state: Mapping[str, Any] | None) -> None:
        """Training goes on from a checkpoint, which may have been saved without a logger."""
        if not self._takes_calls:
            return
        if state is not None:
            self._last_steps = {}
            self.logger.load_state_dict(state)
        elif not self.logger.step:
            self.logger._pipeline.expect_totals()

    def begin(self, step: int) -> None:
        """Training begins at this step, which the logger may have passed in an earlier training."""
        if self._takes_calls and self.logger.step > step:
            checkpoints.count_on_at_lower_steps(self.logger._pipeline)

    @property
    def _takes_calls(self) -> bool:
        return self.is_active and self.logger._pipeline.state is State.OPEN

    def _log(self, values: Mapping[str, Any], step: int | None, results: bool) -> None:
        if not values:
            return
        if results:
            names = [name for name in flatten(values, None).names if name not in self._counters]
            self.logger._pipeline.names.keep_out_of_windows(names)
        self.logger.log(values, step)
        self._last_steps.update(dict.fromkeys(values, step))

    def _log_or_warn(self, name: str, value: Any, step: int | None, results: bool) -> None:
        """The frameworks' own loggers go on training too, when they cannot take a value."""
        try:
            self._log({name: value}, step, results)
        except (TypeError, ValueError) as error:
            message = f"{name!r} is left out of the log: {error}"
            self.logger._pipeline.diagnostics.fail_once(("refused", name), message, error)

    def _without_repeats(self, values: Mapping[str, Any], step: int | None) -> Mapping[str, Any]:
        """A second value for one name and step is another result, such as the best checkpoint's
        after the last one's. Their mean or sum would be true of neither, so the first is kept,
        unless the logger's rule for that name is "last".
        """
        if step is None or step not in map(self._last_steps.get, values):
            return values
        repeats = [name for name in values if self.has_logged(name, step)]
        counters = [name for name in repeats if name in self._counters]
        lost = [x for x in repeats if x not in counters and self._rules(x)[0] is not Rule.LAST]
        if lost and self._first and not self._has_warned_of_repeats:
            self._has_warned_of_repeats = True
            logging.getLogger("asynclog").warning(
                "asynclog: %r was reported twice at step %d, and the logger keeps the first value: "
                "to keep the later one, pass reduce={%r: 'last'}",
                *(lost[0], step, lost[0]),
            )
        return {name: value for name, value in values.items() if name not in (*counters, *lost)}

    def _sums(self, name: str) -> bool:
        return Rule.SUM in self._rules(name)

    def _rules(self, name: str) -> Rules:
        return self.logger._pipeline.names.rules_for(str(name))
