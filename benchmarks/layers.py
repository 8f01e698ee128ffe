"""Watching every layer of GPT-2 at every step, beside what people do by hand, and a histogram."""

import itertools
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack

import torch
import wandb
from torch.utils.tensorboard import SummaryWriter

from asynclog import AsyncLogger
from benchmarks import gpt
from benchmarks.race import AGAIN, BASELINE, Race, for_seconds
from benchmarks.spread import estimate
from benchmarks.variants import NoLogging
from benchmarks.workloads import Workload, launch_bound

_BLOCK_STEPS = 16  # longer than the worker's tick, so that each block pays for a tick


class Trainer:
    """A model of its own for each variant, as hooks cannot be switched on and off."""

    def __init__(self, device: str, quick: bool) -> None:
        torch.manual_seed(0)
        size = gpt.TINY if quick or device != "cuda" else gpt.GPT2
        with torch.device(device):
            self.model = self.forward = gpt.GPT(size)
            self._tokens = torch.randint(size.vocabulary, (size.batch, size.length + 1))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5, fused=True)
        self._device = device

    def compile(self) -> None:
        backend = "inductor" if self._device == "cuda" else "eager"
        self.forward = torch.compile(self.model, fullgraph=True, backend=backend)

    def step(self) -> torch.Tensor:
        self.optimizer.zero_grad()
        with torch.autocast(self._device, torch.bfloat16, enabled=self._device == "cuda"):
            loss = self.forward(self._tokens)
        loss.backward()
        self.optimizer.step()
        return loss


class Plain(NoLogging):
    """`log` runs the whole step, since each variant trains its own model."""

    def __init__(self, trainer: Trainer, stack: ExitStack) -> None:
        self.trainer = trainer
        self.count = 0

    def log(self, *_: object) -> None:
        self.report(self.trainer.step(), self.count)
        self.count += 1

    def report(self, loss: torch.Tensor, step: int) -> None: ...

    def check(self, name: str, _) -> None: ...

    def tensors(self) -> dict[str, torch.Tensor]:
        named = list(self.trainer.model.named_parameters())
        weights = {f"weight_norm/{name}": p.detach() for name, p in named}
        return weights | {f"grad_norm/{name}": p.grad for name, p in named}


class ForeachNorm(Plain):
    def __init__(self, trainer: Trainer, stack: ExitStack) -> None:
        super().__init__(trainer, stack)
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        self.logger = stack.enter_context(AsyncLogger(directory))

    def report(self, loss: torch.Tensor, step: int) -> None:
        tensors = self.tensors()
        norms = torch._foreach_norm(list(tensors.values()))
        self.logger.log({"loss": loss, **dict(zip(tensors, norms, strict=True))}, step)

    def drain(self) -> None:
        assert self.logger.flush()

    def per_step(self) -> int:
        return 1 + len(self.tensors())

    def check(self, name: str, _) -> None:
        written = self.logger.stats()["TensorBoard"]["written"]
        assert written >= self.count * self.per_step(), f"{name} wrote only {written:,} values"


class Watch(ForeachNorm):
    outputs = None

    def __init__(self, trainer: Trainer, stack: ExitStack) -> None:
        super().__init__(trainer, stack)
        self.logger.watch(trainer.model, trainer.optimizer, outputs=self.outputs)

    def report(self, loss: torch.Tensor, step: int) -> None:
        self.logger.log(loss, step)

    def per_step(self) -> int:
        model = self.trainer.model
        return 2 + 3 * len(list(model.parameters())) + 2 * len(model.blocks) * bool(self.outputs)


class WatchOutputs(Watch):
    outputs = gpt.Block


class NormItem(Plain):
    def __init__(self, trainer: Trainer, stack: ExitStack) -> None:
        super().__init__(trainer, stack)
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        self.writer = stack.enter_context(SummaryWriter(directory))

    def report(self, loss: torch.Tensor, step: int) -> None:
        self.writer.add_scalar("loss", loss.item(), step)
        for name, tensor in self.tensors().items():
            self.writer.add_scalar(name, tensor.norm().item(), step)

    def drain(self) -> None:
        self.writer.flush()


