"""The worker reports a device that has stopped finishing its work, and reports its recovery.

Only a queued call that has not arrived is evidence, so a loop that logs nothing is never reported.
"""

import threading
import time
from collections import deque
from statistics import median
from time import monotonic

import torch.distributed as dist

from asynclog.capture.reader import QueueReader, Unfinished
from asynclog.core.entries import NO_STEP
from asynclog.core.media import GPU_HANG, GPU_RECOVERED, Media, Text
from asynclog.limits import GPU_HANG_S, GPU_HANG_STEPS
from asynclog.points.dispatcher import Dispatcher
from asynclog.runtime.diagnostics import Diagnostics

_RECENT_STEPS = 25
_LONGEST_TICK_S = 5.0  # after a longer one the process was suspended, and could not feed the device

# Of all pipelines in the process. The first to hang and the last to recover give the warnings.
_hung: set["HangDetector"] = set()
_lock = threading.Lock()


class HangDetector:
    """The worker owns it. Any thread may set `is_enabled`, before the first call is logged."""

    def __init__(
        self,
        reader: QueueReader,
        dispatcher: Dispatcher,
        diagnostics: Diagnostics,
        rank: int | None,
    ) -> None:
        self.is_enabled = True
        self._reader = reader
        self._dispatcher = dispatcher
        self._diagnostics = diagnostics
        self._rank = rank
        self._awaited: Unfinished | None = None
        self._waited_s = 0.0  # for that call
        self._lost = 0  # the reader's count, as of the last tick
        self._step = NO_STEP
        self._checked_at = self._stepped_at = 0.0
        self._step_seconds: deque[float] = deque(maxlen=_RECENT_STEPS)

    def check(self, step: int) -> None:
        """Call this at each tick, with the highest step that has arrived."""
        now, reader = monotonic(), self._reader
        if step != self._step:
            self._step_seconds.append(now - (self._stepped_at or now))
        if step != self._step or not self._stepped_at:
            self._step, self._stepped_at = step, now
        self._waited_s += min(now - self._checked_at, _LONGEST_TICK_S)
        self._checked_at = now
        if reader.unfinished is None or reader.unfinished != self._awaited:
            if self in _hung:
                self._end_hang(has_recovered=reader.lost == self._lost)
            self._awaited, self._waited_s, self._lost = reader.unfinished, 0.0, reader.lost
        elif self.is_enabled and self not in _hung and self._is_overdue():
            self._begin_hang(reader.unfinished)

    def _is_overdue(self) -> bool:
        usual_s = median(self._step_seconds or [0.0])
        return self._waited_s >= max(GPU_HANG_S, GPU_HANG_STEPS * usual_s)

    def _begin_hang(self, call: Unfinished) -> None:
        with _lock:
            is_first = not _hung
            _hung.add(self)
        # The earlier values of the call's own step may have arrived.
        step = self._step - (self._step == call.step)
        last = f"The last step that it finished is {step}" if step >= 0 else "It finished no step"
        text = f"seems to hang: a logged value has waited for it for {self._waited_s:.0f} s. {last}"
        self._announce(GPU_HANG, text, warns=is_first)

    def _end_hang(self, has_recovered: bool) -> None:
        """A device that has failed, or that `close` has given up on, gets a warning elsewhere."""
        with _lock:
            _hung.remove(self)
            is_last = not _hung
        if has_recovered:
            text = f"has recovered: the value arrived after {self._waited_s:.0f} s"
            self._announce(GPU_RECOVERED, text, warns=is_last)

    def _announce(self, name: str, text: str, warns: bool) -> None:
        rank = self._rank
        if rank is None and dist.is_available() and dist.is_initialized():
            rank = dist.get_rank()
        text = f"the GPU {text}" if rank is None else f"the GPU of rank {rank} {text}"
        notice = Media(name, self._step, time.time(), Text(text), len(text), is_automatic=True)
        self._dispatcher.announce(notice)
        if warns:
            self._diagnostics.warn(text)
