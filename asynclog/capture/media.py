"""Logging media has two parts: device work now, and a function that the worker calls later.

Histograms and text are here. Images, configs and wandb objects each have their own module.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from asynclog.capture.validation import (
    contiguous_in_any_order,
    is_plain_dense,
    plain_tensor,
    to_tensor,
)
from asynclog.core.media import Histogram, Media, Text
from asynclog.core.tasks import Task, TaskHandler
from asynclog.device import devices, driver, reuse
from asynclog.device import histogram as kernel
from asynclog.device.downloads import HostCopy

# Work on a tensor takes temporaries of several times its size, so it is done a chunk at a time.
_CHUNK = 2**23  # the most elements in a chunk; float32 counts this far exactly
_HOST_CHUNK = 2**18
_SHORTEST_DEVICE_CHUNK = 2**21  # on a device, each chunk costs the loop several launches
_DEVICE_CHUNKS = 8
_COMPARABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64)


class Draft(NamedTuple):
    """A draft is unfinished media. `finish` takes host copies of `tensors`, and returns content."""

    tensors: Sequence[torch.Tensor]
    finish: Callable[..., object]
    nbytes: int = 0  # besides the tensors
    is_private: bool = False  # the user cannot change the tensors, so they need no snapshot
    extremes: Sequence[torch.Tensor] = ()  # min and max of each input, for `on_nonfinite`
    result: kernel.Result | None = None  # our kernels' output, which replaces `tensors`


def as_tensor(value: Any, what: str) -> torch.Tensor:
    """Return a plain tensor with at least one element, on which it is safe to queue work."""
    if not isinstance(value, torch.Tensor):
        value = to_tensor(value, what)
    tensor = plain_tensor(value, what).detach()
    if not tensor.numel():
        raise ValueError(f"{what} has no elements: skip empty tensors")
    devices.refuse_capture(tensor.device)
    reuse.protect(tensor)
    return tensor


def chunks(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Split the tensor into views, whatever its strides."""
    return [tensor[index] for index in chunk_indices(tensor)]


