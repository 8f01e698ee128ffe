"""The host's time in a real training step, less that of the model's own passes.

Stopwatches run during each block's call, `backward`, the update and the call that logs. They pause
for the block's `forward` and for autograd's pass. That leaves the hooks and wrappers, and some of
torch's own time, which a step without logging has too. Clipping and `optimizer.step` stay in, as
whoever first touches the gradients after `backward` pays for fetching them into the cache.
"""

from collections.abc import Callable
from contextlib import ExitStack
from time import perf_counter
from unittest.mock import patch

import torch

from benchmarks.models import Trainer


def host_ms(trainer: Trainer, log: Callable[[torch.Tensor], None]) -> tuple[float, float]:
    """Take a step, and pass its loss to `log`. Return the ms in all, and around the blocks."""
    block = trainer.block
    of_blocks, rest = _Stopwatch(trainer.device), _Stopwatch(trainer.device)

    def begin_pass(_: torch.Tensor) -> None:
        rest.stop()
        torch.autograd.Variable._execution_engine.queue_callback(rest.resume)

    def backward(loss: torch.Tensor) -> None:
        loss.register_hook(begin_pass)
        rest.resume()
        loss.backward()
        rest.stop()

    with ExitStack() as undo:
        for owner, name, wrapped in (
            (block, "__call__", of_blocks.running_in(block.__call__)),
            (block, "forward", of_blocks.paused_in(block.forward)),
            (trainer, "backward", backward),
            (trainer, "update", rest.running_in(trainer.update)),
        ):
            undo.enter_context(patch.object(owner, name, wrapped))
        rest.running_in(log)(trainer.step())
    return 1e3 * (of_blocks.seconds + rest.seconds), 1e3 * of_blocks.seconds


class _Stopwatch:
    """The training thread owns it. Autograd's thread uses it only while that thread waits."""

    def __init__(self, device: str) -> None:
        self.seconds = 0.0
        self._device = device

    def start(self) -> None:
        self.seconds -= perf_counter()

    def stop(self) -> None:
        self.seconds += perf_counter()

    def resume(self) -> None:
        """Wait for the device first, so that no timed launch waits for room in its queue."""
        if self._device == "cuda":
            torch.cuda.synchronize()
        self.start()

    def running_in(self, call: Callable) -> Callable:
        return _between(self.start, call, self.stop)

    def paused_in(self, call: Callable) -> Callable:
        return _between(self.stop, call, self.resume)


def _between(before: Callable, call: Callable, after: Callable) -> Callable:
    def wrapped(*args: object, **kwargs: object) -> object:
        before()
        result = call(*args, **kwargs)
        after()
        return result

    return wrapped
