"""This module assigns a model's parameters to its optimizers, and measures them."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from asynclog.device.torch_private import is_dtensor
from asynclog.watch.context import Context
from asynclog.watch.model import named_parameters
from asynclog.watch.statistics import Layers
from asynclog.watch.sums import Sums, count_shards


def holdings(optimizers: Sequence[Optimizer]) -> list[list[int]]:
    """Return the ids of each optimizer's parameters."""
    return [[id(p) for group in x.param_groups for p in group["params"]] for x in optimizers]


def gradients_of(optimizer: Optimizer) -> list[Tensor]:
    """Unlike its model, an optimizer holds FSDP2's shards at all times."""
    groups = optimizer.param_groups
    return [grad for group in groups for p in group["params"] if (grad := p.grad) is not None]


class Parameters:
    """The watcher builds this again whenever an optimizer's set of parameters changes."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        statistics: Sequence[str],
        context: Context,
    ) -> None:
        found = named_parameters(model).items()
        self.by_name = {name: p for name, p in found if p.is_floating_point() or p.is_complex()}
        self.holdings = holdings(optimizers)
        self._tensors = tensors = list(self.by_name.values())
        self._context = context

        layer_of = {id(tensor): layer for layer, tensor in enumerate(tensors)}
        # For each optimizer: the layers that it steps, and those whose weights are measured then.
        self._stepped = [
            sorted({layer_of[x] for x in ids if x in layer_of}) for ids in self.holdings
        ]
        others = set(range(len(tensors))).difference(*self._stepped[1:])
        self._weight_layers = [sorted({*self._stepped[0], *others}), *self._stepped[1:]]

        shards = list(map(count_shards, tensors))
        if not context.has_ranks and max(shards, default=1) > 1:
            shards = [1] * len(shards)
            context.warn_once(
                "shards",
                "the model is sharded, and watch sees only this rank's part of each layer: give "
                "the logger distributed=True, and call watch on every rank",
            )
        self.layers = Layers(list(self.by_name), shards, statistics, context.scope, context.names)

    @property
    def fits_each_optimizer(self) -> bool:
        return all(self._stepped)

    def gradients(self, optimizer: int) -> list[tuple[int, Tensor]]:
        tensors = self._tensors
        return [
            (x, grad) for x in self._stepped[optimizer] if (grad := tensors[x].grad) is not None
        ]

    def weights(self, optimizer: int) -> list[tuple[int, Tensor]]:
        tensors = self._tensors
        return [
            (x, tensors[x])
            for x in self._weight_layers[optimizer]
            if not nn.parameter.is_lazy(tensors[x])
        ]

    def trained_weights(self, optimizer: int) -> dict[int, Tensor]:
        return {layer: self.local(layer) for layer, _ in self.gradients(optimizer)}

    def local(self, layer: int) -> Tensor:
        """Return this rank's part of the layer's weight."""
        weight: Any = self._tensors[layer].detach()
        return weight.to_local() if is_dtensor(weight) else weight

    def gradient_of(self, layer: int) -> Tensor | None:
        return self._tensors[layer].grad

    def measure(self, what: str, tensors: Iterable[tuple[int, Tensor]]) -> Sums:
        sums = Sums(self._context.allows_kernel)
        sums.add(self._context.pieces(what, tensors, self.layers.layer_names))
        return sums
