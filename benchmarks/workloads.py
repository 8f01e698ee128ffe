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
    step: Callable[[], Metrics]
    seconds: float  # rounds go on for this long
    slow_steps: int  # in a round of the variants that would take too long at full length


def _trainer(model: nn.Module, loss_of: Callable[[], torch.Tensor], count: int, device: str):
    on_gpu = device == "cuda"
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True, capturable=on_gpu)
    names = ["loss", *(f"metric/{index}" for index in range(1, count))]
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
    layers = nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)
    model = nn.Sequential(*layers).to(device)
    x, y = torch.randn(256, 784, device=device), torch.randint(10, (256,), device=device)
    return _trainer(model, lambda: nn.functional.cross_entropy(model(x), y), count, device)


def launch_bound(count: int, device: str) -> Workload:
    slow_steps = 100 if device == "cuda" else 10
    return Workload("launch-bound", _mlp_step(count, device), seconds=48, slow_steps=slow_steps)


def graphed(count: int, device: str) -> Workload:
    step = _mlp_step(count, device)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        outputs = step()

    def replay() -> Metrics:
        graph.replay()
        return outputs

    replay.captured = step  # the graph does not keep the model alive
    return Workload("graphed", replay, seconds=18, slow_steps=150)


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

    return Workload("loading", step, seconds=18, slow_steps=8)
