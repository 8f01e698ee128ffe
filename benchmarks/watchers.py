"""The ways to log every layer that are compared. They take turns on one model."""

import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
from torch.utils.tensorboard import SummaryWriter

from asynclog import AsyncLogger
from benchmarks.models import Trainer
from benchmarks.threads import threads_named

_ONE_OFF_STEPS = 2  # a new watch does work in these that it never repeats
_WHOLE_STEPS = 1_000  # TensorBoard need not get every point of a watch's later steps


class Plain:
    """This logs nothing. A variant may only touch the model inside its `turn`."""

    def __init__(self, trainer: Trainer, stack: ExitStack) -> None:
        self.trainer = trainer
        self.parameters = dict(trainer.model.named_parameters())
        self.threads = set()  # those of its logger
        self.steps = 0

    def step(self, micro_batches: int | None = None) -> None:
        self.finish_step(self.trainer.step(micro_batches))

    def finish_step(self, loss: torch.Tensor) -> None:
        self.log(loss)
        self.steps += 1

    def turn(self) -> AbstractContextManager:
        return nullcontext()

    def log(self, loss: torch.Tensor) -> None: ...

    def drain(self) -> None: ...

    def check(self, name: str) -> None: ...

    def gradients(self) -> dict[str, torch.Tensor]:
        return {name: grad for name, p in self.parameters.items() if (grad := p.grad) is not None}


class Logged(Plain):
    transfer = "auto"

    def __init__(self, trainer: Trainer, stack: ExitStack) -> None:
        super().__init__(trainer, stack)
        directory, others = stack.enter_context(tempfile.TemporaryDirectory()), threads_named("")
        self.logger = stack.enter_context(AsyncLogger(directory, transfer=self.transfer))
        self.logger.log({"start": torch.zeros((), device=trainer.device)}, 0)
        self.drain()
        self.threads = threads_named("asynclog") - others

    def drain(self) -> None:
        assert self.logger.flush()

    def expected(self) -> int:
        raise NotImplementedError

    def check(self, name: str) -> None:
        stats, expected = self.logger.stats()["TensorBoard"], self.expected()
        is_whole = stats["written"] >= expected and not stats["dropped"]
        assert is_whole, f"{name} should have written {expected:,} values: {stats}"


class ForeachNorm(Logged):
    def __init__(self, trainer: Trainer, stack: ExitStack) -> None:
        super().__init__(trainer, stack)
        self._weights = {}  # by dtype, as a mixed list would take torch's slow path
        for name, p in self.parameters.items():
            self._weights.setdefault(p.dtype, {})[f"weight_norm/{name}"] = p.detach()
        self.step(micro_batches=1)  # new names are one-off work
        self.drain()

    def log(self, loss: torch.Tensor) -> None:
        values = {"loss": loss}
        gradients = {f"grad_norm/{name}": grad for name, grad in self.gradients().items()}
        for tensors in (*self._weights.values(), gradients):
            values.update(zip(tensors, torch._foreach_norm(list(tensors.values())), strict=True))
        self.logger.log(values, self.steps)

    def expected(self) -> int:
        return self.steps * (1 + len(self.parameters) + len(self.gradients()))


class Watch(Logged):
    has_outputs = False

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self.watch():
            for _ in range(_ONE_OFF_STEPS):
                self.step(micro_batches=1)
            yield

    def watch(self) -> AbstractContextManager:
        outputs = self.trainer.block if self.has_outputs else None
        return self.logger.watch(self.trainer.model, self.trainer.optimizer, outputs=outputs)

    def log(self, loss: torch.Tensor) -> None:
        self.logger.log(loss, self.steps)

    def expected(self) -> int:
        outputs = self.trainer.blocks * self.has_outputs
        of_layers = 1 + len(self.parameters) + 2 * len(self.gradients()) + 2 * outputs
        return self.steps + min(self.steps, _WHOLE_STEPS) * of_layers


class WatchOutputs(Watch):
    has_outputs = True


class WatchEvents(Watch):
    transfer = "events"


class CompiledOutputs(WatchOutputs):
    """New forward hooks would be compiled anew. So this watch stays open, on a model of its own."""

    def __init__(self, trainer: Trainer, stack: ExitStack) -> None:
        super().__init__(trainer, stack)
        stack.enter_context(super().turn())

    def turn(self) -> AbstractContextManager:
        return nullcontext()


class NormItem(Plain):
    def __init__(self, trainer: Trainer, stack: ExitStack) -> None:
        super().__init__(trainer, stack)
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        self.writer = stack.enter_context(SummaryWriter(directory))

    def log(self, loss: torch.Tensor) -> None:
        self.writer.add_scalar("loss", loss.item(), self.steps)
        for name, p in self.parameters.items():
            self.writer.add_scalar(f"weight_norm/{name}", p.detach().norm().item(), self.steps)
            self.writer.add_scalar(f"grad_norm/{name}", p.grad.norm().item(), self.steps)

    def drain(self) -> None:
        self.writer.flush()


class WandbWatch(Plain):
    def __init__(self, trainer: Trainer, stack: ExitStack) -> None:
        import wandb

        super().__init__(trainer, stack)
        self.run = wandb.init(dir=stack.enter_context(tempfile.TemporaryDirectory()))
        stack.callback(self.run.finish)

    @contextmanager
    def turn(self) -> Iterator[None]:
        self.run.watch(self.trainer.model, log="all", log_freq=1)
        yield
        self.run.unwatch()

    def log(self, loss: torch.Tensor) -> None:
        self.run.log({"loss": loss.item()})

    def check(self, name: str) -> None:
        assert any(key.startswith("gradients/") for key in dict(self.run.summary)), name
