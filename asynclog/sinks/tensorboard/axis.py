"""What TensorBoard cannot show of a chart against a counter, as it has only whole-number steps."""

import numpy as np

from asynclog.core.batch import Batch
from asynclog.core.entries import run_bounds
from asynclog.core.exact import LAST_PLACE
from asynclog.sinks.base import WarnOnce


class AxisCheck:
    """Of one logger's run."""

    def __init__(self, warn_once: WarnOnce) -> None:
        self._warn_once = warn_once
        self._last: dict[str, tuple[int, int]] = {}  # by name: its last step, and that one's place
        self._has_warned = False

    def note(self, batch: Batch) -> None:
        if batch.axis is not None and not self._has_warned and (tie := self._find_tie(batch)):
            self._has_warned, (name, place) = True, tie
            cure = "count at least 1 at each step, with the step that log() has"
            self._warn_once(
                ("axis tie", batch.axis),
                f"{name!r} has several steps at which {batch.axis!r} is {place:,}, and TensorBoard "
                f"shows only the last: {'count in larger units' if place == LAST_PLACE else cure}",
            )

    def _find_tie(self, batch: Batch) -> tuple[str, int] | None:
        """A name that has two steps at one place, and that place."""
        batch = batch._take(batch.ids.argsort(kind="stable"))
        ids, steps, places = batch.ids, batch.steps, batch._places
        is_tie = (ids[1:] == ids[:-1]) & (steps[1:] != steps[:-1]) & (places[1:] == places[:-1])
        ties = [(batch.names[ids[at]], places.item(at)) for at in np.flatnonzero(is_tie)[:1]]
        bounds = run_bounds(ids)
        for first, last in zip(bounds[:-1].tolist(), (bounds[1:] - 1).tolist(), strict=True):
            name = batch.names[ids.item(first)]
            step, place = self._last.get(name, (-1, -1))
            if place == places.item(first) and step != steps.item(first):
                ties.append((name, place))
            self._last[name] = steps.item(last), places.item(last)
        return ties[0] if ties else None
