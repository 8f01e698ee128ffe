"""torch's `SummaryWriter`, without the waits.

Plain scalars take the logger's fast path. Histograms are counted on the device. For the other
methods that take tensors, those are copied without waiting, and torch's own method runs later, on
the sink's thread, which is what makes the data the same.
"""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils import tensorboard

from asynclog.capture import media, validation
from asynclog.capture.media import Draft
from asynclog.capture.torch_compile import uncompiled
from asynclog.core.batch import Batch
from asynclog.core.media import Histogram, Media
from asynclog.core.state import CloseReason, State
from asynclog.delivery.dispatcher import UNMERGED
from asynclog.device import devices
from asynclog.engine.pipeline import Pipeline
from asynclog.errors import Rejected
from asynclog.limits import MAX_NAME_LENGTH, MAX_NAMES, MAX_STEP
from asynclog.sinks.base import check_count
from asynclog.sinks.tensorboard.given import GivenWriter
from asynclog.sinks.tensorboard.records import ScalarEncoder

_Stock = tensorboard.SummaryWriter


class SummaryWriter(tensorboard.SummaryWriter):
    """A drop-in for `torch.utils.tensorboard.SummaryWriter`.

    `add_scalar`, `add_scalars`, `add_histogram`, `add_image` and `add_images` take CUDA tensors
    without waiting. As with torch, each call makes its own point: nothing is averaged.
    """

    def __init__(
        self,
        log_dir: Any = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: int = 120,
        filename_suffix: str = "",
    ) -> None:
        super().__init__(log_dir, comment, purge_step, max_queue, flush_secs, filename_suffix)
        self._default_edges: dict[torch.device, int | torch.Tensor] = {}
        self._pipeline: Pipeline | None = None
        self._open()

    @uncompiled
    def add_scalar(
        self,
        tag: str,
        scalar_value: Any,
        global_step: Any = None,
        walltime: float | None = None,
        new_style: bool = False,
        double_precision: bool = False,
    ) -> None:
        pipeline = self._pipeline or self._open()
        step = global_step if type(global_step) is int else _to_step(global_step)
        has_id = pipeline.names.find(tag) is not None or _gets_id(tag, pipeline)
        if has_id and not new_style and 0 <= step <= MAX_STEP and type(scalar_value) is not dict:
            pipeline.recorder.record(scalar_value, step, tag, 1, 0, walltime)
            return
        options = {"new_style": new_style, "double_precision": double_precision}
        add = partial(_Stock.add_scalar, self, tag, **options)
        self._defer(add, _later([_one_element(scalar_value, tag)], _only), step, walltime)

    @uncompiled
    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        tags = list(tag_scalar_dict)
        values = [_one_element(tag_scalar_dict[tag], f"{main_tag}/{tag}") for tag in tags]
        draft = _later(values, lambda *arrays: dict(zip(tags, arrays, strict=True)))
        self._defer(partial(_Stock.add_scalars, self, main_tag), draft, global_step, walltime)

    @uncompiled
    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: Any = None,
        bins: Any = "tensorflow",
        walltime: float | None = None,
        max_bins: int | None = None,
    ) -> None:
        tensor = media.as_tensor(values, repr(tag))
        if isinstance(bins, str) and bins != "tensorflow":  # NumPy's estimators need every element
            add = partial(_Stock.add_histogram, self, tag, bins=bins, max_bins=max_bins)
            self._defer(add, _later([tensor], _only), global_step, walltime)
            return
        draft = media.histogram(tensor, repr(tag), self._edges(bins, tensor.device))
        self._defer(partial(self._add_counted, tag, max_bins), draft, global_step, walltime)

    @uncompiled
    def add_image(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        dataformats: str = "CHW",
    ) -> None:
        tensor = media.as_tensor(img_tensor, repr(tag))
        media.image_axes(tensor.shape, dataformats, repr(tag))
        add = partial(_Stock.add_image, self, tag, dataformats=dataformats)
        self._defer(add, _later([tensor], _only), global_step, walltime)

    def add_images(
        self,
        tag: str,
        img_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        dataformats: str = "NCHW",
    ) -> None:
        SummaryWriter.add_image(self, tag, img_tensor, global_step, walltime, dataformats)

    def flush(self) -> None:
        if self._pipeline is not None:
            self._pipeline.flush()

    def close(self) -> None:
        if self._pipeline is not None:
            self._pipeline.close(CloseReason.REQUESTED)
            if self._pipeline.state is State.ORPHANED:
                return  # torch's close would wait for a thread that the fork left behind
            self._pipeline = None
        super().close()

    def __del__(self) -> None:
        if pipeline := getattr(self, "_pipeline", None):
            pipeline.close(CloseReason.COLLECTED)

    def _open(self) -> Pipeline:
        """As with torch, writing to a closed writer opens it again."""
        self._get_file_writer()
        self._pipeline = Pipeline([_IntoWriter(self)], every=UNMERGED)
        return self._pipeline

    def _defer(self, add: Callable[..., None], draft: Draft, step: Any, when: float | None) -> None:
        """Have the sink's thread call `add` with the draft's content."""
        step = _to_step(step)
        call = partial(add, global_step=step, walltime=time.time() if when is None else when)
        deferred = draft._replace(finish=lambda *arrived: partial(call, draft.finish(*arrived)))
        (self._pipeline or self._open()).recorder.record_media("", step, deferred)

    def _edges(self, bins: Any, device: torch.device) -> int | torch.Tensor:
        if isinstance(bins, str):
            if device not in self._default_edges:
                self._default_edges[device] = self._edges(self.default_bins, device)
            return self._default_edges[device]
        if np.ndim(bins) == 0:
            return check_count(bins, "bins")
        edges = np.array(bins, np.float64)
        if edges.ndim != 1 or len(edges) < 2 or (np.diff(edges) < 0).any():
            raise ValueError("bins must be a count, the name of an estimator, or rising edges")
        return devices.upload(torch.from_numpy(edges), device)

    def _add_counted(
        self, tag: str, max_bins: int | None, histogram: Histogram, **when: Any
    ) -> None:
        """With the bins joined and trimmed as torch does it, an empty one first."""
        counts, edges = histogram.counts, histogram.edges
        if max_bins is not None and len(counts) > max_bins:
            firsts = np.arange(0, len(counts), len(counts) // max_bins)
            counts, edges = np.add.reduceat(counts, firsts), np.append(edges[firsts], edges[-1])
        filled = np.flatnonzero(counts)
        if len(filled):
            first, end = filled[0], filled[-1] + 1
            _Stock.add_histogram_raw(
                self,
                tag,
                histogram.min,
                histogram.max,
                histogram.finite,
                histogram.sum,
                histogram.sum_squares,
                edges[first : end + 1].tolist(),
                [0, *counts[first:end].tolist()],
                **when,
            )


class _IntoWriter:
    """The sink. Its media are calls that are waiting to be made."""

    def __init__(self, writer: SummaryWriter) -> None:
        self._given = GivenWriter(writer)
        self._encoder = ScalarEncoder()
        self.flush = self._given.flush

    def write(self, batch: Batch) -> None:
        self._given.append(self._encoder.encode(batch))

    def write_media(self, media: Media) -> None:
        try:
            media.content()  # type: ignore[operator]
        except (ValueError, AssertionError) as error:
            raise Rejected(str(error)) from error


def _to_step(step: Any) -> int:
    if isinstance(step, torch.Tensor) and not step.is_cpu:
        validation.check_step(step, "global_step")
    return 0 if step is None else int(step)


def _gets_id(tag: str, pipeline: Pipeline) -> bool:
    """torch has no limits on tags, so those past ours go the slow way."""
    return 0 < len(tag) <= MAX_NAME_LENGTH and len(pipeline.names.table) < MAX_NAMES


def _one_element(value: Any, tag: str) -> torch.Tensor:
    plain = validation.plain(value, repr(tag))
    return (
        plain
        if torch.is_tensor(plain)
        else torch.tensor(float(plain), dtype=torch.float64, device="cpu")
    )


def _later(tensors: list[torch.Tensor], arrange: Callable[..., object]) -> Draft:
    """A draft whose content is the tensors as arrays, put together by `arrange`."""

    def as_array(tensor: torch.Tensor) -> Any:
        narrow = tensor.is_floating_point() and tensor.element_size() < 4  # NumPy lacks most
        return (tensor.float() if narrow else tensor).numpy()

    return Draft(tensors, lambda *arrived: arrange(*map(as_array, arrived)))


def _only(array: Any) -> Any:
    return array