class WandbWatch(Plain):
    def __init__(self, trainer: Trainer, stack: ExitStack) -> None:
        super().__init__(trainer, stack)
        self.run = wandb.init(dir=stack.enter_context(tempfile.TemporaryDirectory()))
        stack.callback(self.run.finish)
        self.run.watch(trainer.model, log="all", log_freq=1)

    def report(self, loss: torch.Tensor, step: int) -> None:
        self.run.log({"loss": loss.item()})

    def check(self, name: str, _) -> None:
        assert any(key.startswith("gradients/") for key in dict(self.run.summary)), name


RACED = {
    BASELINE: Plain,
    AGAIN: Plain,
    "watch": Watch,
    "watch, with the blocks' outputs": WatchOutputs,
    "_foreach_norm and log": ForeachNorm,
}
SLOW = {".norm().item() and add_scalar": NormItem, "wandb.watch": WandbWatch}


def run(device: str, quick: bool) -> Iterator[dict]:
    Trainer(device, quick).step()  # or cuBLAS's workspaces count towards the first variant's peak
    for mode in ("eager", "compiled"):
        # Or the model that has hooks would run the code that was compiled for those without.
        with ExitStack() as stack, torch._dynamo.config.patch(skip_nnmodule_hook_guards=False):
            yield from _race(mode, device, quick, stack)
        torch.compiler.reset()


def _race(mode: str, device: str, quick: bool, stack: ExitStack) -> Iterator[dict]:
    kinds = RACED | {k: v for k, v in SLOW.items() if mode == "eager" or v is not WandbWatch}
    entrants, peaks = {}, {}
    for name, kind in kinds.items():
        trainer = Trainer(device, quick)
        if mode == "compiled":
            trainer.compile()
        before = _requested_mib("current") if device == "cuda" else 0
        entrants[name] = entrant = kind(trainer, stack)
        entrant.log()  # the compiler's own peak does not count
        if device == "cuda" and name in RACED:
            torch.cuda.reset_peak_memory_stats()
            for _ in range(3):
                entrant.log()
            peaks[name] = _requested_mib("peak") - before
    race, workload = Race(entrants, device), Workload(mode, 1, dict)
    steps, names = 1 if quick else _BLOCK_STEPS, [x for x in RACED if x != BASELINE]
    rows = race.measure(names, workload, steps, for_seconds(0 if quick else 35))
    slow = [name for name in SLOW if name in entrants]
    rows += race.measure(slow, workload, 1 if quick else 2, for_seconds(0 if quick else 1))[1:]
    race.check_arrivals()
    for row in rows:
        more = peaks[name] - peaks[BASELINE] if (name := row["variant"]) in peaks else None
        yield {**row, "workload": mode, "more MiB at the peak": more}


def _requested_mib(which: str) -> float:
    """What is allocated also depends on the free blocks that happen to be at hand."""
    return torch.cuda.memory_stats()[f"requested_bytes.all.{which}"] / 2**20


def histogram(device: str, quick: bool) -> Iterator[dict]:
    """Of 2**20 floats, between launch-bound steps."""
    values, train = torch.randn(2**20, device=device), launch_bound(1, device).step
    calls, rounds = (2, 1) if quick else (100, 15)
    with ExitStack() as stack:
        loggers = {}
        for transfer in ("auto", "events"):
            directory = stack.enter_context(tempfile.TemporaryDirectory())
            loggers[transfer] = stack.enter_context(AsyncLogger(directory, transfer=transfer))
        on_host, on_device = ({name: [] for name in loggers} for _ in range(2))
        steps = itertools.count()
        for _, (name, logger) in itertools.product(range(rounds), loggers.items()):
            spent = 0.0
            for step in itertools.islice(steps, calls):
                train()
                began = time.perf_counter()
                logger.histogram("x", values, step)
                spent += time.perf_counter() - began
            on_host[name].append(1e6 * spent / calls)
            if device == "cuda":
                on_device[name].append(_device_us(lambda x=logger: x.histogram("x", values)))
            assert logger.flush()
        for name, logger in loggers.items():
            assert logger.stats()["TensorBoard"]["written"] >= rounds * calls
            yield {
                "counted by": "our kernels" if logger.transfer == "kernel" else "torch ops",
                "µs in the call": estimate(on_host[name]),
                "µs on the device": estimate(on_device[name]) if on_device[name] else None,
            }


def _device_us(call) -> float:
    """The device is kept busy until all of the call's work is queued."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(10**7)
    start.record()
    call()
    end.record()
    end.synchronize()
    return 1e3 * start.elapsed_time(end)
