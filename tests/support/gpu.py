"""Keeping a real GPU behind the host."""

import torch


def slow_kernel(seconds):
    """An event that finishes after the device has been kept busy for about this long."""
    torch.cuda._sleep(int(seconds * 1.7e9))
    return torch.cuda.current_stream().record_event()
