"""This module finds a model's modules and parameters, and measures the parameters by optimizer."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain
from operator import attrgetter, is_, is_not
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from asynclog.capture.media import encodable
from asynclog.device.torch_private import add_each, local_part, negate_each
from asynclog.watch.context import Context
from asynclog.watch.kernel import Tensors
from asynclog.watch.pieces import count_shards
from asynclog.watch.statistics import Layers
from asynclog.watch.sums import LayerNumbers, Source, Sums, Tables

# Under these names, torch.compile, checkpointing and Lightning's Fabric hold what they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_forward_module")
_ROOT = "model"

# These run for each parameter at each step, and need no frame of Python.
_gradient_of = attrgetter("grad")
_exists = partial(is_not, None)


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
    return [list(map(id, _parameters_of(each))) for each in optimizers]


def holds(optimizer: Optimizer, tensor: Tensor | None) -> bool:
    return any(map(partial(is_, tensor), _parameters_of(optimizer)))


def gradients_of(optimizer: Optimizer) -> Iterator[Tensor]:
    """Unlike its model, an optimizer holds FSDP2's shards at all times."""
    return filter(_exists, map(_gradient_of, _parameters_of(optimizer)))


def _parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return chain.from_iterable([group["params"] for group in optimizer.param_groups])


def _line_up(optimizers: Sequence[Optimizer]) -> Iterator[object]:
    """Yield each optimizer and its parameters, then None. So no result is the start of another."""
    parts: list[Iterable[object]] = []
    for each in optimizers:
        parts += [each], _parameters_of(each)
    return chain(*parts, [None])


class Selection(NamedTuple):
    """These are some of a model's layers, with a tensor or None for each."""

    layers: LayerNumbers
    tensors: Tensors


class Parameters:
    """The watcher builds this again whenever an optimizer's set of parameters changes."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        statistics: Sequence[str],
        tables: Tables,
        context: Context,
    ) -> None:
        found = named_parameters(model).items()
        self.by_name = {name: p for name, p in found if p.is_floating_point() or p.is_complex()}
        self._held = list(_line_up(optimizers))
        tensors = list(self.by_name.values())
        self._tables, self._context = tables, context

        def select(layers: Iterable[int]) -> Selection:
            numbers = array("q", sorted(layers))
            return Selection(numbers, tuple(tensors[layer] for layer in numbers))

        layer_of = {id(tensor): layer for layer, tensor in enumerate(tensors)}
        # For each optimizer: the layers that it steps, and those whose weights are measured then.
        first, *others = (
            {layer_of[x] for x in ids if x in layer_of} for ids in holdings(optimizers)
        )
        self._stepped = list(map(select, [first, *others]))
        self.weights = [select(first | set(layer_of.values()).difference(*others))]
        self.weights += self._stepped[1:]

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
        return all(each.layers for each in self._stepped)

    def is_of(self, optimizers: Sequence[Optimizer]) -> bool:
        """Tell whether they hold the same parameters as when this was built.

        It compares no ids, since an audit hook, as that of filelock, makes each `id` a slow call.
        """
        return all(map(is_, self._held, _line_up(optimizers)))

    def is_like(self, other: "Parameters") -> bool:
        return other is self or all(map(is_, self._held, other._held))

    def gradients(self, optimizer: int) -> Selection:
        layers, weights = self._stepped[optimizer]
        return Selection(layers, tuple(map(_gradient_of, weights)))

    def last_gradient(self, optimizer: int) -> tuple[Tensor, Tensor] | None:
        """Return the last weight that has a gradient, and that gradient."""
        for weight in reversed(self._stepped[optimizer].tensors):
            if weight is not None and (gradient := weight.grad) is not None:
                return weight, gradient
        return None

    def trained_weights(self, optimizer: int) -> dict[int, Tensor]:
        """Return each weight that has a gradient, by layer."""
        pairs = zip(*self._stepped[optimizer], strict=True)
        return {layer: x for layer, x in pairs if x is not None and x.grad is not None}

    def measure(self, source: Source, selection: Selection, in_capture: bool) -> Sums:
        sums = Sums(self._tables, source, in_capture)
        self._context.measure(sums, *selection, self.layers.layer_names)
        return sums


class Update:
    """Finds how a step changes the weights, which takes a copy of them."""

    def __init__(self, weights: dict[int, Tensor]) -> None:
        self._weights = weights
        with torch.no_grad():
            self._changes = negate_each(self._local_parts())

    def finish(self) -> Selection:
        with torch.no_grad():
            add_each(self._changes, self._local_parts())
        return Selection(array("q", self._weights), tuple(self._changes))

    def _local_parts(self) -> list[Tensor]:
        return list(map(local_part, self._weights.values()))
