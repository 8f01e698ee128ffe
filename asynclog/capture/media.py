"""Snapshots of media. Each kind is device work now, and a function that finishes on the worker."""

import argparse
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from asynclog.capture.validation import plain_tensor
from asynclog.core.media import Config, Histogram, Image, Text
from asynclog.device import devices
from asynclog.limits import MAX_NESTING, MAX_VALUES_PER_CALL

MAX_BINS = 512  # wandb's limit
_CHUNK = 2**23  # elements at a time: bounds the temporaries, and float32 counts this far exactly
_GRID_COLUMNS = 8
_CHANNELS = (1, 3, 4)


class Draft(NamedTuple):
    """Content in the making: `finish` gets host copies of `tensors`, and gives the content."""

    tensors: Sequence[torch.Tensor]
    finish: Callable[..., object]
    nbytes: int = 0  # besides the tensors


def as_tensor(value: Any, what: str) -> torch.Tensor:
    """A plain tensor with at least one element, that work may be queued on."""
    if not isinstance(value, torch.Tensor):
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            raise TypeError(f"{what} is of type {type(value).__name__}: pass a tensor or an array")
        value = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    tensor = plain_tensor(value, what).detach()
    if not tensor.numel():
        raise ValueError(f"{what} has no elements: skip empty tensors")
    devices.refuse_capture(tensor.device)
    devices.protect_from_reuse((tensor,), tensor.device)
    return tensor


def histogram(value: Any, what: str, bins: int | torch.Tensor) -> Draft:
    """Count on the device, into equal bins over the finite range or between the given edges."""
    tensor = as_tensor(value, what)
    wide = torch.float32 if tensor.device.type == "mps" else torch.float64
    chunks = tensor.reshape(-1).split(_CHUNK)

    def moments(chunk: torch.Tensor) -> torch.Tensor:
        finite = chunk.nan_to_num(0.0, 0.0, 0.0)
        low = chunk.nan_to_num(math.inf, math.inf, math.inf).min()
        high = chunk.nan_to_num(-math.inf, -math.inf, -math.inf).max()
        count = chunk.isfinite().sum().to(wide)
        return torch.stack([low, high, finite.sum(), finite.square().sum(), count])

    parts = torch.stack([moments(chunk.to(wide)) for chunk in chunks])
    low, high, sums = parts[:, 0].min(), parts[:, 1].max(), parts[:, 2:].sum(0)
    edges = _equal_edges(low, high, bins) if isinstance(bins, int) else bins.to(wide)
    counts = torch.stack([_count(chunk.to(wide), edges) for chunk in chunks]).sum(0)

    def finish(edges: torch.Tensor, counts: torch.Tensor, totals: torch.Tensor) -> Histogram:
        low, high, total, squares, finite = totals.tolist()
        low, high = (low, high) if finite else (0.0, 0.0)
        bounds = edges.numpy().astype(np.float64)
        return Histogram(bounds, counts.numpy(), low, high, total, squares, int(finite))

    return Draft([edges, counts, torch.cat([low[None], high[None], sums])], finish)


def _equal_edges(low: torch.Tensor, high: torch.Tensor, bins: int) -> torch.Tensor:
    low, high = low.nan_to_num(0.0, 0.0, 0.0), high.nan_to_num(0.0, 0.0, 0.0)
    margin = (low == high) * 0.5  # as NumPy does for a constant
    low, high = low - margin, high + margin
    inner = torch.arange(bins, dtype=low.dtype, device=low.device) * (high / bins - low / bins)
    return torch.cat([inner + low, high[None]])


