"""This module finds a model's modules and parameters, and measures the parameters by optimizer."""

from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from asynclog.capture.media import encodable
from asynclog.device.torch_private import is_dtensor
from asynclog.watch.context import Context
from asynclog.watch.statistics import Layers
from asynclog.watch.sums import Sums, count_shards

# Under these names, torch.compile, checkpointing and Lightning's Fabric hold what they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_forward_module")
_ROOT = "model"


class CannotWatch(TypeError, ValueError):
    """The model or its optimizer is of a kind that no options would make watchable."""

    def __reduce__(self) -> tuple[type[ValueError], tuple[object, ...]]:
        return ValueError, self.args  # pickles hold public names only


class Node(NamedTuple):
    name: str
    wrappers: list[nn.Module]  # from the outermost in. The last is the module itself

    @property
    def module(self) -> nn.Module:
        return self.wrappers[-1]


def unwrap(module: nn.Module) -> list[nn.Module]:
    """Return the module, and each module that it only wraps. DDP calls its child `module`."""
    children = dict(module.named_children())
    if "_fsdp_wrapped_module" in children:
        raise CannotWatch(
            "watch cannot tell the layers apart in FullyShardedDataParallel: use FSDP2's "
            "torch.distributed.fsdp.fully_shard"
        )
    has_parameters = next(module.parameters(recurse=False), None) is not None
    is_bare = list(children) == ["module"] and not has_parameters
    inner = "module" if is_bare else next(filter(children.__contains__, _WRAPPED), None)
    return [module] if inner is None else [module, *unwrap(children[inner])]


def walk(model: nn.Module, parents_first: bool = True) -> Iterator[Node]:
    """Yield each module once, in the order of declaration."""
    seen: set[int] = set()

    def visit(name: str, outermost: nn.Module) -> Iterator[Node]:
        node = Node(name, unwrap(outermost))
        if id(node.module) not in seen:
            seen.add(id(node.module))
            yield from [node] * parents_first
            for part, child in node.module.named_children():
                yield from visit(_join(name, part), child)
            yield from [node] * (not parents_first)

    return visit("", model)


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """A tied parameter appears once, under its first name."""
    found: dict[int, tuple[str, nn.Parameter]] = {}
    for node in walk(model):
        for part, parameter in node.module.named_parameters(recurse=False):
            found.setdefault(id(parameter), (_join(node.name, part), parameter))
    return dict(found.values())


def is_fully_sharded(model: nn.Module) -> bool:
    return any(hasattr(module, "reshard") for module in model.modules())


def choose_modules(model: nn.Module, outputs: object) -> dict[str, nn.Module]:
    """Return the modules to hook, by name, each after its children.

    A hook goes on the outermost wrapper, which keeps it out of code that is compiled or recomputed.
    But the loop may call the model itself through any of its wrappers.
    """
    is_many = isinstance(outputs, Iterable) and not isinstance(outputs, str | nn.Sequential)
    is_many &= not isinstance(outputs, nn.Module) or isinstance(outputs, nn.ModuleList)
    wanted = list(outputs) if is_many else [outputs]  # type: ignore[call-overload]
    nodes = [node for node in walk(model, parents_first=False) if _can_be_hooked(node.module)]
    chosen: set[str] = set()
    for each in wanted:
        if not (found := [node.name for node in nodes if _matches(node, each)]):
            some = ", ".join([f"{x.name} ({type(x.module).__name__})" for x in nodes if x.name][:6])
            has = f"It has {some} ..." if some else "It has none that takes hooks"
            raise ValueError(f"no module of the model fits outputs={each!r:.80}. {has}")
        chosen.update(found)
    return {
        node.name or _ROOT: node.wrappers[0] if node.name else node.module
        for node in nodes
        if node.name in chosen
    }


def _matches(node: Node, wanted: object) -> bool:
    if isinstance(wanted, str):
        return node.name == wanted or bool(node.name and fnmatchcase(node.name, wanted))
    if isinstance(wanted, nn.Module):
        return any(wanted is each for each in node.wrappers)
    if isinstance(wanted, type) and issubclass(wanted, nn.Module):
        return any(isinstance(each, wanted) for each in node.wrappers)
    raise TypeError(f"outputs takes module classes, name globs or modules, not {wanted!r:.80}")


def _can_be_hooked(module: nn.Module) -> bool:
    """TorchScript takes no hooks, and a container such as ModuleList is never called."""
    if isinstance(module, torch.jit.ScriptModule):
        return False
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def _join(prefix: str, part: str) -> str:
    return encodable(f"{prefix}.{part}" if prefix else part)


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
