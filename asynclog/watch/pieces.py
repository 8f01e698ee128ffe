"""This module turns any tensor into plain elements that can be summed."""

import math
from typing import Any

import torch
from torch import Tensor

from asynclog.capture.validation import contiguous_in_any_order, is_plain_dense, plain_tensor
from asynclog.device.ring import DTYPES
from asynclog.device.torch_private import is_dtensor, local_part, sparse_parts

_FLOATS = frozenset(dtype for dtype in DTYPES if dtype.is_floating_point)

# A piece holds this rank's part of a tensor, ready to be measured: its layer, its size, and its
# elements, which are plain, real, dense and not empty. The size counts a sparse tensor's zeros.
Piece = tuple[int, int, Tensor]


def to_piece(tensor: Tensor | None, layer: int) -> Piece | None:
    """Return None if it has no value yet. Raise TypeError or ValueError if it cannot be read."""
    if tensor is None:
        return None
    if is_plain_dense(tensor) and tensor.dtype in _FLOATS:
        return layer, tensor.numel(), tensor
    if is_dtensor(tensor):
        _refuse_partial(tensor)
        return to_piece(local_part(tensor), layer)
    if torch.nn.parameter.is_lazy(tensor):
        return None
    tensor = tensor.detach()
    if tensor.is_nested:
        tensor = tensor.contiguous().values()
    size = tensor.numel()
    if tensor.layout is not torch.strided:
        tensor = _summed_values(tensor) if tensor.is_sparse else tensor.values()
    tensor = plain_tensor(tensor.abs() if tensor.is_complex() else tensor, "it")
    # An empty shard must still count in the ranks' mean, so it gets one zero.
    return layer, size, contiguous_in_any_order(tensor) if tensor.numel() else tensor.new_zeros(1)


def count_shards(tensor: Any) -> int:
    """Return the number of distinct parts of the tensor over all ranks."""
    if not is_dtensor(tensor):
        return 1
    spread = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    return math.prod(size for placement, size in spread if not placement.is_replicate())


def _refuse_partial(tensor: Any) -> None:
    for axis, placement in enumerate(tensor.placements):
        if placement.is_partial() and tensor.device_mesh.size(axis) > 1:
            raise ValueError(
                "it is a sum that the ranks have yet to take, as under SequenceParallel. To count "
                "such gradients, redistribute them to Replicate() after backward, and call "
                "watch.measure()"
            )


def _summed_values(sparse: Tensor) -> Tensor:
    """Return the values of `coalesce()`, among zeros. `coalesce()` itself would wait."""
    indices, values = sparse_parts(sparse)
    if sparse.is_coalesced() or not len(values):
        return values
    offsets, *others = indices
    for length, index in zip(sparse.shape[1:], others, strict=False):
        offsets = offsets * length + index
    ordered = offsets.sort().values
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    return torch.zeros_like(wide).index_add_(0, torch.searchsorted(ordered, offsets), wide)
