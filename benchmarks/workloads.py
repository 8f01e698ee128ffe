"""Training steps to log from. Each gives its metrics whether or not anything logs them."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

Metrics = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Workload:
    name: str
    count: int  # of its metrics
    step: Callable[[], Metrics]


def metric_names(count: int) -> list[str]:
    return ["loss", *(f"metric/{index}" for index in range(1, count))]


def metrics(count: int, device: str) -> Metrics:
    return {name: torch.rand((), device=device) for name in metric_names(count)}


def _trainer(model: nn.Module, loss_of: Callable[[], torch.Tensor], count: int, device: str):
    on_gpu = device == "cuda"
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True, capturable=on_gpu)
    names = metric_names(count)
    factors = torch.arange(1, count + 1, device=device)

    def step() -> Metrics:
        optimizer.zero_grad()
        loss = loss_of()
        loss.backward()
        optimizer.step()
        values = [loss] if count == 1 else (loss.detach() * factors).unbind()
        return dict(zip(names, values, strict=True))

    return step


def _mlp_step(count: int, device: str) -> Callable[[], Metrics]:
    width, batch = (1024, 256) if device == "cuda" else (64, 64)
    hidden = nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    model = nn.Sequential(*hidden, nn.Linear(width, 10)).to(device)
    x, y = torch.randn(batch, 784, device=device), torch.randint(10, (batch,), device=device)
    return _trainer(model, lambda: nn.functional.cross_entropy(model(x), y), count, device)


def launch_bound(count: int, device: str) -> Workload:
    return Workload("launch-bound", count, _mlp_step(count, device))


def graphed(count: int, device: str, inside: Callable[[Metrics], object] = len) -> Workload:
    """`inside` gets the step's metrics during the capture."""
    step = _mlp_step(count, device)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        inside(outputs := step())

    def replay() -> Metrics:
        graph.replay()
        return outputs

    replay.captured = step  # the graph does not keep the model alive
    return Workload("graphed", count, replay)


def shortest(count: int, device: str) -> tuple[Workload, int]:
    """The shortest step that the device has, and how many of them make a block."""
    return (graphed(count, device), 1_000) if device == "cuda" else (launch_bound(count, device), 3)


def loading(count: int, device: str) -> Workload:
    width, depth, batch, length = (4096, 2, 16, 512) if device == "cuda" else (128, 2, 8, 64)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    layer = nn.TransformerEncoderLayer(width, width // 128, 4 * width, 0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, depth, enable_nested_tensor=False).to(device, dtype)
    x = torch.randn(batch, length, width, device=device, dtype=dtype)
    train = _trainer(model, lambda: (model(x) - x).float().square().mean(), count, device)

    def step() -> Metrics:
        time.sleep(0.015)
        return train()

    return Workload("loading", count, step)
