"""This task takes media, or a deferred call, from the device to the worker."""

import math
from collections.abc import Sequence

from asynclog.capture.media import Draft
from asynclog.core.media import Media
from asynclog.core.tasks import Task, TaskHandler
from asynclog.device import devices
from asynclog.device.downloads import HostCopy


class PendingMedia(Task):
    """The user's thread makes it, and the worker finishes it. Content of None is dropped."""

    _copies: Sequence[HostCopy] = ()
    _extremes: Sequence[HostCopy] = ()
    _events: Sequence[devices.Event] = ()

    def __init__(self, name: str, step: int, time: float, draft: Draft, nbytes: int) -> None:
        self.nbytes = nbytes
        self._envelope = name, step, time
        self._finish, self._result = draft.finish, draft.result
        if draft.tensors or draft.extremes:
            self._start_copies(draft)

    def has_arrived(self) -> bool:
        if self._result is not None:
            return self._result.query()
        return all(event.query() for event in self._events)

    def run(self, worker: TaskHandler) -> None:
        ends = [end for copy in self._extremes for end in copy.take().tolist()]
        ends += [] if self._result is None else self._result.extremes()
        nonfinite = next((end for end in reversed(ends) if not math.isfinite(end)), None)
        content = self._finish(*[copy.take() for copy in self._copies])
        if content is not None:
            media = Media(*self._envelope, content, self.nbytes)
            worker.send_media(media, self.position, nonfinite)

    def _start_copies(self, draft: Draft) -> None:
        in_use = devices.devices_of([*draft.tensors, *draft.extremes])
        for device in in_use:
            devices.refuse_capture(device)
        self._copies = [HostCopy(tensor.detach(), draft.is_private) for tensor in draft.tensors]
        self._extremes = [HostCopy(tensor, True) for tensor in draft.extremes]
        self._events = list(map(devices.record_event, in_use))
