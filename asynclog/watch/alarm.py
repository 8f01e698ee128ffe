"""The alarm finds the layer in which a NaN or inf began, and reports it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import nn
from torch.compiler import is_dynamo_compiling

from asynclog.core.tasks import TaskHandler
from asynclog.device.torch_private import is_dtensor, was_compiled
from asynclog.watch.heatmap import Mark
from asynclog.watch.observer import Observer
from asynclog.watch.statistics import source_of
from asynclog.watch.sums import Source
from asynclog.watch.totals import Totals

_MANY_PASSES = 1_000


class BackwardOrder:
    """This learns from the first backward pass how near each parameter is to the loss.

    Autograd's threads add to it until `finish`. After that, any thread may read it.
    """

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], on_many_passes: Callable[[], None]
    ) -> None:
        """`on_many_passes` is called if many backward passes go by before `finish`."""
        self.has_seen_a_pass = False
        self._arrivals: dict[str, int] = {}  # gradient counts by name, in the order of arrival
        self._parameters = parameters
        self._on_many_passes = on_many_passes
        self._handles = [
            parameter.register_post_accumulate_grad_hook(partial(self._arrive, name))
            for name, parameter in parameters.items()
            if parameter.requires_grad and not nn.parameter.is_lazy(parameter)
        ]

    def finish(self) -> None:
        """Compiled and sharded code delivers many gradients at once, so its order is useless."""
        while self._handles:
            self._handles.pop().remove()
        if any(was_compiled(each) or is_dtensor(each) for each in self._parameters.values()):
            self._arrivals = {}
        self._parameters, self._on_many_passes = {}, lambda: None  # or the model would stay alive

    def nearest(self, names: list[str]) -> str:
        """Return the name nearest to the loss. If the pass did not tell, take the last name."""
        order = {name: at for at, name in enumerate(list(self._arrivals))}
        return min(names, key=order.__getitem__) if order.keys() >= set(names) else names[-1]

    def _arrive(self, name: str, parameter: nn.Parameter) -> None:
        if not is_dynamo_compiling():
            self.has_seen_a_pass = True
            self._arrivals[name] = count = self._arrivals.get(name, 0) + 1
            if count == _MANY_PASSES:
                self._on_many_passes()


class Origin(NamedTuple):
    source: Source
    layer: str
    value: float  # NaN if there is one, else inf
    detail: str

    def describe(self) -> str:
        return f"the {self.source.replace('grad', 'gradient')} of {self.layer!r}"


class Alarm:
    """The alarm reports a watch's first NaN or inf. The worker owns it.

    If that value was harmless, as the -inf of a mask is, the first one elsewhere is reported too.
    """

    def __init__(
        self, backward: BackwardOrder, observer: Observer, statistics: Sequence[str]
    ) -> None:
        self._backward = backward
        self._observer = observer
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
        if not self._is_armed or all(each.is_finite for each in totals.values()):
            return None
        if self._harmless and (outputs := totals.get("output")) is not None:
            is_known = np.isin(outputs.layer, list(self._harmless)) & np.isinf(outputs.largest)
            largest = np.where(is_known, 0, outputs.largest)
            totals = {**totals, "output": outputs._replace(largest=largest)}
        origin = _find_origin(totals, parameters, modules, forward_order, self._backward)
        if origin is not None:
            self._is_armed = self._is_harmless(totals)
            if self._is_armed:
                outputs = totals["output"]
                self._harmless.update(outputs.layer[np.isinf(outputs.largest)].tolist())
        return origin

    def report(self, origin: Origin, step: int, worker: TaskHandler) -> None:
        """A callable `on_nonfinite` gets the name of a curve that shows the layer."""
        ours = (each for each in self._statistics if source_of(each) == origin.source)
        name = self._observer.name_for(next(ours, "update_ratio"), origin.layer)
        what = f"{origin.describe()} contains {origin.value} at step {step}"
        why = f", which is where it began ({origin.detail})"
        worker.report_origin((name, step, origin.value), what, why)
        self._observer.write_text("nonfinite", step, what + why)
        caption = f"first {origin.value}: {origin.describe()}, at step {step}"
        self._observer.mark = Mark(origin.layer, step, caption)

    @staticmethod
    def _is_harmless(totals: Mapping[Source, Totals]) -> bool:
        """Tell whether only outputs had infinities, and all gradients were finite."""
        return "grad" in totals and all(
            not np.isnan(each.largest).any() if source == "output" else each.is_finite
            for source, each in totals.items()
        )


def _find_origin(
    totals: Mapping[Source, Totals],
    parameters: Sequence[str],
    modules: Sequence[str],
    forward_order: Sequence[int] | None,
    backward: BackwardOrder,
) -> Origin | None:
    """Return the first bad output, or else a weight that was bad already, or else the bad gradient
    that is nearest to the loss.

    `forward_order` has the modules, if their outputs were not measured in that order.
    """
    bad = {source: np.flatnonzero(~np.isfinite(x.largest)) for source, x in totals.items()}
    bad_layers = {source: totals[source].layer[rows] for source, rows in bad.items() if len(rows)}
    weight = parameters[bad_layers["weight"].min()] if "weight" in bad_layers else None

    def origin(source: Source, names: Sequence[str], layer: int, remark: str) -> Origin:
        found = totals[source]
        row = bad[source][found.layer[bad[source]] == layer][0]
        count = f"{found.nonfinite[row]:,.0f}" if found.nonfinite[row] else "at least 1"
        detail = f"{count} of its {found.size[row]:,.0f} elements{remark}"
        return Origin(source, names[layer], found.largest.item(row), detail)

    if "output" in bad_layers:
        bad_modules = bad_layers["output"].tolist()
        first = next(filter(set(bad_modules).__contains__, forward_order or bad_modules))
        remark = "" if weight is None else f"; the weight {weight!r} was not finite before it"
        return origin("output", modules, first, remark)
    if weight is not None:
        return origin("weight", parameters, parameters.index(weight), ", before the step")
    if "grad" in bad_layers:
        names = [parameters[layer] for layer in np.sort(bad_layers["grad"]).tolist()]
        remark = f"; of {len(names):,} such gradients, it is nearest to the loss" * (len(names) > 1)
        return origin("grad", parameters, parameters.index(backward.nearest(names)), remark)
    return None
