"""A device for machines without one. CPU tensors take the device path, through the real ring, and
their copies and events finish only when the test says so."""

import ctypes
import struct
from collections import defaultdict, deque
from functools import partial
from types import SimpleNamespace

from asynclog.capture import snapshots
from asynclog.core.locks import reentrant_lock
from asynclog.device import clocks, devices, downloads, driver, kernel, transfers

_NEEDLESS_FUNCTIONS = (
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
    "cuGetErrorName",
    "cuThreadExchangeStreamCaptureMode",
)


class FakeDevice:
    def __init__(self, monkeypatch, transfer="events"):
        self.events = []
        self.now_ms = 0.0  # its clock: `work` moves it
        self._running = False
        self._failed = False
        self._lock = reentrant_lock()
        monkeypatch.setattr(devices, "is_host", lambda tensor: False)
        monkeypatch.setattr(devices, "new_event", lambda _: FakeEvent(self))
        monkeypatch.setattr(devices, "stream_finder", lambda _: lambda: (0, None))
        monkeypatch.setattr(transfers, "Slot", FakeSlot)
        monkeypatch.setattr(downloads, "_in_flight", deque())
        monkeypatch.setattr(downloads, "_spare_slots", defaultdict(list))
        monkeypatch.setattr(devices, "device_in_use", lambda: None)
        monkeypatch.setattr(clocks, "_clocks", {None: FakeClock(self)})
        monkeypatch.setattr(clocks, "_cuda_clocks", {})
        monkeypatch.setattr(driver, "has_nvidia_gpu", lambda: transfer == "kernel")
        if transfer == "kernel":
            self.kernel = FakeKernel(self)
            monkeypatch.delenv("ASYNCLOG_KERNEL", raising=False)
            monkeypatch.setattr(driver, "is_nvidia", lambda _: True)
            monkeypatch.setattr(driver, "library", lambda keep_gil=False: self.kernel.library)
            monkeypatch.setattr(kernel, "load", lambda _: self.kernel)
            for module in (snapshots, transfers):
                monkeypatch.setattr(module, "raw_stream", lambda _: 0)

    def record(self, action=None):
        event = FakeEvent(self, action)
        event.record()
        return event

    def enqueue(self, event):
        with self._lock:
            if self._running:
                event.finish()
            else:
                self.events.append(event)

    @property
    def copies(self):
        """The unfinished copies into the ring, oldest first."""
        events = dict.fromkeys(self.events[::-1])  # one that is used again stands at its last place
        return [event for event in reversed(events) if event.action and not event.finished]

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


class FakeEvent:
    def __init__(self, device, action=None):
        self.action = action
        self.finished = False
        self.at_ms = device.now_ms
        self._device = device

    def record(self, stream=None):
        with self._device._lock:
            self.finished = False
            self._device.enqueue(self)

    def finish(self):
        if self.action and not self.finished:
            self.action()
        self.finished = True

    def query(self):
        if self._device._failed:
            raise RuntimeError("CUDA error: device-side assert triggered")
        return self.finished

    def synchronize(self):
        """The device gets as far as this event, and no further."""
        with self._device._lock:
            queued = self._device.events
            if not self.query():
                end = len(queued) - queued[::-1].index(self)
                for event in queued[:end]:
                    event.finish()
                del queued[:end]


class FakeClock:
    device = "fake"

    def __init__(self, device):
        self.mark = device.record

    def milliseconds(self, start, end):
        return end.at_ms - start.at_ms if start.query() and end.query() else None

    def try_mark(self):
        return None

    def recycle(self, marks):
        pass


class FakeSlot(transfers.Slot):
    """The copy reads its source at once, as later CPU ops do not wait. It writes at the event."""

    def __init__(self, memory, like):
        super().__init__(memory, like)
        self._real, self.target = self.target, self

    def copy_(self, source, non_blocking):
        self.event.action = partial(self._real.copy_, source.clone())

    def item(self):
        return self._real.item()


class FakeKernel(kernel.Kernel):
    """The driver's functions are Python's here, and so the extension can call them too."""

    def __init__(self, device):
        self._device = device
        self._context = ctypes.c_void_p(1)
        self._functions = dict.fromkeys(kernel._CAPACITIES, ctypes.c_void_p(2))
        self.spare_launches = defaultdict(dict)
        self.context = self._context.value  # that of the calling thread
        self.status = 0  # what a launch gives
        self.library = SimpleNamespace(
            cuLaunchKernelEx=_function(4, self._launch),
            cuStreamIsCapturing=_function(2, lambda *_: 1),  # the CPU has no side stream
            cuCtxGetCurrent=_function(1, self._current_context),
            **dict.fromkeys(_NEEDLESS_FUNCTIONS, lambda *_: 0),
        )

    def address_of(self, on_host):
        return on_host

    def _launch(self, config, function, arguments, extra):
        if not self.status:
            count, block = driver.LaunchConfig.from_address(config).block[0], _word_at(arguments)
            cell, stamp, *addresses = (ctypes.c_uint64 * (2 + count)).from_address(block)
            words = [_word_at(address & ~7) >> 8 * (address & 7) for address in addresses]
            parts = [part for word in words for part in (word % 2**32, stamp, word >> 32, stamp)]
            cells = struct.pack(f"<{len(parts)}I", *parts)
            self._device.record(partial(ctypes.memmove, cell, cells, len(cells)))
        return self.status

    def _current_context(self, context):
        ctypes.c_void_p.from_address(context).value = self.context
        return 0


def _function(pointer_count, body):
    @ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * pointer_count)
    def driver_function(*pointers):
        return body(*pointers)

    return driver_function


def _word_at(address):
    return ctypes.c_uint64.from_address(address).value
