"""The dispatcher takes each tick through the assembler, and gives each sink its view of it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from asynclog.core.batch import Batch, Item, steps_of
from asynclog.core.entries import Entries
from asynclog.core.locks import Flag
from asynclog.core.media import Media
from asynclog.core.names import Names
from asynclog.core.state import CloseReason
from asynclog.core.tasks import FRESH, Barrier, Start
from asynclog.outbox import Outbox
from asynclog.points.assembler import Assembler, Extra, Tick, Watched
from asynclog.points.axes import Axis, Gate
from asynclog.points.downsampling import Downsampler
from asynclog.points.streams import StepOrder, Stream
from asynclog.points.windows import Windows
from asynclog.runtime.diagnostics import Diagnostics
from asynclog.sinks.base import Globs


class View:
    """Gives one sink its part of a stream, on its axis. The worker owns it."""

    def __init__(
        self, outbox: Outbox, names: Names, start: Start, every: int, axis: str | None
    ) -> None:
        """`every` and `axis` are the logger's."""
        self._outbox = outbox
        self._names = names
        self._first_step = start.step or 0
        self._defaults = every, axis
        self._sink_count = len(outbox.binding.sinks)
        self.options = outbox.binding.options(every, axis)
        self.gate: Gate | None = None  # the dispatcher sets it if the sink has an axis
        self._downsamplers: dict[str, Downsampler] = {}  # by the scope of a watch
        # If the sink's steps only rise:
        self._step_order = StepOrder()  # holds the watches' items
        self._highest_step = 0  # of all items so far
        self._sent_step = 0  # of those that have passed the gate

    @property
    def is_holding(self) -> bool:
        parts: list[Downsampler | StepOrder | Gate | None]
        parts = [*self._downsamplers.values(), self._step_order, self.gate]
        return any(part is not None and part.is_holding for part in parts)

    def update_options(self) -> None:
        """A wrapper may show the sinks beneath it only at its first write."""
        binding = self._outbox.binding
        if (count := len(binding.sinks)) != self._sink_count:
            self._sink_count, self.options = count, binding.options(*self._defaults)

    def push(self, items: list[Item], stream: Stream, tick: Tick) -> None:
        """Take the items that the stream gave in this tick."""
        watched = [] if self.options.layers == "none" else self._downsample(tick)
        if self.options.steps_only_rise:
            for item in items:
                self._reach(item)
            in_order = self._step_order.push([(0, item) for item in watched], stream, tick)
            watched = [self._at_highest_step(item) for _, item in in_order]
        items = self.options.select(items) + watched
        items = items if self.gate is None else self.gate.push(items, tick)
        if self.options.steps_only_rise:
            self._sent_step = max([self._sent_step, *(int(steps_of(x).max()) for x in items)])
        self._outbox.put(items)

    def announce(self, notice: Media) -> None:
        """If the sink's steps only rise, any step but its last could make it refuse something."""
        step = self._sent_step if self.options.steps_only_rise else notice.step
        notice = replace(notice, step=max(step, self._first_step))
        item = notice if self.gate is None else self.gate.axis.with_totals(notice)
        self._outbox.put(self.options.select([item]))

    def _downsample(self, tick: Tick) -> list[Item]:
        for scope, _ in tick.watched:
            if scope not in self._downsamplers:
                self._downsamplers[scope] = Downsampler(scope, self._names, tick.now)
        due: list[Item] = []
        for scope, downsampler in self._downsamplers.items():
            items = [item for of, item in tick.watched if of == scope]
            due += downsampler.push(items, self.options, tick)
        return due

    def _reach(self, item: Item) -> None:
        self._highest_step = max(self._highest_step, int(steps_of(item).max()))

    def _at_highest_step(self, item: Item) -> Item:
        """A watch's window ends behind the loop's newest points, and the sink would refuse it."""
        self._reach(item)
        if isinstance(item, Batch):
            return replace(item, steps=np.full_like(item.steps, self._highest_step))
        return replace(item, step=self._highest_step)