def chunk_indices(tensor: torch.Tensor) -> Iterator[tuple[slice, ...]]:
    on_device = max(tensor.numel() // _DEVICE_CHUNKS, _SHORTEST_DEVICE_CHUNK)
    return _tile(tensor.shape, min(_HOST_CHUNK if devices.is_host(tensor) else on_device, _CHUNK))


def _tile(shape: Sequence[int], max_size: int) -> Iterator[tuple[slice, ...]]:
    if math.prod(shape) <= max_size:
        yield ()
        return
    rows = max(max_size // math.prod(shape[1:]), 1)
    for start in range(0, shape[0], rows):
        for rest in _tile(shape[1:], max_size):
            yield slice(start, start + rows), *rest


def extremes(tensor: torch.Tensor) -> torch.Tensor:
    """Return the minimum and the maximum. Both are NaN if any element is NaN."""
    wide = devices.widest_float(tensor.device)
    dtype = tensor.dtype if tensor.dtype in _COMPARABLE else wide
    found = _for_each_chunk(lambda chunk: torch.stack(chunk.to(dtype).aminmax()), tensor)
    return (found[0] if len(found) == 1 else torch.stack(found.aminmax())).to(wide)


def _for_each_chunk(
    function: Callable[[torch.Tensor], torch.Tensor], tensor: torch.Tensor
) -> torch.Tensor:
    """Apply the function to each chunk, and stack the results.

    A list of results would fragment the host's heap: each result would take part of a freed
    temporary's memory, so the heap would grow by one temporary for every chunk.
    """
    first, *others = chunks(tensor)
    results = function(first)[None]
    if others:
        results = results.repeat(1 + len(others), 1)
        for row, chunk in enumerate(others, 1):
            results[row] = function(chunk)
    return results


def kernel_histogram(value: Any, what: str, bins: int) -> Draft:
    """Do the same as `histogram`, but with our kernels if they can read the value."""
    if isinstance(value, torch.Tensor) and value.is_cuda and value.dtype in kernel.TYPES:
        is_usual = is_plain_dense(value) and not value.is_neg()
        tensor = value if is_usual else contiguous_in_any_order(as_tensor(value, what))
        if (counter := kernel.load(tensor.get_device())) is not None:
            try:
                result = counter.start(tensor, bins)
                return Draft((), result.take, kernel.RESULT_BYTES, True, (), result)
            except driver.DriverError:  # if the device has failed, torch raises a clearer error
                pass
    return histogram(value, what, bins)


def histogram(value: Any, what: str, bins: int | torch.Tensor) -> Draft:
    """Count on the device, into equal bins over the finite range or between the given edges."""
    tensor = as_tensor(value, what)
    wide = devices.widest_float(tensor.device)

    def widened(chunk: torch.Tensor) -> torch.Tensor:
        return chunk.to(wide, memory_format=torch.contiguous_format).reshape(-1)

    def moments(chunk: torch.Tensor) -> torch.Tensor:
        low = chunk.nan_to_num(math.inf, math.inf, math.inf).min()
        high = chunk.nan_to_num(-math.inf, -math.inf, -math.inf).max()
        count = chunk.isfinite().sum().to(wide)
        finite = chunk.nan_to_num(0.0, 0.0, 0.0)
        return torch.stack([low, high, finite.sum(), finite.square_().sum(), count])

    parts = _for_each_chunk(lambda chunk: moments(widened(chunk)), tensor)
    low, high, sums = parts[:, 0].min(), parts[:, 1].max(), parts[:, 2:].sum(0)
    edges = _equal_edges(low, high, bins) if isinstance(bins, int) else bins.to(wide)
    counts = _for_each_chunk(lambda chunk: _count(widened(chunk), edges), tensor).sum(0)

    def finish(edges: torch.Tensor, counts: torch.Tensor, totals: torch.Tensor) -> Histogram:
        low, high, total, squares, finite = totals.tolist()
        low, high = (low, high) if finite else (0.0, 0.0)
        bounds = edges.numpy().astype(np.float64)
        return Histogram(bounds, counts.numpy(), low, high, total, squares, int(finite))

    totals = torch.cat([low[None], high[None], sums])
    return Draft([edges, counts, totals], finish, extremes=[extremes(tensor)])


def _equal_edges(low: torch.Tensor, high: torch.Tensor, bins: int) -> torch.Tensor:
    low, high = low.nan_to_num(0.0, 0.0, 0.0), high.nan_to_num(0.0, 0.0, 0.0)
    margin = (low == high) * 0.5  # as NumPy does for a constant
    low, high = low - margin, high + margin
    inner = torch.arange(bins, dtype=low.dtype, device=low.device) * (high / bins - low / bins)
    return torch.cat([inner + low, high[None]])


def _count(chunk: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
    """Count as np.histogram does: a bin includes its left edge, and the last bin both edges."""
    bins = len(edges) - 1
    index = torch.bucketize(chunk, edges[1:-1], out_int32=True, right=True)
    index.masked_fill_(~((chunk >= edges[0]) & (chunk <= edges[-1])), bins)
    if chunk.is_cuda:
        # bincount would wait, to learn its size. Deterministic mode allows histc for integers.
        return torch.histc(index, bins + 1, 0, bins + 1)[:bins].long()
    if devices.is_host(chunk):
        return torch.bincount(index, minlength=bins + 1)[:bins]
    return torch.histc(index + 0.5, bins + 1, 0, bins + 1)[:bins].long()


def text(value: object, what: str) -> Draft:
    if not isinstance(value, str):
        raise TypeError(f"{what} is of type {type(value).__name__}: pass a string")
    content = Text(encodable(value))
    return Draft([], lambda: content, len(value))


def encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


class PendingMedia(Task):
    """The user's thread makes this task, and the worker finishes it. None content is dropped."""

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
