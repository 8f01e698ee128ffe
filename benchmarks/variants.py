"""The ways to log that are compared. Each can say how many values reached its destination."""

import itertools
import os
import queue
import struct
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
from tensorboard.compat.proto.event_pb2 import Event
from torch.utils.tensorboard import SummaryWriter

import asynclog
from asynclog import AsyncLogger, read_table
from benchmarks.workloads import Metrics, graphed

BY_HAND_EVERY = 50
WANDB_HELPER_S = 5  # of fast logging, by the end of which the helper process has taken over


class NoLogging:
    logs = False
    least_steps = 1  # in a block

    def __init__(self, directory: Path | None = None) -> None:
        pass

    def log(self, metrics: Metrics, step: int) -> None:
        pass

    def drain(self) -> None:
        pass

    def close(self) -> int:
        """How many values can be read back."""
        return 0

    def check(self, name: str, expected: int) -> None:
        arrived = self.close()
        assert arrived == expected, f"{name}: {arrived} of {expected} values arrived"


class OneOp(NoLogging):
    """For scale: one small torch op, which only counts the values."""

    logs = True

    def __init__(self, device: str) -> None:
        self.count = torch.zeros((), dtype=torch.int64, device=device)

    def log(self, metrics: Metrics, step: int) -> None:
        self.count.add_(len(metrics))

    def close(self) -> int:
        return int(self.count)


class ItemAddScalar(NoLogging):
    logs = True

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


class PinnedCopy(ItemAddScalar):
    """Copy into pinned memory without blocking, record an event, and read it a step later."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self.slots: dict[int, Iterator] = {}  # for each size, two buffers with their events
        self.pending: tuple | None = None

    def log(self, metrics: Metrics, step: int) -> None:
        size = len(metrics)
        values = metrics["loss"].detach() if size == 1 else torch.stack(list(metrics.values()))
        if size not in self.slots:
            event = torch.get_device_module(values.device).Event
            pair = [(torch.empty(size, pin_memory=values.is_cuda), event()) for _ in range(2)]
            self.slots[size] = itertools.cycle(pair)
        buffer, event = next(self.slots[size])
        buffer.copy_(values, non_blocking=True)
        event.record()
        self.write()
        self.pending = list(metrics), buffer, event, step

    def write(self) -> None:
        if self.pending is not None:
            (names, buffer, event, step), self.pending = self.pending, None
            event.synchronize()
            for name, value in zip(names, buffer.tolist(), strict=True):
                self.writer.add_scalar(name, value, step)

    def drain(self) -> None:
        self.write()
        super().drain()


class ItemWandb(NoLogging):
    logs = True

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


class Captured(Directory):
    """It logs from inside its own graph, which is `workload`."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        with self.logger.capture() as captured:
            self.workload = graphed(1, "cuda", self.logger.log)
        self.log = lambda metrics, step: captured.log(step)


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


class Keywords(Directory):
    def __init__(self, directory: Path, name: list[str] | None = None, weight: object = 1) -> None:
        super().__init__(directory)
        self.log = lambda value, step: self.logger.log(value, step, name=name, weight=weight)


class EpochSum(Directory):
    """`epoch.add` writes no points. So it is given ones, and their sum counts them."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory, reduce={"loss": "sum"})
        self.epoch = self.logger.epoch(0).__enter__()
        self.log = lambda value, step: self.epoch.add(value)

    def close(self) -> int:
        self.epoch.__exit__(None, None, None)
        total = self.epoch["loss"]
        assert self.logger.close()
        return total


class Timers(Directory):
    """A tracked loop with a timer in it. Each call ends one of its steps and begins the next."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self.is_open = True
        self.loop = self.run()
        self.log = lambda value, step: next(self.loop)

    def run(self) -> Iterator[None]:
        steps = itertools.takewhile(lambda _: self.is_open, itertools.count())
        with self.logger.epoch(0) as epoch:
            for step in epoch.track(steps, quiet=True):
                with self.logger.timer("step", step):
                    yield

    def close(self) -> int:
        self.is_open = False
        next(self.loop, None)
        return super().close()


