"""Two tasks bring the worker a measurement: first its sums, and later its step."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from asynclog.capture.recorder import Recorder
from asynclog.capture.step_clock import UNQUEUED
from asynclog.core.entries import Entries, join
from asynclog.core.tasks import Task, TaskHandler
from asynclog.device import devices
from asynclog.device.downloads import HostCopy
from asynclog.watch.alarm import Alarm, Origin
from asynclog.watch.observer import Observer
from asynclog.watch.outputs import Passes
from asynclog.watch.statistics import Layers
from asynclog.watch.sums import Rows, Source, Sums
from asynclog.watch.totals import Download, Totals

# Below this scale, an overflow is not caused by the scale, and skipping cannot fix it.
_LEAST_USEFUL_SCALE = 2.0**-10


@dataclass
class Measurement:
    """This holds one optimizer step's sums on the device. Each replay of a graph refills it."""

    parameters: Layers
    modules: Layers
    outputs: list[Passes] = field(default_factory=list)
    sums: dict[Source, Sums] = field(default_factory=dict)  # of the parameters
    makes_points: bool = True  # if not, it is only searched for NaN
    # With a GradScaler:
    scale: Tensor | None = None
    divisor: Tensor | None = None  # the scale that was still in the gradients
    found_inf: Tensor | None = None  # if the scaler left the skipping to the optimizer
    was_skipped: bool = False

    def rows(self) -> dict[Source, list[Rows]]:
        rows = {source: sums.parts for source, sums in self.sums.items()}
        rows["output"] = [part for passes in self.outputs for part in passes.parts]
        return rows


class Route(NamedTuple):
    """All measurements of one watch go to these three objects."""

    recorder: Recorder
    observer: Observer
    alarm: Alarm


class DeferredStep:
    """The user's threads give this a measurement and its step, in either order."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self._step_task = _StepTask(route)

    def set_step(self, step: int, is_guess: bool) -> None:
        """The caller holds the queue's lock."""
        self._step_task.step, self._step_task.is_guess = step, is_guess
        self._submit_step()

    def send(self, measurement: Measurement) -> None:
        """Copy the sums to the host in stream order, and keep no tensor on the device."""
        recorder, sums = self._route.recorder, _SumsTask(measurement, self._route)
        with recorder.queue.lock:
            if measurement.makes_points:
                sums.sequence_number = next(self._route.observer.sequence_numbers)
            recorder.submit_once(sums)
            self._step_task.sums = sums
            self._submit_step()

    def _submit_step(self) -> None:
        if self._step_task.step is not None and self._step_task.sums is not None:
            self._route.recorder.submit_once(self._step_task)


class _StepTask(Task):
    position = UNQUEUED
    runs_first = True  # so that the origin of a NaN is reported before the NaN loss

    def __init__(self, route: Route) -> None:
        self.step: int | None = None
        self.is_guess = False
        self.sums: _SumsTask | None = None
        self._route = route

    def run(self, worker: TaskHandler) -> None:
        assert self.step is not None and self.sums is not None
        if (origin := self.sums.origin) is not None:
            self._route.alarm.report(origin, self.step, worker)
        if (number := self.sums.sequence_number) is not None:
            signals = self._route.observer.signals
            worker.send_layers(signals.step_is(number, self.step, self.is_guess))


class _SumsTask(Task):
    position = UNQUEUED
    runs_first = True  # so that it runs before its step's task

    def __init__(self, measurement: Measurement, route: Route) -> None:
        self.sequence_number: int | None = None  # if it makes points
        self.origin: Origin | None = None  # once it has run
        m, self._download = measurement, Download(measurement.rows())
        self.nbytes, in_use = self._download.nbytes, self._download.devices
        self._scalars: dict[str, HostCopy] = {}
        for name in ("scale", "divisor", "found_inf"):
            if (tensor := getattr(m, name)) is not None:
                self._scalars[name] = HostCopy(tensor, is_private=False)  # a replay refills it
                in_use = in_use | devices.devices_of([tensor])
        self._events = list(map(devices.record_event, in_use))
        self._route, self._parameters, self._modules = route, m.parameters, m.modules
        self._forward_order = next((x.forward_order for x in m.outputs if x.forward_order), None)
        self._was_skipped, self._time = m.was_skipped, time.time()

    def has_arrived(self) -> bool:
        return all(event.query() for event in self._events)

    def run(self, worker: TaskHandler) -> None:
        totals = self._download.take()
        scalars = {name: copy.take().item() for name, copy in self._scalars.items()}
        has_overflowed = "scale" in scalars and "grad" in totals and not totals["grad"].is_finite
        is_skipped = self._was_skipped or scalars.get("found_inf") or has_overflowed
        taken = {of: x for of, x in totals.items() if not is_skipped or of in ("weight", "output")}

        suspects = totals if scalars.get("scale", 1) < _LEAST_USEFUL_SCALE else taken
        layer_names = self._parameters.layer_names, self._modules.layer_names
        self.origin = self._route.alarm.search(suspects, *layer_names, self._forward_order)
        if self.sequence_number is not None:
            with np.errstate(all="ignore"):
                entries = join(self._to_entries(taken, scalars.get("divisor", 1)))
            entries["step"], entries["time"] = self.sequence_number, self._time
            worker.send_layers(entries)
            worker.send_layers(self._route.observer.signals.all_is_sent(self.sequence_number))

    def _to_entries(self, totals: dict[Source, Totals], divisor: float) -> Sequence[Entries]:
        parts: list[Entries] = []
        for source, each in totals.items():
            if source == "grad" and divisor != 1:
                each = each._replace(norm=each.norm / divisor, largest=each.largest / divisor)
            if source == "update":
                parts.append(self._parameters.update_ratios(each, totals["weight"]))
            else:
                layers = self._modules if source == "output" else self._parameters
                parts += layers.entries(source, each)
        return parts
