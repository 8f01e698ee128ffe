"""This module computes the sums of sums.cu with torch ops, on any device. None of them waits.

Each sum is a pass of its own over the elements, so only those that are wanted are taken.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from asynclog.capture.validation import contiguous_in_any_order
from asynclog.device import devices
from asynclog.device.torch_private import divide_each, norm_of_each

# A tensor's sums form a row with these columns. If NANS or INFINITIES is above 0, the first three
# mean nothing. Torch ops on a device leave those two at 0: a bad element then counts as NONZERO,
# and makes SQUARES and LARGEST NaN or inf.
COLUMNS = SQUARES, SCALED_SQUARES, LARGEST, NONZERO, NANS, INFINITIES = range(6)
# Elements are divided by this for SCALED_SQUARES, which is used if SQUARES has overflowed.
DIVISORS = {torch.float64: 2.0**600, torch.float32: 2.0**90}

# Temporaries have at most so many elements. float32 counts that far exactly.
_MOST_ON_A_DEVICE, _MOST_ON_THE_HOST = 2**24, 2**20


class Wanted(NamedTuple):
    largest: bool  # if not, that column only tells whether all elements are finite
    nonzero: bool


def rows_of(tensors: Sequence[Tensor], wanted: Wanted) -> Tensor:
    """Return a row for each tensor. They are dense, not empty, and have one device and dtype."""
    most = _MOST_ON_THE_HOST if tensors[0].is_cpu else _MOST_ON_A_DEVICE
    parts: list[Tensor] = []
    for is_large, run in groupby(tensors, lambda each: each.numel() > most):
        if is_large:
            parts += [_row_of_large(each, most, wanted) for each in run]
        elif tensors[0].element_size() == 1:  # float8 has no arithmetic
            parts += [_rows_of_small([each.float()], most, wanted) for each in run]
        else:
            parts.append(_rows_of_small(list(run), most, wanted))
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def fused_row_of(tensor: Tensor) -> Tensor:
    """Return one tensor's row, by ops that the compiler can fuse with those that make it."""
    dtype = devices.widest_float(tensor.device)
    wide = tensor.to(dtype)
    finite = wide.nan_to_num(0.0, 0.0, 0.0).abs()
    squares = finite.square().sum()
    scaled = (finite / DIVISORS[dtype]).square().sum() if _can_overflow(tensor) else squares * 0
    counts = [mask.sum().to(dtype) for mask in (finite != 0, wide.isnan(), wide.isinf())]
    return torch.stack([squares, scaled, finite.max(), *counts])


def _row_of_large(tensor: Tensor, most: int, wanted: Wanted) -> Tensor:
    rows = rows_of(contiguous_in_any_order(tensor).view(-1).split(most), wanted)
    row = rows.sum(0, keepdim=True)
    row[0, LARGEST] = rows[:, LARGEST].max()
    return row


def _rows_of_small(tensors: list[Tensor], most: int, wanted: Wanted) -> Tensor:
    wide, can_overflow = devices.widest_float(tensors[0].device), _can_overflow(tensors[0])
    largest = norms = torch.stack(norm_of_each(tensors, 2, wide))
    scaled = nonzero = zeros = torch.zeros_like(norms)
    if wanted.largest or can_overflow:
        largest = torch.stack(norm_of_each(tensors, math.inf, wide))
    if can_overflow:
        smaller = (divide_each(batch, DIVISORS[wide]) for batch in _batches(tensors, most))
        scaled = torch.stack([x for each in smaller for x in norm_of_each(each, 2, wide)]).square()
    if wanted.nonzero:
        nonzero = torch.stack(norm_of_each(tensors, 0, wide))
    rows = torch.stack([norms.square(), scaled, largest, nonzero, zeros, zeros], 1)
    # A device cannot be asked which tensors are bad, and counting in all would double the cost.
    if devices.is_host(rows):
        for at in largest.isfinite().logical_not().nonzero().flatten().tolist():
            nans, infinities = (x(tensors[at]).count_nonzero() for x in (torch.isnan, torch.isinf))
            rows[at, NONZERO:] += torch.stack([-nans - infinities, nans, infinities])
    return rows


def _batches(tensors: list[Tensor], most: int) -> Iterator[list[Tensor]]:
    first = total = 0
    for at, size in enumerate(map(Tensor.numel, tensors)):
        if (total := total + size) > most:
            yield tensors[first:at]
            first, total = at, size
    yield tensors[first:]


def _can_overflow(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float64 or devices.widest_float(tensor.device) == torch.float32