class Dispatcher:
    """The worker owns it. Any thread may read `needs_backpressure`, `axes` and `only_by_sink`."""

    def __init__(
        self,
        outboxes: Sequence[Outbox],
        default_every: int,
        names: Names,
        diagnostics: Diagnostics,
        clock: Callable[[], float],
        default_axis: str | None = None,
        start: Start = FRESH,
    ) -> None:
        self._outboxes = outboxes
        self._defaults = default_every, default_axis
        self._names = names
        self._diagnostics = diagnostics
        self._clock = clock
        self._build(start, {})

    def restart(self, start: Start) -> None:
        """Begin again as a resumed logger does. No point is held, as a flush has come first."""
        # If a sink keeps its points and charts them by step, the old windows warn of a step back.
        keeps_windows = start.step is None and any(view.gate is None for view in self._views)
        self._build(start, self._windows if keeps_windows else {})
        for outbox in self._outboxes:
            outbox.restart(start)

    @property
    def axes(self) -> list[str]:
        """These are the counters that sinks chart against."""
        return list(self._axes)

    @property
    def only_by_sink(self) -> dict[str, Globs]:
        """This maps each sink's label to the globs of its `only`."""
        pairs = zip(self._outboxes, self._views, strict=True)
        return {outbox.label: view.options.only or () for outbox, view in pairs}

    @property
    def is_holding(self) -> bool:
        """Tell whether an item is held. It will become due with time, so the worker stays awake."""
        parts: list[Windows | Stream | View]
        parts = [*self._windows.values(), *self._streams, *self._views]
        return any(part.is_holding for part in parts)

    @property
    def needs_backpressure(self) -> bool:
        """Tell whether a backlog is full, and may not drop."""
        return any(each.backlog.full and not each.may_drop for each in self._outboxes)

    def warn_of_hung_sinks(self) -> bool:
        """Warn of sinks that hang. Return True while there are some to watch."""
        may_hang = [each.warn_if_hung() for each in self._outboxes]
        return any(may_hang)

    def push(
        self,
        entries: Entries,
        extras: Sequence[Extra],
        watched: Sequence[Watched],
        barriers: Sequence[Barrier],
        own: Entries | None = None,
    ) -> None:
        """Send the points that are due, and the extras between them. Barriers make more due.

        With other ranks, `entries` are those of all ranks, and `own` are this rank's new ones.
        """
        self._update_views()
        tick = self._assembler.begin_tick(entries, own, extras, watched, barriers, self._clock())
        if self._axes or not all(stream.takes_corrections for stream in self._streams):
            self._assembler.follow(tick)
        for axis in self._axes.values():
            axis.follow(tick)
        points = {every: windows.push(tick) for every, windows in self._windows.items()}
        for stream, views in self._streams.items():
            steps_only_rise = any(view.options.steps_only_rise for view in views)
            items = stream.push(points[stream.every], tick, steps_only_rise)
            for view in views:
                view.push(items, stream, tick)

    def announce(self, notice: Media) -> None:
        """Send a notice at once, ahead of all that is held."""
        for view in self._views:
            view.announce(notice)

    def flush(self, close_reason: CloseReason | None) -> list[Flag]:
        """Have each sink flushed and, given a reason, closed. Return an event for each sink."""
        methods = ["flush"]
        if close_reason is not None:
            methods.append("close")
            for axis in self._axes.values():
                axis.warn_if_never_counted()
        if close_reason is CloseReason.SIGNAL:
            methods.append("terminate")
        return [[each.command(method) for method in methods][-1] for each in self._outboxes]

    def _build(self, start: Start, windows: dict[int, Windows]) -> None:
        """Make all the parts, for a new logger and for a restart alike."""
        self._assembler = assembler = Assembler()
        self._windows = windows  # by `every`
        self._axes: dict[str, Axis] = {}  # by counter
        self._streams: dict[Stream, list[View]] = {}
        self._views = [View(each, self._names, start, *self._defaults) for each in self._outboxes]
        for view in self._views:
            every, counter = view.options.every, view.options.axis
            if every not in windows:
                windows[every] = Windows(every, self._names, self._warn_of_step_back)
            if counter is not None and counter not in self._axes:
                self._axes[counter] = Axis(
                    counter, start, assembler, self._names, self._diagnostics
                )
            if counter is not None and not view.options.keeps_steps:
                view.gate = Gate(self._axes[counter])
        self._add_streams(self._views)

    def _add_streams(self, views: Sequence[View]) -> None:
        """Views with equal options share a new stream."""
        groups = defaultdict(list)
        for view in views:
            groups[view.options.every, view.options.takes_corrections].append(view)
        for options, group in groups.items():
            self._streams[Stream(*options, self._assembler, self._names)] = group

    def _update_views(self) -> None:
        """A view moves to a stream of final points if its sink turns out to take no corrections."""
        for view in self._views:
            view.update_options()
        for stream, views in list(self._streams.items()):
            moving = [x for x in views if x.options.takes_corrections != stream.takes_corrections]
            if moving and stream.takes_corrections:
                del self._streams[stream]
                if staying := [view for view in views if view not in moving]:
                    self._streams[stream] = staying
                self._add_streams(moving)

    def _warn_of_step_back(self, name: str, before: int, after: int) -> None:
        self._diagnostics.warn_once(
            "backwards",
            f"{name!r} went back from step {before} to step {after}. It is still written, but "
            "TensorBoard then hides its later points: use a step that only rises, or "
            "load_state_dict() or resume_step= after a restart",
        )
