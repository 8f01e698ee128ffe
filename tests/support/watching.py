"""A small model to watch, and its statistics as they follow from their definitions, in float64."""

import math
from collections import defaultdict
from functools import partial

import pytest
import torch
from torch import nn

ALL = ("grad_norm", "grad_max", "grad_zeros", "weight_norm", "weight_max", "update_ratio")


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class Net(nn.Module):
    """`run` is how a block is called. `head` is declared first, though it runs last."""

    def __init__(self, width=8, depth=3, run=None):
        super().__init__()
        self.head = nn.Linear(width, 1)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.run = run

    def forward(self, x):
        for block in self.blocks:
            x = block(x) if self.run is None else self.run(block, x)
        return self.head(x).float().square().mean()


def make(device="cpu", optimizer=torch.optim.SGD, **options):
    torch.manual_seed(0)
    model = Net(**options).to(device)
    return model, optimizer(model.parameters(), lr=0.01)


def batches(count, device="cpu", size=4):
    return torch.randn(count, size, 8, generator=torch.Generator().manual_seed(1)).to(device)


def train(logger, model, optimizer, data, first=0):
    for step, x in enumerate(data, first):
        optimizer.zero_grad()
        (loss := model(x)).backward()
        optimizer.step()
        logger.log(loss, step)


def _clip_in_place(parameters):
    for parameter in parameters:
        parameter.grad.mul_(1e-3)


def _clip_data(parameters):
    for parameter in parameters:
        parameter.grad.data.clamp_(-1e-3, 1e-3)


def _replace(parameters):
    for parameter in parameters:
        parameter.grad = parameter.grad.clamp(-1e-3, 1e-3)


CLIPS = {
    "norm": partial(nn.utils.clip_grad_norm_, max_norm=1e-3),
    "value": partial(nn.utils.clip_grad_value_, clip_value=1e-3),
    "in place": _clip_in_place,
    "data": _clip_data,
    "replaced": _replace,
}


def train_clipped(
    logger, model, optimizer, data, clip="norm", parts=1, set_to_none=True, scaler=None, first=0
):
    """Each batch is `parts` micro-batches. Gives the reference, from just before the clipping."""
    reference, scaler = Reference(model), scaler or torch.amp.GradScaler("cpu", enabled=False)
    for step, x in enumerate(data, first):
        optimizer.zero_grad(set_to_none)
        for part in x.chunk(parts):
            scaler.scale(loss := model(part)).backward()
        scaler.unscale_(optimizer)
        reference.before(step)
        CLIPS[clip](list(model.parameters()))
        scaler.step(optimizer)
        scaler.update()
        reference.after(step)
        logger.log(loss, step)
    return reference


def elements(tensor):
    return tensor.detach().cpu().to_dense().flatten().double()


def norm(tensor):
    """As torch's, but no square overflows."""
    return math.nan if elements(tensor).isnan().any() else math.hypot(*elements(tensor).tolist())


def largest(tensor):
    return elements(tensor).abs().max().item() if tensor.numel() else 0.0


class Reference:
    """Keeps copies of the tensors without waiting for them, and does its sums at the end."""

    def __init__(self, model, outputs=()):
        self._parameters = dict(model.named_parameters())
        self._kept = defaultdict(lambda: defaultdict(dict))  # by step, kind and name
        self._outputs = defaultdict(list)
        self.sees_outputs = True
        for name, module in model.named_modules():
            if isinstance(module, outputs):
                module.register_forward_hook(lambda *x, name=name: self._see(name, x[2]))

    def before(self, step, scale=1):
        kept = self._kept[step]
        for name, parameter in self._parameters.items():
            kept["weight"][name] = parameter.detach().clone()
            if parameter.grad is not None:
                kept["grad"][name] = parameter.grad.clone() / scale
        kept["output"] = {name: torch.cat(parts) for name, parts in self._outputs.items()}
        self._outputs.clear()

    def after(self, step):
        kept = self._kept[step]
        kept["update"] = {x: self._parameters[x].detach() - kept["weight"][x] for x in kept["grad"]}

    def skipped(self, step):
        self._kept[step]["grad"], self._kept[step]["update"] = {}, {}

    def curves(self, stats=("grad_norm", "grad_max", "weight_norm")):
        curves = defaultdict(list)
        for step, kept in self._kept.items():
            for name, value in _statistics(kept):
                if name.partition("/")[0] in (*stats, "output_rms", "output_max"):
                    curves[name].append((step, value))
        return dict(curves)

    def _see(self, name, output):
        if self.sees_outputs:
            self._outputs[name].append(output.detach().flatten().clone())


def plain_training(data, outputs=Block, first=0):
    """The reference for `make`'s model, trained on these batches in eager code and unwatched."""
    model, optimizer = make(data[0].device)
    reference = Reference(model, outputs)
    for step, x in enumerate(data, first):
        optimizer.zero_grad()
        model(x).backward()
        reference.before(step)
        optimizer.step()
        reference.after(step)
    return reference


def _statistics(kept):
    for name, grad in kept["grad"].items():
        yield f"grad_norm/{name}", norm(grad)
        yield f"grad_max/{name}", largest(grad)
        yield f"grad_zeros/{name}", (elements(grad) == 0).double().mean().item()
    if kept["grad"]:
        yield "grad_norm/total", norm(torch.cat(list(map(elements, kept["grad"].values()))))
    for name, weight in kept["weight"].items():
        yield f"weight_norm/{name}", norm(weight)
        yield f"weight_max/{name}", largest(weight)
        if name in kept["update"] and norm(weight):
            yield f"update_ratio/{name}", norm(kept["update"][name]) / norm(weight)
    for name, output in kept["output"].items():
        yield f"output_rms/{name}", norm(output) / math.sqrt(output.numel())
        yield f"output_max/{name}", largest(output)


def watched(curves):
    return {name: points for name, points in curves.items() if "/" in name and "val" not in name}


def assert_curves(found, expected, rel=1e-6):
    found = watched(found)
    assert expected
    assert set(found) == set(expected), set(found) ^ set(expected)
    for name, points in expected.items():
        assert [step for step, _ in found[name]] == [step for step, _ in points], found[name]
        values = [value for _, value in found[name]]
        assert values == pytest.approx([x for _, x in points], rel=rel, abs=0, nan_ok=True), (
            name,
            values,
        )
