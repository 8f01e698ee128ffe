"""Where entries become batches, and fan out to the sinks' backlogs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from asynclog.core.batch import Batch, Item
from asynclog.core.entries import Entries
from asynclog.core.flag import Flag
from asynclog.core.layers import LayerItem
from asynclog.core.names import Names
from asynclog.core.state import CloseReason
from asynclog.core.tasks import FRESH, Barrier, Start
from asynclog.delivery.axes import Axis, Gate
from asynclog.delivery.layer_feed import LayerFeed
from asynclog.delivery.outbox import Outbox
from asynclog.delivery.step_ends import Quiet
from asynclog.delivery.turn import Extra, Turn, step_of
from asynclog.delivery.whole_points import WholePoints
from asynclog.delivery.windows import Windows
from asynclog.runtime.diagnostics import Diagnostics

UNMERGED = 0  # as `every`: each value is a point of its own, as with torch's SummaryWriter


@dataclass
class _Group:
    """Sinks with the same `every`, which share their windows and their batches."""

    every: int
    windows: Windows | None
    correcting: list[Outbox] = field(default_factory=list)
    whole: list[tuple[WholePoints, list[Outbox]]] = field(default_factory=list)


class Dispatcher:
    """Owned by the worker. Any thread may read `needs_backpressure`."""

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
        self._names = names
        self._diagnostics = diagnostics
        self._clock = clock
        self._quiet = Quiet()
        self._default_every, self._default_axis = default_every, default_axis
        self._make_axes(start)
        self._make_groups()

    def restart(self, start: Start) -> None:
        """Begin again as a resumed logger does. No point is held, as a flush has come first."""
        self._make_axes(start)
        # Otherwise the windows stay, to warn of steps that go back in a sink that has no axis.
        if start.step is not None or len(self._gates) == len(self._outboxes):
            self._make_groups()
        for outbox in self._outboxes:
            outbox.restart(start)

    def _make_axes(self, start: Start) -> None:
        self._axes: dict[str, Axis] = {}
        self._gates: dict[Outbox, Gate] = {}
        for outbox in self._outboxes:
            if (counter := _own_axis(outbox) or self._default_axis) is not None:
                if counter not in self._axes:
                    self._axes[counter] = Axis(counter, start, self._names, self._diagnostics)
                if not getattr(type(outbox.sink), "_keeps_steps", False):
                    self._gates[outbox] = Gate(self._axes[counter])

    def _make_groups(self) -> None:
        names = self._names
        self._groups: dict[int, _Group] = {}
        self._layer_feeds: dict[Outbox, LayerFeed] = {}
        for outbox in self._outboxes:
            every = getattr(outbox.sink, "every", None) or self._default_every
            if every not in self._groups:
                windows = None if every == UNMERGED else Windows(every, names, self._went_back)
                self._groups[every] = _Group(every, windows)
            self._groups[every].correcting.append(outbox)
            self._layer_feeds[outbox] = LayerFeed(outbox, every)

    @property
    def axes(self) -> list[str]:
        """The counters that sinks chart against."""
        return list(self._axes)

    @property
    def holding(self) -> bool:
        """Whether a point is held. Each will become due without a further call."""
        parts: list[LayerFeed | Gate | Windows | WholePoints] = [*self._layer_feeds.values()]
        parts += self._gates.values()
        for group in self._groups.values():
            parts += filter(None, [group.windows, *(whole for whole, _ in group.whole)])
        return any(part.waits_for_time for part in parts)

    @property
    def needs_backpressure(self) -> bool:
        """Whether a backlog is full, and may not drop."""
        return any(each.backlog.full and not each.may_drop for each in self._outboxes)

    def watch_sinks(self) -> bool:
        """Warn of any that hang. True while there are some to watch."""
        return any([each.watch() for each in self._outboxes])  # noqa: C419 (all must be asked)

    def push(
        self,
        entries: Entries,
        extras: Sequence[Extra],
        layers: Sequence[LayerItem],
        barriers: Sequence[Barrier],
        own: Entries | None = None,
    ) -> None:
        """Send on the points that are due, and the extras between them. Barriers make more due.

        With other ranks, `entries` are those of all, and `own` this rank's new ones.
        """
        now, has_news = self._clock(), bool(len(entries) or extras or layers)
        end = self._quiet.has_lasted(has_news, own, now)
        end |= any(barrier.ends_windows for barrier in barriers)
        wanted = [name for barrier in barriers for name in barrier.wanted]
        turn = Turn(entries, own, extras, now, bool(barriers), wanted, end)
        for axis in self._axes.values():
            axis.note(turn)
        for group in self._groups.values():
            self._regroup(group)
            points = self._through_windows(group, turn)
            self._put(group.correcting, points, extras, turn)
            for whole, outboxes in group.whole:
                self._put(outboxes, *whole.push(points, turn), turn)
        for outbox, feed in self._layer_feeds.items():
            if items := feed.push(layers, turn):
                self._give(outbox, items, turn)

    def flush(self, close_reason: CloseReason | None) -> list[Flag]:
        """Have each sink flushed and, given a reason, closed. Gives an event for each."""
        methods = ["flush"]
        if close_reason is not None:
            methods.append("close")
            for axis in self._axes.values():
                axis.warn_if_never_counted()
        if close_reason is CloseReason.SIGNAL:
            methods.append("terminate")
        return [[each.command(method) for method in methods][-1] for each in self._outboxes]

    def _regroup(self, group: _Group) -> None:
        """At each turn, as a wrapper that keeps `open` to itself shows its sinks only later."""
        if found := [each for each in group.correcting if not _takes_corrections(each)]:
            group.correcting = [each for each in group.correcting if each not in found]
            group.whole.append((WholePoints(self._names), found))

    def _through_windows(self, group: _Group, turn: Turn) -> Entries:
        if group.windows is None:
            return turn.entries
        if turn.own is None:  # with other ranks, this rank's media prove nothing about their steps
            for _, item in turn.extras:
                group.windows.advance(step_of(item))
        end = turn.end or (turn.hurry and group.every == 1)
        return group.windows.push(turn.entries, turn.now, end, is_pause=not turn.hurry)

    def _put(
        self, outboxes: list[Outbox], points: Entries, extras: Sequence[Extra], turn: Turn
    ) -> None:
        items = self._interleave(points, extras) if outboxes else []
        for outbox in outboxes:
            self._give(outbox, outbox.select(items), turn)
            self._layer_feeds[outbox].note(items)

    def _give(self, outbox: Outbox, items: list[Item], turn: Turn) -> None:
        gate = self._gates.get(outbox)
        outbox.put(items if gate is None else gate.push(items, turn))

    def _interleave(self, points: Entries, extras: Sequence[Extra]) -> list[Item]:
        cuts = points["order"].searchsorted([at for at, _ in extras]).tolist() if extras else []
        items: list[Item] = []
        for index, (start, end) in enumerate(pairwise([0, *cuts, len(points)])):
            if index:
                items.append(extras[index - 1][1])
            if start < end:
                items.append(Batch._of(points[start:end], self._names.table))
        return items

    def _went_back(self, name: str, before: int, after: int) -> None:
        self._diagnostics.warn_once(
            "backwards",
            f"{name!r} went back from step {before} to step {after}. It is still written, but "
            "TensorBoard then hides its later points: use a step that only rises, or "
            "load_state_dict() or resume_step= after a restart",
        )


def _own_axis(outbox: Outbox) -> str | None:
    """The sinks beneath a wrapper get the same items, and so share the first axis among them."""
    axes = (getattr(sink, "axis", None) for sink in outbox.binding.sinks)
    return next((axis for axis in axes if isinstance(axis, str)), None)


def _takes_corrections(outbox: Outbox) -> bool:
    return all(getattr(sink, "takes_corrections", True) for sink in outbox.binding.sinks)
