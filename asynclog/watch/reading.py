"""One optimizer step's sums, on their way from the device to the worker."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from asynclog.capture.recorder import UNQUEUED, Recorder
from asynclog.core.entries import Entries, join
from asynclog.core.tasks import Task, TaskHandler
from asynclog.device import devices
from asynclog.device.downloads import HostCopy
from asynclog.watch.alarm import Alarm
from asynclog.watch.assembly import Signals
from asynclog.watch.origin import Origin
from asynclog.watch.outputs import Passes
from asynclog.watch.statistics import Layers, Source
from asynclog.watch.sums import Sums, Table, Totals, to_totals

# At a lower scale than this, an overflow is not the scale's doing, and skipping will not cure it.
_LEAST_USEFUL_SCALE = 2.0**-10


@dataclass
class Measurement:
    """On the device. That of a CUDA graph is filled anew by each replay."""

    parameters: Layers
    modules: Layers
    outputs: list[Passes] = field(default_factory=list)
    sums: dict[Source, Sums] = field(default_factory=dict)  # of the parameters
    makes_points: bool = True  # if not, it is only searched for NaN
    # What a GradScaler did.
    scale: Tensor | None = None
    divisor: Tensor | None = None  # that was still in the gradients
    found_inf: Tensor | None = None  # it left the skipping to the optimizer
    was_skipped: bool = False

    def tables(self) -> Iterator[tuple[Source, Table]]:
        for source, sums in self.sums.items():
            yield from ((source, table) for table in sums.tables)
        for passes in self.outputs:
            yield from (("output", table) for table in passes.tables)


class Route(NamedTuple):
    """What all readings of one watch have in common."""

    recorder: Recorder
    signals: Signals
    serials: Iterator[int]
    alarm: Alarm


class Ticket:
    """Joins a measurement and its step, which come in either order. For the user's threads."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self._note = _StepNote(route)

    def take_step(self, step: int, is_guess: bool) -> None:
        """Under the queue's lock."""
        self._note.step, self._note.is_guess = step, is_guess
        self._submit_note()

    def send(self, measurement: Measurement) -> None:
        """Copy it to the host, as it is in stream order. Nothing on the device is kept."""
        recorder, reading = self._route.recorder, _Reading(measurement, self._route)
        with recorder.queue.lock:
            if measurement.makes_points:
                reading.serial = next(self._route.serials)
            recorder.submit_once(reading)
            self._note.reading = reading
            self._submit_note()

    def _submit_note(self) -> None:
        if self._note.step is not None and self._note.reading is not None:
            self._route.recorder.submit_once(self._note)


class _StepNote(Task):
    position = UNQUEUED
    runs_first = True  # so that where a NaN began is told before the loss that it spoilt

    def __init__(self, route: Route) -> None:
        self.step: int | None = None
        self.is_guess = False
        self.reading: _Reading | None = None
        self._route = route

    def run(self, worker: TaskHandler) -> None:
        assert self.step is not None and self.reading is not None
        if (origin := self.reading.origin) is not None:
            self._route.alarm.sound(origin, self.step, worker)
        if (serial := self.reading.serial) is not None:
            worker.send_layers(self._route.signals.step_is(serial, self.step, self.is_guess))


class _Reading(Task):
    position = UNQUEUED
    runs_first = True  # as its note does

    def __init__(self, measurement: Measurement, route: Route) -> None:
        self.serial: int | None = None  # if it makes points
        self.origin: Origin | None = None  # once it has run
        m, tables = measurement, [each for each in measurement.tables() if each[1].rows]
        of_scaler = {"scale": m.scale, "divisor": m.divisor, "found_inf": m.found_inf}
        scalars = {name: x for name, x in of_scaler.items() if x is not None}
        tensors = [*(table.sums for _, table in tables), *scalars.values()]
        self.nbytes = sum(tensor.nbytes for tensor in tensors)
        # No tensor is private: a graph's are written again.
        self._tables = [(source, HostCopy(x.sums, False), x.rows) for source, x in tables]
        self._scalars = {name: HostCopy(x, False) for name, x in scalars.items()}
        self._events = list(map(devices.record_event, devices.devices_of(tensors)))
        self._route, self._parameters, self._modules = route, m.parameters, m.modules
        self._forward_order = next((x.forward_order for x in m.outputs if x.forward_order), None)
        self._was_skipped, self._time = m.was_skipped, time.time()

    def has_arrived(self) -> bool:
        return all(event.query() for event in self._events)

    def run(self, worker: TaskHandler) -> None:
        totals = self._take_totals()
        scalars = {name: copy.take().item() for name, copy in self._scalars.items()}
        has_overflowed = "scale" in scalars and "grad" in totals and totals["grad"].nonfinite.any()
        is_skipped = self._was_skipped or scalars.get("found_inf") or has_overflowed
        taken = {of: x for of, x in totals.items() if not is_skipped or of in ("weight", "output")}

        suspects = totals if scalars.get("scale", 1) < _LEAST_USEFUL_SCALE else taken
        titles = self._parameters.layer_names, self._modules.layer_names
        self.origin = self._route.alarm.search(suspects, *titles, self._forward_order)
        if self.serial is not None:
            with np.errstate(all="ignore"):
                entries = join(self._to_entries(taken, scalars.get("divisor", 1)))
            entries["step"], entries["time"] = self.serial, self._time
            worker.send_layers(entries)
            worker.send_layers(self._route.signals.all_is_sent(self.serial))

    def _take_totals(self) -> dict[Source, Totals]:
        by_source: dict[Source, list[Table]] = {}
        for source, copy, rows in self._tables:
            by_source.setdefault(source, []).append(Table(copy.take(), rows))
        self._tables = []  # its note may keep this for long
        return {source: to_totals(tables) for source, tables in by_source.items()}

    def _to_entries(self, totals: dict[Source, Totals], divisor: float) -> Sequence[Entries]:
        parts: list[Entries] = []
        for source, each in totals.items():
            if source == "grad":
                each = each._replace(norm=each.norm / divisor, largest=each.largest / divisor)
            if source == "update":
                parts.append(self._parameters.update_ratios(each, totals["weight"]))
            else:
                layers = self._modules if source == "output" else self._parameters
                parts += layers.entries(source, each)
        return parts
