"""Deciding which NaN or inf to tell of, and telling it."""

from collections.abc import Mapping, Sequence

from asynclog.core.tasks import TaskHandler
from asynclog.watch.backward_order import BackwardOrder
from asynclog.watch.origin import Origin, find_origin
from asynclog.watch.statistics import Source, source_of
from asynclog.watch.sums import Totals
from asynclog.watch.table import Table


class Alarm:
    """Sounds for a watch's first. Owned by the worker.

    If that did no harm, as the -inf of a mask does none, it sounds again for the first elsewhere.
    """

    def __init__(self, backward: BackwardOrder, table: Table, statistics: Sequence[str]) -> None:
        self._backward = backward
        self._table = table
        self._statistics = statistics
        self._is_armed = True
        self._harmless: set[int] = set()  # modules, whose infinities no longer count

    def search(
        self,
        totals: Mapping[Source, Totals],
        parameters: Sequence[str],
        modules: Sequence[str],
        forward_order: Sequence[int] | None,
    ) -> Origin | None:
        if not self._is_armed or not any(each.nonfinite.any() for each in totals.values()):
            return None
        if self._harmless and (outputs := totals.get("output")) is not None:
            counts = [layer not in self._harmless for layer in outputs.layer.tolist()]
            totals = {**totals, "output": outputs._replace(infinities=outputs.infinities * counts)}
        origin = find_origin(totals, parameters, modules, forward_order, self._backward)
        if origin is not None:
            self._is_armed = self._is_harmless(totals)
            if self._is_armed:
                self._harmless.update(
                    totals["output"].layer[totals["output"].nonfinite > 0].tolist()
                )
        return origin

    def sound(self, origin: Origin, step: int, worker: TaskHandler) -> None:
        """A callable `on_nonfinite` gets the name of a curve that shows the layer."""
        ours = (each for each in self._statistics if source_of(each) == origin.source)
        name = self._table.name_for(next(ours, "update_ratio"), origin.layer)
        what = f"{origin.place()} contains {origin.value} at step {step}"
        why = f", which is where it began ({origin.detail})"
        worker.report_origin((name, step, origin.value), what, why)
        self._table.note_origin(origin, step, what + why)

    @staticmethod
    def _is_harmless(totals: Mapping[Source, Totals]) -> bool:
        """Only outputs had infinities, and the gradients came out well."""
        bad = (x.nans if source == "output" else x.nonfinite for source, x in totals.items())
        return "grad" in totals and not any(each.any() for each in bad)
