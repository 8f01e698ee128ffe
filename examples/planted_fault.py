"""One layer of a small transformer goes wrong, and `logger.watch` says which, and when.

A hook stands for a faulty kernel. At step 80 it makes one gradient 300 times too large for three
steps, and at step 150 it puts a NaN into it. Clipping hides the first, so the loss shows nothing.
It also spreads the NaN to every layer, and the loss shows that only a step later.
"""

import argparse
import shlex

import torch
from torch import nn
from torch.nn import functional as F

from asynclog import AsyncLogger

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--logdir", default="runs/planted_fault")
parser.add_argument("--picture", default="heatmap.png")
options = parser.parse_args()

WIDTH, TOKENS, LENGTH = 32, 16, 12
FAULTY, SPIKE_STEPS, NAN_STEP = "blocks.2.mlp.down.weight", (80, 81, 82), 150
device = "cuda" if torch.cuda.is_available() else "cpu"


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, False), nn.Linear(WIDTH, WIDTH, False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.out(F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), is_causal=True))


class MLP(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, False), nn.Linear(4 * WIDTH, WIDTH, False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(F.gelu(self.up(x)))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention, self.mlp = Attention(), MLP()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(F.rms_norm(x, [WIDTH]))
        return x + self.mlp(F.rms_norm(x, [WIDTH]))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(TOKENS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(4)))
        self.head = nn.Linear(WIDTH, TOKENS, False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.blocks(self.tokens(tokens) + self.positions.weight)
        return self.head(F.rms_norm(x, [WIDTH]))


def next_batch() -> tuple[torch.Tensor, torch.Tensor]:
    """Each token is the last one plus 0, 1 or 2."""
    tokens = torch.randint(3, (32, LENGTH + 1), device=device).cumsum(1) % TOKENS
    return tokens[:, :-1], tokens[:, 1:]


def fault(gradient: torch.Tensor) -> torch.Tensor:
    gradient = gradient * (300 if logger.step in SPIKE_STEPS else 1)
    if logger.step == NAN_STEP:
        gradient[0, 0] = torch.nan
    return gradient


torch.manual_seed(0)
model = Transformer().to(device)
model.get_parameter(FAULTY).register_hook(fault)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

with AsyncLogger(options.logdir) as logger:
    watch = logger.watch(model, optimizer, outputs=Block)
    for step in range(160):
        logger.step = step
        x, y = next_batch()
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x).flatten(0, 1), y.flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        logger.log(loss)

print(*watch.spikes, sep="\n")
watch.heatmap("grad_norm").save(options.picture)
print(f"The heat map is in {options.picture}. For the curves, run")
print(f"  tensorboard --logdir {shlex.quote(options.logdir)} --samples_per_plugin scalars=1000000")
