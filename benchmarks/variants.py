"""The ways to log that are compared. Each can say how many values reached its destination."""

import queue
import struct
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from tensorboard.compat.proto.event_pb2 import Event
from torch.utils.tensorboard import SummaryWriter

from asynclog import AsyncLogger
from benchmarks.workloads import Metrics

BY_HAND_EVERY = 50


class NoLogging:
    slow = False  # its rounds are shorter
    rounds: int | None = None  # and it takes part in only so many
    logs = False
    least_steps = 1

    def run(self, train: Callable[[], Metrics], steps: Iterable[int]) -> None:
        log = self.log
        for step in steps:
            log(train(), step)

    def log(self, metrics: Metrics, step: int) -> None:
        pass

    def drain(self) -> None:
        pass

    def close(self) -> int:
        """How many values can be read back."""
        return 0


class ItemAddScalar(NoLogging):
    slow = logs = True
    rounds = 3

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.writer = SummaryWriter(directory)

    def log(self, metrics: Metrics, step: int) -> None:
        for name, value in metrics.items():
            self.writer.add_scalar(name, value.item(), step)

    def drain(self) -> None:
        self.writer.flush()

    def close(self) -> int:
        self.writer.close()
        return count_events(self.directory)


class ObviousThread(ItemAddScalar):
    """Queue the tensors with an event, and let a thread call `.item()` and `add_scalar`."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self.queue: queue.Queue = queue.Queue()
        threading.Thread(target=self.work, daemon=True).start()

    def log(self, metrics: Metrics, step: int) -> None:
        event = torch.cuda.current_stream().record_event() if metrics["loss"].is_cuda else None
        self.queue.put(({name: value.detach() for name, value in metrics.items()}, step, event))

    def work(self) -> None:
        while True:
            metrics, step, event = self.queue.get()
            if event is not None:
                event.synchronize()
            super().log(metrics, step)
            self.queue.task_done()

    def drain(self) -> None:
        self.queue.join()
        super().drain()


class ByHand(ItemAddScalar):
    """Keep copies on the device, and read them all at once every 50 steps."""

    least_steps = BY_HAND_EVERY

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self.kept: list[tuple[int, list[str], torch.Tensor]] = []

    def log(self, metrics: Metrics, step: int) -> None:
        with torch.no_grad():
            self.kept.append((step, list(metrics), torch.stack(list(metrics.values()))))
        if len(self.kept) == BY_HAND_EVERY:
            self.write()

    def write(self) -> None:
        rows = torch.stack([values for *_, values in self.kept]).tolist() if self.kept else []
        for (step, names, _), row in zip(self.kept, rows, strict=True):
            for name, value in zip(names, row, strict=True):
                self.writer.add_scalar(name, value, step)
        self.kept.clear()

    def drain(self) -> None:
        self.write()
        super().drain()


class ItemWandb(NoLogging):
    slow = logs = True
    rounds = 3

    def __init__(self, directory: Path) -> None:
        self.wandb_run = start_wandb(directory)

    def log(self, metrics: Metrics, step: int) -> None:
        self.wandb_run.log({name: value.item() for name, value in metrics.items()}, step=step)

    def close(self) -> int:
        return finish_wandb(self.wandb_run)


class Directory(NoLogging):
    logs = True

    def __init__(self, directory: Path, target: object = None, **options: object) -> None:
        self.directory = directory
        self.logger = AsyncLogger(target or directory, **options)
        self.log = self.logger.log

    def drain(self) -> None:
        assert self.logger.flush()

    def close(self) -> int:
        assert self.logger.close()
        return count_events(self.directory)


class Writer(Directory):
    def __init__(self, directory: Path) -> None:
        super().__init__(directory, SummaryWriter(directory))


class Wandb(Directory):
    def __init__(self, directory: Path) -> None:
        self.wandb_run = start_wandb(directory)
        super().__init__(directory, self.wandb_run)

    def close(self) -> int:
        assert self.logger.close()
        return finish_wandb(self.wandb_run)


def start_wandb(directory: Path):
    import wandb

    directory.mkdir(parents=True)
    return wandb.init(dir=directory, reinit="create_new")


def is_metric(name: str) -> bool:
    return name == "loss" or name.startswith("metric/")


def count_events(directory: Path) -> int:
    count = 0
    for path in directory.glob("*tfevents*"):
        data, at = path.read_bytes(), 0
        while at < len(data):
            (size,) = struct.unpack_from("<Q", data, at)
            values = Event.FromString(data[at + 12 : at + 12 + size]).summary.value
            count += sum(is_metric(value.tag) for value in values)
            at += size + 16
    return count


def finish_wandb(run) -> int:
    from tests.support.wandb import records

    directory = Path(run.dir).parent
    run.finish()
    rows = records(directory, "history")
    return sum(is_metric(item.key or item.nested_key[0]) for row in rows for item in row.item)
