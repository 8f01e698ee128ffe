"""Plain PyTorch loops, in the styles that are common."""

import io
import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import tqdm

from asynclog import AsyncLogger, to_device, to_host
from benchmarks.scripts.base import Clock, Script


class Meter:
    def __init__(self) -> None:
        self.total, self.count = 0.0, 0

    def update(self, value: float, count: int = 1) -> None:
        self.total += value * count
        self.count += count


def update(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def stop_unless_finite(loss: float) -> None:
    if not math.isfinite(loss):
        raise RuntimeError(f"the loss is {loss}")


class Lstm(Script):
    """A word-level language model, whose corpus is on the device."""

    name = "LSTM, 2 x 1,500 wide, 20 x 35 words, summing its loss"
    steps = 30
    seconds = 12

    def set_up(self) -> None:
        words, width, shape = (32, 8, (4, 2)) if self.small else (33_278, 1500, (36, 20))
        self.embed, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.lstm = nn.LSTM(width, width, 2, dropout=0.5)
        self.model = nn.ModuleList([self.embed, self.lstm, self.head]).to(self.device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        self.batches = list(torch.randint(words, (3, *shape), device=self.device))

    def loss(self, words: Tensor) -> Tensor:
        logits = self.head(self.lstm(self.embed(words[:-1]))[0])
        return F.cross_entropy(logits.flatten(0, 1), words[1:].flatten())

    def update(self, loss: Tensor) -> None:
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.25)
        self.optimizer.step()

    def stock(self, clock: Clock) -> None:
        total = 0.0
        for words in clock.over(self.batches):
            self.update(loss := self.loss(words))
            total += loss.item()

    def ours(self, clock: Clock, logger: AsyncLogger) -> None:
        total = 0.0
        for step, words in enumerate(clock.over(self.batches)):
            pending = to_host(loss := self.loss(words))
            logger.log(loss, step, name="train/loss")
            self.update(loss)
            total += pending.item()

    def by_hand(self, clock: Clock) -> None:
        for words in clock.over(self.batches):
            self.update(self.loss(words))


class Classifier(Script):
    """The subclasses set `model`, `optimizer`, `batches` and `pinned_batches`."""

    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        with self.autocast():
            logits = self.model(x)
            return F.cross_entropy(logits, y), logits

    def by_hand(self, clock: Clock) -> None:
        for batch in clock.over(self.pinned_batches):
            loss, _ = self.forward(*(each.to(self.device, non_blocking=True) for each in batch))
            update(self.optimizer, loss)


def accuracy(logits: Tensor, y: Tensor) -> Tensor:
    return (logits.argmax(1) == y).float().mean()


class ResNetWithMeters(Classifier):
    """Its uploads are non-blocking already, and it updates its meters before the backward pass."""

    name = "ResNet-50, 128 pinned images, meters"
    library = "torchvision"

    def set_up(self) -> None:
        from torchvision.models import resnet50

        self.model = resnet50().to(self.device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01, momentum=0.9)
        self.batches = self.pinned_batches = self.pinned(self.images(128, 224))

    def stock(self, clock: Clock) -> None:
        losses, accuracies = Meter(), Meter()
        for batch in clock.over(self.batches):
            x, y = (each.to(self.device, non_blocking=True) for each in batch)
            loss, logits = self.forward(x, y)
            losses.update(loss.item(), len(x))
            accuracies.update(accuracy(logits, y).item(), len(x))
            update(self.optimizer, loss)

    def ours(self, clock: Clock, logger: AsyncLogger) -> None:
        meters = {"loss": Meter(), "accuracy": Meter()}
        with logger.epoch(0) as epoch:
            batches = epoch.track(clock.over(self.batches), device=self.device, quiet=True)
            for step, (x, y) in enumerate(batches):
                loss, logits = self.forward(x, y)
                pending = to_host(values := {"loss": loss, "accuracy": accuracy(logits, y)})
                logger.log(values, step, name="train")
                update(self.optimizer, loss)
                for name, value in pending.result().items():
                    meters[name].update(value, len(x))


class SmallResNet(Classifier):
    """With asynclog, the epoch keeps the running means."""

    name = "ResNet-18, 128 pageable images of 32 x 32, running means"
    library = "torchvision"
    lead, steps = 1, 2
    is_cpu_bound, seconds = True, 55

    def set_up(self) -> None:
        from torchvision.models import resnet18

        self.model = resnet18(num_classes=10).to(self.device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01, momentum=0.9)
        self.batches = self.images(128, 32, classes=10)
        self.pinned_batches = self.pinned(self.batches)

    def stock(self, clock: Clock) -> None:
        losses, accuracies = Meter(), Meter()
        for x, y in clock.over(self.batches):
            x, y = x.to(self.device), y.to(self.device)
            loss, logits = self.forward(x, y)
            update(self.optimizer, loss)
            losses.update(loss.item())
            accuracies.update(accuracy(logits, y).item())

    def ours(self, clock: Clock, logger: AsyncLogger) -> None:
        with logger.epoch(0) as epoch:
            batches = epoch.track(clock.over(self.batches), device=self.device, quiet=True)
            for step, (x, y) in enumerate(batches, clock.first_step):
                loss, logits = self.forward(x, y)
                update(self.optimizer, loss)
                logger.log({"loss": loss, "accuracy": accuracy(logits, y)}, step, name="train")


class ConvNext(Classifier):
    name = "ConvNeXt-T, 128 pageable images, NaN stop, tqdm"
    library = "timm"

    def set_up(self) -> None:
        import timm

        self.model = timm.create_model("convnext_tiny").to(self.device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5)
        self.batches = self.images(128, 224)
        self.pinned_batches = self.pinned(self.batches)

    def stock(self, clock: Clock) -> None:
        for x, y in (bar := tqdm(clock.over(self.batches), file=io.StringIO())):
            loss, _ = self.forward(x.to(self.device), y.to(self.device))
            stop_unless_finite(value := loss.item())
            update(self.optimizer, loss)
            bar.set_postfix(loss=value)

    def ours(self, clock: Clock, logger: AsyncLogger) -> None:
        bar = tqdm(clock.over(self.batches), file=io.StringIO())
        for step, batch in enumerate(bar):
            loss, _ = self.forward(*to_device(batch, self.device))
            pending = to_host(loss)
            logger.log(loss, step, name="train/loss")
            self.optimizer.zero_grad()
            loss.backward()
            stop_unless_finite(value := pending.item())
            self.optimizer.step()
            bar.set_postfix(loss=value)


class Detector(Script):
    """The model itself waits many times in each step."""

    name = "Faster R-CNN, 8 images and 40 small tensors"
    library = "torchvision"
    lead, steps = 2, 6

    def set_up(self) -> None:
        from torchvision.models.detection import fasterrcnn_resnet50_fpn

        count, side = (1, 64) if self.small else (8, 600)
        sizes = {"min_size": side, "max_size": 2 * side, "box_batch_size_per_image": 64 * count}
        self.model = fasterrcnn_resnet50_fpn(weights_backbone=None, **sizes).to(self.device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-4, momentum=0.9)
        images = [torch.rand(3, side, side + 8 * index) for index in range(count)]
        targets = [self.target(index + 3, side) for index in range(count)]
        self.batches = [(images, targets)]
        self.pinned_batches = self.pinned(self.batches)

    @staticmethod
    def target(boxes: int, side: int) -> dict[str, Tensor]:
        corners = torch.rand(boxes, 2) * side / 2
        return {
            "boxes": torch.cat([corners, corners + side / 4], 1),
            "labels": torch.randint(1, 91, (boxes,)),
            "area": torch.full((boxes,), side**2 / 16),
            "iscrowd": torch.zeros(boxes, dtype=torch.int64),
            "image_id": torch.tensor(boxes),
        }

    def move(self, batch: tuple, **how: bool) -> tuple:
        images = [image.to(self.device, **how) for image in batch[0]]
        return images, [{k: v.to(self.device, **how) for k, v in t.items()} for t in batch[1]]

    def losses(self, batch: tuple) -> dict[str, Tensor]:
        losses = self.model(*batch)
        return {"loss": sum(losses.values()), **losses}

    def stock(self, clock: Clock) -> None:
        meter = Meter()
        for batch in clock.over(self.batches):
            losses = self.losses(self.move(batch))
            update(self.optimizer, losses["loss"])
            for loss in losses.values():
                meter.update(loss.item())

    def ours(self, clock: Clock, logger: AsyncLogger) -> None:
        meter = Meter()
        for step, batch in enumerate(clock.over(self.batches)):
            pending = to_host(losses := self.losses(to_device(batch, self.device)))
            logger.log(losses, step, name="train")
            update(self.optimizer, losses["loss"])
            for loss in pending.result().values():
                meter.update(loss)

    def by_hand(self, clock: Clock) -> None:
        for batch in clock.over(self.pinned_batches):
            update(self.optimizer, self.losses(self.move(batch, non_blocking=True))["loss"])


class Gan(Script):
    """A convolutional GAN, which keeps lists of its two losses. With asynclog, the log does."""

    name = "Small GAN, 64 pinned images of 32 x 32, lists of losses"
    lead, steps = 1, 2
    is_cpu_bound, seconds = True, 55

    def set_up(self) -> None:
        def block(conv: type, inputs: int, outputs: int, *shape: int) -> nn.Module:
            layer = conv(inputs, outputs, 4, *shape, bias=False)
            return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.LeakyReLU(0.2))

        up, down, width = nn.ConvTranspose2d, nn.Conv2d, 2 if self.small else 64
        self.generator = nn.Sequential(
            block(up, 100, 4 * width),
            block(up, 4 * width, 2 * width, 2, 1),
            block(up, 2 * width, width, 2, 1),
            up(width, 3, 4, 2, 1),
            nn.Tanh(),
        ).to(self.device)
        self.critic = nn.Sequential(
            block(down, 3, width, 2, 1),
            block(down, width, 2 * width, 2, 1),
            block(down, 2 * width, 4 * width, 2, 1),
            down(4 * width, 1, 4),
        ).to(self.device)
        self.optimizers = [
            torch.optim.Adam(model.parameters(), 2e-4) for model in (self.critic, self.generator)
        ]
        self.batches = self.pinned([x for x, _ in self.images(64, 32)])

    def step(self, real: Tensor) -> tuple[Tensor, Tensor]:
        fake = self.generator(torch.randn(len(real), 100, 1, 1, device=self.device))
        critic_loss = (
            F.softplus(-self.critic(real)) + F.softplus(self.critic(fake.detach()))
        ).mean()
        update(self.optimizers[0], critic_loss)
        update(self.optimizers[1], loss := F.softplus(-self.critic(fake)).mean())
        return loss, critic_loss

    def stock(self, clock: Clock) -> None:
        history = []
        for real in clock.over(self.batches):
            history.append([loss.item() for loss in self.step(real.to(self.device))])

    def ours(self, clock: Clock, logger: AsyncLogger) -> None:
        for step, real in enumerate(clock.over(self.batches), clock.first_step):
            loss, critic_loss = self.step(to_device(real, self.device))
            logger.log({"loss": loss, "critic_loss": critic_loss}, step, name="train")

    def by_hand(self, clock: Clock) -> None:
        for real in clock.over(self.batches):
            self.step(real.to(self.device, non_blocking=True))


SCRIPTS = [Lstm, ResNetWithMeters, ConvNext, Detector, SmallResNet, Gan]
