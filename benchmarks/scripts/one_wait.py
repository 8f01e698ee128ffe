"""Loops with one kind of wait each, for the porting guide's diffs that no whole script has."""

import math
import tempfile
import time
from collections.abc import Callable, Iterator

import torch
import transformers as hf
from lightning.fabric import Fabric
from lightning.fabric.loggers import TensorBoardLogger
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from asynclog import AsyncLogger, to_device, to_host
from benchmarks.scripts.base import Clock
from benchmarks.scripts.frameworks import repeated
from benchmarks.scripts.plain import Classifier, update


class ResNet50(nn.Module):
    def __init__(self, small: bool) -> None:
        super().__init__()
        size = {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]} if small else {}
        self.inner = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000, **size))

    def forward(self, x: Tensor) -> Tensor:
        return self.inner(x).logits


class OneWait(Classifier):
    """ResNet-50 on 128 pinned images, which are uploaded without a wait."""

    def set_up(self) -> None:
        self.model = ResNet50(self.small).to(self.device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01, momentum=0.9)
        self.batches = self.pinned_batches = self.pinned(self.images(128, 224))

    def uploaded(self, clock: Clock) -> Iterator[list[Tensor]]:
        for batch in clock.over(self.batches):
            yield [each.to(self.device, non_blocking=True) for each in batch]


class Best(OneWait):
    name = "if loss < best"

    def stock(self, clock: Clock) -> None:
        best = math.inf
        for batch in self.uploaded(clock):
            update(self.optimizer, loss := self.forward(*batch)[0])
            if loss < best:
                best = loss.item()

    def ours(self, clock: Clock, logger: AsyncLogger) -> None:
        best = math.inf
        for step, batch in enumerate(self.uploaded(clock)):
            pending = to_host(loss := self.forward(*batch)[0])
            logger.log(loss, step, name="train/loss")
            update(self.optimizer, loss)
            best = min(best, pending.item())


class Scaler(OneWait):
    """The gain includes that of the fused optimizer itself."""

    name = "GradScaler"

    def set_up(self) -> None:
        super().set_up()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5)
        self.fused = torch.optim.AdamW(self.model.parameters(), 1e-5, fused=True)
        self.scaler = torch.amp.GradScaler(self.device, init_scale=1.0)  # so it skips no step

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device, torch.float16, enabled=self.device == "cuda")

    def losses(self, clock: Clock, optimizer: torch.optim.Optimizer) -> Iterator[Tensor]:
        for batch in self.uploaded(clock):
            optimizer.zero_grad()
            self.scaler.scale(loss := self.forward(*batch)[0]).backward()
            self.scaler.step(optimizer)
            self.scaler.update()
            yield loss

    def stock(self, clock: Clock) -> None:
        for _ in self.losses(clock, self.optimizer):
            pass

    def ours(self, clock: Clock, logger: AsyncLogger) -> None:
        for step, loss in enumerate(self.losses(clock, self.fused)):
            logger.log(loss, step, name="train/loss")

    def by_hand(self, clock: Clock) -> None:
        for _ in self.losses(clock, self.fused):
            pass


class Timing(OneWait):
    name = "synchronize() for timing"

    def stock(self, clock: Clock) -> None:
        synchronize, times = torch.get_device_module(self.device).synchronize, []
        for batch in self.uploaded(clock):
            synchronize()
            began = time.perf_counter()
            update(self.optimizer, self.forward(*batch)[0])
            synchronize()
            times.append(time.perf_counter() - began)

    def ours(self, clock: Clock, logger: AsyncLogger) -> None:
        for step, batch in enumerate(self.uploaded(clock)):
            logger.step = step
            with logger.timer("step"):
                update(self.optimizer, loss := self.forward(*batch)[0])
            logger.log(loss, name="train/loss")


class WithFabric(OneWait):
    name = "Fabric"

    def train(self, clock: Clock, logger: AsyncLogger | None) -> None:
        with tempfile.TemporaryDirectory() as directory:
            loggers = TensorBoardLogger(directory)
            fabric = Fabric(accelerator=self.device, devices=1, loggers=loggers)
            model, optimizer = fabric.setup(self.model, self.optimizer)
            loader = DataLoader(repeated(self.batches, clock.steps), batch_size=None)
            loader = fabric.setup_dataloaders(loader, move_to_device=logger is None)
            for step, batch in enumerate(loader):
                x, y = to_device(batch, fabric.device) if logger else batch
                with self.autocast():
                    loss = F.cross_entropy(model(x), y)
                optimizer.zero_grad()
                fabric.backward(loss)
                optimizer.step()
                (logger.log if logger else fabric.log_dict)({"train/loss": loss}, step)
                clock.end_step()
            fabric.logger.finalize("success")

    def stock(self, clock: Clock) -> None:
        self.train(clock, None)

    def ours(self, clock: Clock, logger: AsyncLogger) -> None:
        self.train(clock, logger)


class WithIgnite(OneWait):
    name = "Ignite"
    library = "ignite"

    def train(self, clock: Clock, log: Callable[[Tensor, int], None], **options: Callable) -> None:
        from ignite.engine import Events, create_supervised_trainer

        def forward(model: nn.Module, x: Tensor) -> Tensor:
            with self.autocast():
                return model(x).float()

        trainer = create_supervised_trainer(
            self.model, self.optimizer, F.cross_entropy, self.device, model_fn=forward, **options
        )

        @trainer.on(Events.ITERATION_COMPLETED)
        def end_step() -> None:
            log(trainer.state.output, trainer.state.iteration)
            clock.end_step()

        trainer.run(repeated(self.batches, clock.steps))

    def stock(self, clock: Clock) -> None:
        self.train(clock, lambda loss, step: None)

    def ours(self, clock: Clock, logger: AsyncLogger) -> None:
        self.train(
            clock,
            lambda loss, step: logger.log(loss, step, name="train/loss"),
            prepare_batch=lambda batch, **_: to_device(batch, self.device),
            output_transform=lambda x, y, prediction, loss: loss.detach(),
        )


SCRIPTS = [Best, Scaler, Timing, WithFabric, WithIgnite]
