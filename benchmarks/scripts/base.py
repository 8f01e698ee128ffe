"""What the scripts share: their three ways, their data and their clock."""

import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import torch
from torch.utils._pytree import tree_map_only

from asynclog import AsyncLogger


class Clock:
    """Times `timed` steps after `lead` others, on the device, and adds no wait between them."""

    def __init__(self, device: str, lead: int, timed: int) -> None:
        self.steps = lead + timed
        self.first_step = 0  # to log at
        self._device, self._lead, self._timed = device, lead, timed
        self._ended = 0
        self._marks: list = []

    def end_step(self) -> None:
        self._ended += 1
        if self._ended in (self._lead, self.steps):
            if self._device == "cuda":
                self._marks.append(torch.cuda.Event(enable_timing=True))
                self._marks[-1].record()
            else:
                self._marks.append(time.perf_counter())

    def over(self, batches: Sequence) -> Iterator:
        """A batch for each step."""
        for batch in itertools.islice(itertools.cycle(batches), self.steps):
            yield batch
            self.end_step()

    def step_ms(self) -> float:
        start, end = self._marks
        if self._device != "cuda":
            return 1e3 * (end - start) / self._timed
        torch.cuda.synchronize()
        return start.elapsed_time(end) / self._timed


class Script(ABC):
    name: str
    library = "torch"  # that has its model
    lead, steps = 3, 12  # of a block: those that fill the pipeline, and those that are timed
    seconds = 18  # rounds are added until they are up
    is_cpu_bound = False

    def __init__(self, device: str, small: bool) -> None:
        self.device, self.small = device, small
        self.set_up()

    @abstractmethod
    def set_up(self) -> None:
        """Make the model and the data: tiny ones if `small`."""

    @abstractmethod
    def stock(self, clock: Clock) -> None:
        """As such scripts are usually written."""

    @abstractmethod
    def ours(self, clock: Clock, logger: AsyncLogger) -> None:
        """It keeps the stock script's numbers and checks, and logs `train/loss` at each step."""

    @abstractmethod
    def by_hand(self, clock: Clock) -> None:
        """Pinned batches, `non_blocking=True`, and no reads or logs at all."""

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device, torch.bfloat16, enabled=self.device == "cuda")

    def images(self, count: int, side: int, classes: int = 1000) -> list[list[torch.Tensor]]:
        """A few batches, with labels."""
        count, side = (2, 32) if self.small else (count, side)
        return [
            [torch.randn(count, 3, side, side), torch.randint(classes, (count,))] for _ in range(3)
        ]

    def pinned(self, batches: list) -> list:
        """As a DataLoader with workers and `pin_memory=True` hands them over."""
        on_gpu = self.device == "cuda"
        return tree_map_only(torch.Tensor, torch.Tensor.pin_memory, batches) if on_gpu else batches
