"""A device for machines without one. CPU tensors take the device path, through the real ring, and
their copies and events finish only when the test says so."""

import threading

from asynclog.device import clocks, devices, transfers


class FakeDevice:
    def __init__(self, monkeypatch):
        self.events = []
        self.now_ms = 0.0  # its clock: `work` moves it
        self._running = False
        self._failed = False
        self._lock = threading.RLock()
        monkeypatch.setattr(devices, "is_host", lambda tensor: False)
        monkeypatch.setattr(devices, "record_event", lambda _: self.record())
        monkeypatch.setattr(transfers, "EventTransfer", self._delayed(transfers.EventTransfer))
        monkeypatch.setattr(devices, "device_in_use", lambda: None)
        monkeypatch.setattr(clocks, "_clocks", {None: FakeClock(self)})
        monkeypatch.setattr(clocks, "_cuda_clocks", {})

    def record(self, action=None):
        with self._lock:
            event = FakeEvent(self, action)
            if self._running:
                event.finish()
            else:
                self.events.append(event)
            return event

    @property
    def copies(self):
        """The unfinished copies into the ring, oldest first."""
        return [event for event in self.events if event.action and not event.finished]

    def work(self, ms):
        self.now_ms += ms

    def finish(self, copies=None):
        """Finish the oldest `copies`, or everything."""
        for event in list(self.events) if copies is None else self.copies[:copies]:
            event.finish()

    def resume(self):
        """From now on, everything finishes at once."""
        with self._lock:
            self._running = True
            self.finish()

    def fail(self):
        self._failed = True
        self.events.clear()

    def _delayed(self, portable):
        device = self

        class DelayedTransfer(portable):
            def copy(self, tensors, addresses, cell, stamp):
                cells = self._cells[cell : cell + len(addresses)]
                staging = portable(self._device, cells.clone())
                staging.copy(tensors, addresses, 0, stamp)
                return (device.record(lambda: cells.copy_(staging._cells)),)

        return DelayedTransfer


class FakeEvent:
    def __init__(self, device, action):
        self.action = action
        self.finished = False
        self.at_ms = device.now_ms
        self._device = device

    def finish(self):
        if self.action and not self.finished:
            self.action()
        self.finished = True

    def query(self):
        if self._device._failed:
            raise RuntimeError("CUDA error: device-side assert triggered")
        return self.finished


class FakeClock:
    device = "fake"

    def __init__(self, device):
        self.mark = device.record

    def milliseconds(self, start, end):
        return end.at_ms - start.at_ms if start.query() and end.query() else None

    def recycle(self, *marks):
        pass
