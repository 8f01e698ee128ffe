"""This module computes the sums of sums.cu with torch ops, on any device. None of them waits."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor

from asynclog.capture.validation import contiguous_in_any_order
from asynclog.device import devices
from asynclog.device.torch_private import count_nonfinite_in_each, divide_each, norm_of_each

# A tensor's sums form a row with these columns. NONZERO counts finite elements only. The first
# three mean nothing if an element is not finite. Beside a NaN, an inf may be counted as a NaN.
COLUMNS = SQUARES, SCALED_SQUARES, LARGEST, NONZERO, NANS, INFINITIES = range(6)
# Elements are divided by this for SCALED_SQUARES, which is used if SQUARES has overflowed.
DIVISORS = {torch.float64: 2.0**600, torch.float32: 2.0**90}

# Temporaries have at most so many elements. float32 counts that far exactly.
_MOST_ON_A_DEVICE, _MOST_ON_THE_HOST = 2**24, 2**20


def rows_of(tensors: Sequence[Tensor], counts_nonzero: bool) -> Tensor:
    """Return a row for each tensor. They are dense, not empty, and have one device and dtype."""
    most = _MOST_ON_THE_HOST if tensors[0].is_cpu else _MOST_ON_A_DEVICE
    parts: list[Tensor] = []
    for is_large, run in groupby(tensors, lambda each: each.numel() > most):
        if is_large:
            parts += [_row_of_large(each, most, counts_nonzero) for each in run]
        elif tensors[0].element_size() == 1:  # float8 has no arithmetic
            parts += [_rows_of_small([each.float()], most, counts_nonzero) for each in run]
        else:
            parts.append(_rows_of_small(list(run), most, counts_nonzero))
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


def _row_of_large(tensor: Tensor, most: int, counts_nonzero: bool) -> Tensor:
    rows = rows_of(contiguous_in_any_order(tensor).view(-1).split(most), counts_nonzero)
    row = rows.sum(0, keepdim=True)
    row[0, LARGEST] = rows[:, LARGEST].max()
    return row


def _rows_of_small(tensors: list[Tensor], most: int, counts_nonzero: bool) -> Tensor:
    wide = devices.widest_float(tensors[0].device)
    batches = list(_batches(tensors, most))
    squares = torch.stack(norm_of_each(tensors, 2, wide)).square()
    largest = torch.stack(norm_of_each(tensors, math.inf, wide))
    largest = torch.where(squares.isnan(), squares, largest)  # on MPS, that norm may skip a NaN
    missing = torch.stack([x for batch in batches for x in count_nonfinite_in_each(batch, wide)])
    # A device that flushes tiny numbers to zero would count a huge element too.
    nonfinite = torch.where(largest < math.inf, 0, missing.neg().nan_to_num(1).clamp_(min=1))
    nans = nonfinite * largest.isnan()
    scaled = nonzero = torch.zeros_like(squares)
    if _can_overflow(tensors[0]):
        smaller = (divide_each(batch, DIVISORS[wide]) for batch in batches)
        scaled = torch.stack([x for each in smaller for x in norm_of_each(each, 2, wide)]).square()
    if counts_nonzero:
        nonzero = torch.stack(norm_of_each(tensors, 0, wide)) - nonfinite
    return torch.stack([squares, scaled, largest, nonzero, nans, nonfinite - nans], 1)


def _batches(tensors: list[Tensor], most: int) -> Iterator[list[Tensor]]:
    first = total = 0
    for at, size in enumerate(map(Tensor.numel, tensors)):
        if (total := total + size) > most:
            yield tensors[first:at]
            first, total = at, size
    yield tensors[first:]


def _can_overflow(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float64 or devices.widest_float(tensor.device) == torch.float32
