"""Images are scaled to bytes on their device, and then laid out in a grid by the worker."""

import io
from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from asynclog.capture import media, protocols
from asynclog.capture.media import Draft, as_tensor
from asynclog.core.media import Image

_CHANNELS = (1, 3, 4)
_GRID_COLUMNS = 8
# A model's output overshoots its range a little. So a value is outside the range only beyond a
# margin, and the range is wrong only if more than a small fraction of the values are outside.
_MARGIN = 0.1
_MAX_CLIPPED_FRACTION = 0.05

Range = tuple[float, float]
Pixels = NDArray[np.uint8]


class _Batch(NamedTuple):
    tensor: torch.Tensor  # NHWC
    value_range: Range | None


def image(
    value: Any,
    what: str,
    layout: str | None,
    value_range: Range | None,
    warn_once: Callable[[Hashable, str], None],
) -> Draft:
    """Copy an image, a batch or a list. The worker warns if too much was clipped."""
    if value_range is not None and not value_range[0] < value_range[1]:
        raise ValueError(f"value_range of {what} is {value_range}: pass (black, white), rising")
    items, layout = _items(value, layout)
    batches = _joined([_batch(item, what, layout, value_range) for item in items])
    pixels, clipped = zip(*map(_to_bytes, batches), strict=True)
    counts = [count for count in clipped if count is not None]

    def finish(*arrived: torch.Tensor) -> Image:
        parts = [part.numpy() for part in arrived[len(counts) :]]
        fraction = sum(map(int, arrived[: len(counts)])) / sum(part.size for part in parts)
        if fraction > _MAX_CLIPPED_FRACTION:
            warn_once(
                ("clipped", what),
                f"{fraction:.0%} of the image {what} is clipped, as floats run from 0 or -1 to 1 "
                "and integers from 0 to 255: pass value_range=(black, white)",
            )
        return Image(_grid([tile for part in parts for tile in part]))

    floats = [media.extremes(each) for each, _ in batches if each.is_floating_point()]
    return Draft([*counts, *pixels], finish, is_private=True, extremes=floats)


def _items(value: Any, layout: str | None) -> tuple[list[Any], str | None]:
    """Return the images of a list, and their layout. A list of rows or channels is one image."""
    if not protocols.is_sequence(value) or not len(value):
        return [value], layout
    first = value[0]
    if protocols.is_pil_image(first) or protocols.is_figure(first):
        return list(value), None
    axes = getattr(first, "ndim", 0)
    if axes >= 2 and (layout is None or len(layout) == axes):
        return list(value), layout
    if axes >= 2 and layout and layout[0] in "Nn":
        return list(value), layout[1:]
    return [value], layout


def _batch(value: Any, what: str, layout: str | None, value_range: Range | None) -> _Batch:
    if protocols.is_figure(value):
        value = _render(value)
    if protocols.is_pil_image(value):
        value, own_range = _from_pil(value)
        layout, value_range = "HWC"[: value.ndim], value_range or own_range
    tensor = as_tensor(value, what)
    axes = _axes(tensor.shape, layout, what)
    for axis in "NC":
        if axis not in axes:
            tensor, axes = tensor[None], axis + axes
    tensor = tensor.permute([axes.index(axis) for axis in "NHWC"])
    if tensor.shape[3] not in _CHANNELS:
        raise ValueError(f"{what} has {tensor.shape[3]} channels: an image has 1, 3 or 4")
    return _Batch(tensor, value_range)


def _axes(shape: Sequence[int], axes: str | None, what: str) -> str:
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


def _render(figure: Any) -> Any:
    """Draw on the caller's thread: matplotlib is not thread-safe, and the figure may change."""
    from PIL.Image import open as open_picture

    while not hasattr(figure, "savefig"):  # axes, or the subfigure that holds them
        figure = figure.figure
    encoded = io.BytesIO()
    figure.savefig(encoded, format="png", pil_kwargs={"compress_level": 0})
    return open_picture(encoded)


