"""Whole tensors on their way to the host, in stream order."""

import numpy as np
import torch

from asynclog.device import devices, pinned, reuse


class HostCopy:
    """This copies a tensor's current value to pinned buffers, in pieces if the tensor is large.

    `is_private` means that the user cannot change the tensor, so a CPU tensor needs no copy.
    """

    def __init__(self, tensor: torch.Tensor, is_private: bool) -> None:
        self._pieces: list[tuple[torch.Tensor, int]] = []  # a buffer, and how many bytes it holds
        if devices.is_host(tensor):
            self._tensor = tensor if is_private else tensor.clone()
            return
        reuse.protect(tensor)
        self._tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        per_piece = pinned.PIECE_BYTES // tensor.element_size()
        is_large = tensor.numel() > per_piece
        for piece in tensor.reshape(-1).split(per_piece) if is_large else [tensor]:
            buffer = pinned.borrow(piece.nbytes, tensor.device)
            self._pieces.append((buffer, piece.nbytes))
            _view_like(buffer, piece).copy_(piece, non_blocking=True)

    def take(self) -> torch.Tensor:
        """Return the copy, and give the buffers back. The device must have finished copying."""
        if not self._pieces:
            return self._tensor
        # NumPy joins them, because torch would use its whole thread pool for a large tensor. The
        # spare byte is for an empty tensor, as torch cannot view an empty array as another dtype.
        parts = (buffer.numpy()[:nbytes] for buffer, nbytes in self._pieces)
        joined = np.concatenate([*parts, np.zeros(1, np.uint8)])
        tensor = _view_like(torch.from_numpy(joined), self._tensor)
        self._tensor, self._pieces, pieces = tensor, [], self._pieces
        for buffer, _ in pieces:
            pinned.give_back(buffer)
        return tensor


def _view_like(memory: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    return memory[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