def _count(chunk: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
    """As np.histogram: a bin holds its left edge, and the last one its right edge too."""
    bins = len(edges) - 1
    index = torch.bucketize(chunk, edges[1:-1], out_int32=True, right=True)
    index.masked_fill_(~((chunk >= edges[0]) & (chunk <= edges[-1])), bins)
    if chunk.is_cuda:
        # bincount would wait, to learn its size. Deterministic mode allows histc for integers.
        return torch.histc(index, bins + 1, 0, bins + 1)[:bins].long()
    if devices.is_host(chunk):
        return torch.bincount(index, minlength=bins + 1)[:bins]
    return torch.histc(index + 0.5, bins + 1, 0, bins + 1)[:bins].long()


def image(
    value: Any, what: str, axes: str | None, value_range: tuple[float, float] | None
) -> Draft:
    """Scale to bytes on the device, so that the least is copied."""
    tensor = as_tensor(value, what)
    axes = image_axes(tensor.shape, axes, what)
    for axis in "NC":
        if axis not in axes:
            tensor, axes = tensor[None], axis + axes
    tensor = tensor.permute([axes.index(axis) for axis in "NHWC"])
    if tensor.shape[3] not in _CHANNELS:
        raise ValueError(f"{what} has {tensor.shape[3]} channels: an image has 1, 3 or 4")
    is_fraction = tensor.is_floating_point() or tensor.dtype is torch.bool
    low, high = value_range or (0, 1 if is_fraction else 255)
    if not low < high:
        raise ValueError(f"value_range of {what} is {value_range}: pass (black, white), rising")
    scaled = (tensor.float() - low) * (255 / (high - low))
    pixels = scaled.nan_to_num_(0.0).clamp_(0, 255).round_().to(torch.uint8).contiguous()
    return Draft([pixels], lambda pixels: Image(_grid(pixels.numpy())))


def image_axes(shape: Sequence[int], axes: str | None, what: str) -> str:
    if axes is None and len(shape) in (2, 3, 4):
        if len(shape) == 2:
            return "HW"
        channels_last = shape[-3] not in _CHANNELS and shape[-1] in _CHANNELS
        return ("NHWC" if channels_last else "NCHW")[-len(shape) :]
    given = (axes or "").upper()
    if not (len(set(given)) == len(given) == len(shape) and set("HW") <= set(given) <= set("NCHW")):
        raise ValueError(
            f"{what} has shape {tuple(shape)} and layout {axes!r}: an image is HW, CHW or HWC, "
            "and a batch NHW, NCHW or NHWC"
        )
    return given


def _grid(images: NDArray[np.uint8]) -> NDArray[np.uint8]:
    count, height, width, channels = images.shape
    columns = min(count, _GRID_COLUMNS)
    padded = np.pad(images, [(0, -count % columns), (0, 0), (0, 0), (0, 0)])
    tiles = padded.reshape(-1, columns, height, width, channels)
    return tiles.swapaxes(1, 2).reshape(-1, columns * width, channels)


def text(value: object, what: str) -> Draft:
    if not isinstance(value, str):
        raise TypeError(f"{what} is of type {type(value).__name__}: pass a string")
    content = Text(_encodable(value))
    return Draft([], lambda: content, len(value))


def config(value: Any) -> Draft:
    """Copy a mapping, a dataclass or parsed arguments. What JSON cannot hold becomes text."""
    tensors: list[torch.Tensor] = []
    copied = _copy(value, tensors, 0, iter(range(10 * MAX_VALUES_PER_CALL)))
    if not isinstance(copied, dict):
        raise TypeError(f"a config is a mapping, a dataclass or a Namespace, not {value!r:.60}")

    def fill(node: Any, arrived: Sequence[torch.Tensor]) -> Any:
        if isinstance(node, dict):
            return {key: fill(inner, arrived) for key, inner in node.items()}
        if isinstance(node, list):
            return [fill(inner, arrived) for inner in node]
        return arrived[node[0]].tolist() if isinstance(node, tuple) else node

    return Draft(tensors, lambda *arrived: Config(fill(copied, arrived)), len(repr(copied)))


def _copy(value: Any, tensors: list[torch.Tensor], depth: int, budget: Iterator[int]) -> Any:
    """In the copy, a tensor is a tuple that holds its index in `tensors`."""
    if depth > MAX_NESTING or next(budget, None) is None:
        raise ValueError(
            f"the config is nested more than {MAX_NESTING} deep, contains itself, or has more "
            f"than {10 * MAX_VALUES_PER_CALL:,} parts: pass only the settings"
        )
    if isinstance(value, argparse.Namespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, torch.Tensor):
        tensors.append(plain_tensor(value, "a tensor in the config"))
        return (len(tensors) - 1,)
    if isinstance(value, Mapping):
        return {_encodable(str(k)): _copy(v, tensors, depth + 1, budget) for k, v in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_copy(inner, tensors, depth + 1, budget) for inner in value]
    return value if type(value) in (bool, int, float, type(None)) else _encodable(str(value))


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