def _from_pil(picture: Any) -> tuple[NDArray[Any], Range | None]:
    """Return grey, RGB or RGBA values, and their range if it is unusual for their dtype."""
    if picture.mode.startswith("I;16"):
        return np.asarray(picture), (0, 65535)
    if picture.mode in ("I", "F"):
        # These modes have no fixed range. PIL fills them with 8 or 16 bits, and users with 0 to 1.
        values = np.asarray(picture)
        top = values.max(initial=0, where=np.isfinite(values))
        return values, (0, 65535) if top > 2**9 else (0, 255) if top > 2 else None
    if picture.mode == "La":  # it converts to nothing else
        picture = picture.convert("LA")
    if picture.mode.endswith(("A", "a")) or "transparency" in picture.info:
        return np.asarray(picture.convert("RGBA")), None
    return np.asarray(picture.convert("L" if picture.mode in ("1", "L") else "RGB")), None


def _joined(batches: list[_Batch]) -> list[_Batch]:
    """Images that are alike become one batch, which takes fewer ops and gets one range."""
    forms = {(t.shape[1:], t.dtype, t.device, str(limits)) for t, limits in batches}
    if len(forms) > 1 or len(batches) == 1:
        return batches
    return [_Batch(torch.cat([batch.tensor for batch in batches]), batches[0].value_range)]


def _to_bytes(batch: _Batch) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return the pixels and, if the range was guessed, the number of values far outside it."""
    tensor, clipped = batch.tensor, None
    pixels = torch.empty(tensor.shape, dtype=torch.uint8, device=tensor.device)
    low: float | torch.Tensor
    if batch.value_range is not None:
        low, high = batch.value_range
    elif tensor.dtype is torch.uint8:
        return pixels.copy_(tensor), None
    elif tensor.dtype is torch.bool:
        low, high = 0, 1
    elif tensor.is_floating_point():
        (low, clipped), high = _black_level(tensor), 1
    else:
        low, high, clipped = 0, 255, _count_outside(tensor, 0, 255)
    factor = 255 / (high - low)
    for index in media.chunk_indices(tensor):
        scaled = (tensor[index].float() - low).mul_(factor)
        pixels[index] = scaled.nan_to_num_(0.0).clamp_(0, 255).round_()
    return pixels, clipped


def _black_level(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the value of black (0, or -1 if only that fits) and the count outside the range.

    The choice is made on the device, because an `if` in Python would wait for it.
    """
    from_zero, from_minus_one = _count_outside(values, 0, 1), _count_outside(values, -1, 1)
    allowed = _MAX_CLIPPED_FRACTION * values.numel()
    is_signed = (from_zero > allowed) & (from_minus_one <= allowed)
    return -is_signed.float(), torch.where(is_signed, from_minus_one, from_zero)


def _count_outside(values: torch.Tensor, low: float, high: float) -> torch.Tensor:
    margin = _MARGIN * (high - low)
    chunks = map(torch.Tensor.float, media.chunks(values))
    return reduce(torch.add, (((x < low - margin) | (x > high + margin)).sum() for x in chunks))


def _grid(tiles: list[Pixels]) -> Pixels:
    """Lay out the tiles row by row, in cells as large as the largest tile."""
    if len(tiles) == 1:
        return tiles[0]
    height, width, channels = np.max([tile.shape for tile in tiles], axis=0).tolist()
    columns = min(len(tiles), _GRID_COLUMNS)
    rows = -(-len(tiles) // columns)
    grid = np.zeros((rows * height, columns * width, channels), np.uint8)
    for index, tile in enumerate(tiles):
        top, left = index // columns * height, index % columns * width
        cell = grid[top : top + tile.shape[0], left : left + tile.shape[1]]
        cell[:, :, :3] = tile[:, :, :3]  # grey spreads over the three colours
        cell[:, :, 3:] = tile[:, :, 3:] if tile.shape[2] == 4 else 255
    return grid
