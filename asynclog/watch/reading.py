"""Two tasks bring the worker a measurement: first its sums, and later its step."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from torch import Tensor

from asynclog.capture.recorder import Recorder
from asynclog.capture.step_clock import UNQUEUED
from asynclog.core.entries import NO_STEP, Entries, select
from asynclog.core.tasks import Task, TaskHandler
from asynclog.device import devices
from asynclog.device.downloads import HostCopy
from asynclog.watch.alarm import Alarm, Origin
from asynclog.watch.observer import Observer
from asynclog.watch.outputs import Passes
from asynclog.watch.statistics import Layers
from asynclog.watch.sums import Source, Sums
from asynclog.watch.totals import Download, Totals, take_totals, totals_of_one

# Below this scale, an overflow is not caused by the scale, and skipping cannot fix it.
_LEAST_USEFUL_SCALE = 2.0**-10
_EVEN_IF_SKIPPED = "weight", "output"  # the sources that count in a step that a scaler skips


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


class Route(NamedTuple):
    """All measurements of one watch pass through these objects."""

    recorder: Recorder
    observer: Observer
    alarm: Alarm
    arrived: list["_SumsTask"]  # in this tick, and not yet read. The worker owns the list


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
        self.origin: Origin | None = None  # once it is read
        m = measurement
        self.download = Download([*m.outputs, *m.sums.values()])  # by rising id, to save a sort
        self.nbytes, in_use = self.download.nbytes, self.download.devices
        self._scalars: dict[str, HostCopy] = {}
        for name in ("scale", "divisor", "found_inf"):
            if (tensor := getattr(m, name)) is not None:
                self._scalars[name] = HostCopy(tensor, is_private=False)  # a replay refills it
                in_use = in_use | devices.devices_of([tensor])
        self._events = list(map(devices.record_event, in_use))
        self._route = route
        self.layers = m.parameters, m.modules
        self._forward_order = next((x.forward_order for x in m.outputs if x.forward_order), None)
        self.time = time.time()
        self.is_skipped, self.divisor = m.was_skipped, 1.0  # until the scaler's numbers are read

    def has_arrived(self) -> bool:
        """Once it has, the reader asks no more, and the worker runs it in the same tick."""
        if has_arrived := all(event.query() for event in self._events):
            self._route.arrived.append(self)
        return has_arrived

    def run(self, worker: TaskHandler) -> None:
        """A tick's first task reads all of them, as NumPy takes little longer for many."""
        tasks = self._route.arrived.copy()
        self._route.arrived.clear()
        for _, alike in groupby(tasks, attrgetter("layers")):
            _read(list(alike), self._route.observer, worker)

    def read_scaler_and_search(self, totals: dict[Source, Totals]) -> None:
        """Set `is_skipped`, `divisor` and `origin`. `totals` is empty if all are finite."""
        scalars = {name: copy.take().item() for name, copy in self._scalars.items()}
        has_overflowed = "scale" in scalars and "grad" in totals and not totals["grad"].is_finite
        self.is_skipped |= bool(scalars.get("found_inf")) or has_overflowed
        self.divisor = scalars.get("divisor", 1)
        if self.is_skipped and scalars.get("scale", 1) >= _LEAST_USEFUL_SCALE:
            totals = {source: x for source, x in totals.items() if source in _EVEN_IF_SKIPPED}
        if totals:
            parameters, modules = (each.layer_names for each in self.layers)
            self.origin = self._route.alarm.search(totals, parameters, modules, self._forward_order)


def _read(tasks: Sequence[_SumsTask], observer: Observer, worker: TaskHandler) -> None:
    """Send the entries of measurements that have the same layers."""
    totals = take_totals([task.download for task in tasks])
    bad = {at for x in totals.values() for at in x.measurement[~np.isfinite(x.largest)].tolist()}
    for at, task in enumerate(tasks):
        task.read_scaler_and_search(totals_of_one(totals, at) if at in bad else {})
    with np.errstate(all="ignore"):
        for entries in _to_entries(tasks, totals):
            worker.send_layers(entries)
    numbers = [task.sequence_number for task in tasks if task.sequence_number is not None]
    worker.send_layers(observer.signals.all_is_sent(*numbers))


def _to_entries(tasks: Sequence[_SumsTask], totals: dict[Source, Totals]) -> Iterator[Entries]:
    """Yield each statistic's entries that make points. An entry's step is its sequence number."""
    numbers = np.array([NO_STEP if x.sequence_number is None else x.sequence_number for x in tasks])
    times, divisors, is_skipped = np.array([(x.time, x.divisor, x.is_skipped) for x in tasks]).T
    parameters, modules = tasks[0].layers
    for source, each in totals.items():
        at = each.measurement
        if source == "grad":
            each = each._replace(norm=each.norm / divisors[at], largest=each.largest / divisors[at])
        if source == "update":
            parts = [parameters.update_ratios(each, totals["weight"])]
        else:
            parts = list((modules if source == "output" else parameters).entries(source, each))
        steps = numbers if source in _EVEN_IF_SKIPPED else np.where(is_skipped, NO_STEP, numbers)
        steps, when = steps.take(at), times.take(at)
        makes_point = steps != NO_STEP
        for entries in parts:
            entries["step"], entries["time"] = steps, when
            yield select(entries, makes_point)