class Count(Directory):
    """Each call counts a tensor."""

    def __init__(self, directory: Path, **options: object) -> None:
        super().__init__(directory, **options)
        self.log = partial(self.logger.count, "tokens")

    def close(self) -> int:
        assert self.logger.close()
        points = Counter(read_table(self.directory)["name"])
        assert points["tokens_per_second"] == points["tokens"] - 1, "the rates are not whole"
        return points["tokens"]


class TimerAndLog(Directory):
    """Each call leaves the timer around one step, logs, and enters the timer around the next."""

    def __init__(self, directory: Path, sets_step: bool) -> None:
        super().__init__(directory)
        self.sets_step = sets_step
        self.log = self.log_and_time
        self.timer = nullcontext()

    def log_and_time(self, metrics: Metrics, step: int) -> None:
        logger = self.logger
        self.timer.__exit__(None, None, None)
        logger.log(metrics["loss"], step)
        if self.sets_step:
            logger.step = step + 1
        self.timer = timer = logger.timer("x")
        timer.__enter__()

    def close(self) -> int:
        assert self.logger.close()
        points = Counter(read_table(self.directory)["name"])
        assert points["time/x"] == points["loss"] - 1, "some timings are missing"
        return points["loss"]


class CountAndLog(Count):
    def __init__(self, directory: Path, sets_step: bool, tokens: object = 256) -> None:
        super().__init__(directory)
        self.sets_step, self.tokens = sets_step, tokens
        self.log = self.count_and_log

    def count_and_log(self, metrics: Metrics, step: int) -> None:
        logger = self.logger
        if self.sets_step:
            logger.step = step
        logger.count("tokens", self.tokens)
        logger.log(metrics["loss"], step)


class BareLog(Directory):
    """For comparison with the last two: only their `log`, from a method like theirs."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self.log = lambda metrics, step: self.logger.log(metrics["loss"], step)


class OnAxis(Count):
    """Each call logs the loss under two rules, and counts the axis."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory, axis="tokens", reduce={"loss": ("mean", "max")})
        self.log = self.log_and_count

    def log_and_count(self, metrics: Metrics, step: int) -> None:
        self.logger.log(metrics["loss"], step)
        self.logger.count("tokens", 256, step)


class DropIn(ItemAddScalar):
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.writer = asynclog.SummaryWriter(directory)

    def log(self, metrics: Metrics, step: int) -> None:
        for name, value in metrics.items():
            self.writer.add_scalar(name, value, step)


def in_python(make: Callable[[Path], NoLogging], directory: Path) -> NoLogging:
    """The variant, with the C extension turned off."""
    before = os.environ.get("ASYNCLOG_EXTENSION")
    os.environ["ASYNCLOG_EXTENSION"] = "0"
    try:
        return make(directory)
    finally:
        if before is None:
            del os.environ["ASYNCLOG_EXTENSION"]
        else:
            os.environ["ASYNCLOG_EXTENSION"] = before


Events = partial(Directory, transfer="events")
ONE_OP = "one torch op, for scale"
WANDB = "asynclog, wandb"
OURS = {
    "asynclog, directory": Directory,
    "asynclog, SummaryWriter": Writer,
    WANDB: Wandb,
    "asynclog, events": Events,
    "asynclog, Python path": partial(in_python, Directory),
}
RIVALS = {
    ".item() + add_scalar": ItemAddScalar,
    ".item() + wandb.log": ItemWandb,
    "obvious thread": ObviousThread,
    "by hand, every 50": ByHand,
    "pinned copy, a step later": PinnedCopy,
}


def beside_a_log(device: str) -> dict[str, Callable[[Path], NoLogging]]:
    tokens = torch.tensor(256, device=device)
    return {
        "log alone": BareLog,
        "timer + log": partial(TimerAndLog, sets_step=False),
        "timer + log, step set": partial(TimerAndLog, sets_step=True),
        "count + log": partial(CountAndLog, sets_step=False),
        "count + log, step set": partial(CountAndLog, sets_step=True),
        "count of a tensor + log": partial(CountAndLog, sets_step=False, tokens=tokens),
    }


def start_wandb(directory: Path):
    import wandb

    directory.mkdir(parents=True)
    return wandb.init(dir=directory, reinit="create_new")


def is_metric(name: str) -> bool:
    return name in ("loss", "time/step") or name.startswith("metric/")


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
