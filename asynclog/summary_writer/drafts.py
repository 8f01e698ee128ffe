"""A draft takes a value without waiting, and makes torch's `Summary` once it has arrived.

Each function returns None unless it is sure that torch accepts the form of the call.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, cast

import numpy as np
import torch
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import summary
from torch.utils.tensorboard._utils import convert_to_HWC

from asynclog.capture import media
from asynclog.capture.media import Draft
from asynclog.core.media import Histogram, Image
from asynclog.device import devices
from asynclog.device.ring import DTYPES
from asynclog.device.uploads import upload

# The numbers of channels that torch takes, by an image's axes in alphabetical order.
_CHANNELS = {"HW": (1,), "CHW": (1, 2, 3, 4), "CHNW": (1, 3)}
_LARGE = 2**22  # elements, of which torch's histogram makes copies at 8 bytes each


def scalar(tag: str, value: Any, **style: bool) -> Draft | None:
    if type(value) is float:
        return Draft([], partial(summary.scalar, tag, value, **style))
    tensor = _plain(value, tag) if torch.is_tensor(value) else None
    if tensor is None or tensor.numel() != 1:
        return None
    if devices.is_host(tensor):
        return scalar(tag, float(tensor.item()), **style)
    return _copied(tensor, partial(summary.scalar, tag, **style))


def image(tag: str, value: Any, axes: Any) -> Draft | None:
    tensor = _plain(value, tag)
    if tensor is None or not isinstance(axes, str) or len(axes) != tensor.ndim:
        return None
    channels = dict(zip(axes.upper(), tensor.shape, strict=False)).get("C", 1)
    if channels not in _CHANNELS.get("".join(sorted(axes.upper())), ()):
        return None
    is_a_copy = isinstance(value, np.ndarray)
    return Draft([tensor], partial(_image_summary, tag, axes), is_private=is_a_copy)


def histogram(tag: str, value: Any, bins: Any, max_bins: Any) -> Draft | None:
    """Values on the host are left to torch, which is no slower there, unless they are many."""
    tensor = _plain(value, tag) if torch.is_tensor(value) else None
    max_bins_fits = max_bins is None or (isinstance(max_bins, int | np.integer) and max_bins > 0)
    if tensor is None or not max_bins_fits:
        return None
    if devices.is_host(tensor) and (tensor.numel() <= _LARGE or isinstance(bins, str)):
        return None
    if isinstance(bins, str):  # NumPy's estimators need every element
        np.histogram_bin_edges([], bins)  # raises for one that does not exist
        return _copied(tensor, partial(summary.histogram, tag, bins=bins, max_bins=max_bins))

    if isinstance(bins, list) or np.ndim(bins):
        edges = _uploaded(tuple(bins.tolist() if hasattr(bins, "tolist") else bins), tensor.device)
    else:
        edges = _equal_edges(media.extremes(tensor), len(np.histogram_bin_edges([], bins)) - 1)
    counted, size = media.histogram(tensor, repr(tag), edges), tensor.numel()

    def finish(extremes: torch.Tensor, *parts: torch.Tensor) -> Any:
        finite = cast(Histogram, counted.finish(*parts))
        return _histogram_summary(tag, finite, extremes.tolist(), size, max_bins)

    tensors = [*counted.extremes, *counted.tensors]
    if not devices.is_host(tensor):
        return Draft(tensors, finish)
    try:
        made = finish(*tensors)
    except ValueError:
        return None  # torch then raises its own error, at the call
    return Draft([], lambda: made, made.ByteSize())


def widen(value: Any) -> Any:
    """NumPy lacks most narrow floats. torch makes bfloat16 a float16, which loses its range."""
    narrow = torch.is_tensor(value) and value.is_floating_point() and value.element_size() < 4
    return value.detach().float() if narrow else value


def _plain(value: Any, tag: str) -> torch.Tensor | None:
    """It raises for a tensor that is not safe to read, which torch does not check."""
    if isinstance(value, torch.Tensor):
        dense = value.layout is torch.strided and not (value.is_meta or value.is_nested)
        fits = dense and value.dtype in DTYPES and value.numel() > 0
    else:
        fits = type(value) is np.ndarray and value.dtype.char in "?bBhilefd" and value.size > 0
    return media.as_tensor(value, repr(tag)) if fits else None


def _copied(tensor: torch.Tensor, summarize: Callable[[Any], Any]) -> Draft:
    return Draft([tensor], lambda arrived: summarize(widen(arrived).numpy()))


def _image_summary(tag: str, axes: str, tensor: torch.Tensor) -> Any:
    """Do what torch's `summary.image` does, without its three float32 copies of the image."""
    if tensor.dtype is torch.uint8:
        pixels = tensor.numpy()
    else:
        pixels = np.empty(tensor.shape, np.uint8)
        for index in media.chunk_indices(tensor):
            values = widen(tensor[index]).numpy().astype(np.float32)
            pixels[index] = np.nan_to_num(values.clip(0, 1) * 255)
    pixels = convert_to_HWC(pixels, axes)
    height, width, channels = pixels.shape
    shape = {"height": height, "width": width, "colorspace": channels}
    encoded = {**shape, "encoded_image_string": Image(pixels).png()}
    return Summary(value=[{"tag": tag, "image": encoded}])


@lru_cache(maxsize=32)
def _uploaded(edges: tuple[float, ...], device: torch.device) -> torch.Tensor:
    checked = np.histogram_bin_edges([], edges)
    if len(checked) < 2:
        raise ValueError(f"bins={list(edges)} makes no bin: give at least two edges")
    return upload(torch.tensor(checked, dtype=devices.widest_float(device), device="cpu"), device)


def _equal_edges(extremes: torch.Tensor, count: int) -> torch.Tensor:
    """Use NumPy's own arithmetic, so that a value on an edge falls into the same bin."""
    low, high = extremes
    margin = (low == high) * 0.5
    low, high = low - margin, high + margin
    # CUDA would divide by a plain number through its reciprocal, which rounds differently.
    width = (high - low) / torch.full_like(low, count)
    lefts = torch.arange(count, dtype=low.dtype, device=low.device) * width + low
    return torch.cat([lefts, high[None]])


def _histogram_summary(
    tag: str, finite: Histogram, extremes: list[float], size: int, max_bins: int | None
) -> Any:
    """Join and trim the bins as torch does, with an empty one first."""
    counts, edges = finite.counts, finite.edges
    if max_bins is not None and len(counts) > max_bins:
        firsts = np.arange(0, len(counts), len(counts) // max_bins)
        counts, edges = np.add.reduceat(counts, firsts), np.append(edges[firsts], edges[-1])
    filled = np.flatnonzero(counts)
    if not len(filled):
        raise ValueError(f"no bin has any of its values, which span {extremes}")
    first, end = filled[0], filled[-1] + 1
    # torch's totals include NaN and inf. If there are any, the extremes are among them.
    others = [extreme for extreme in extremes if not math.isfinite(extreme)]
    return summary.histogram_raw(
        tag,
        min=extremes[0],
        max=extremes[1],
        num=size,
        sum=finite.sum + sum(others),
        sum_squares=finite.sum_squares + sum(map(abs, others)),
        bucket_limits=edges[first : end + 1].tolist(),
        bucket_counts=[0, *counts[first:end].tolist()],
    )
