"""These forward hooks measure modules' outputs, in eager and in compiled code alike."""

import itertools
from array import array
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from asynclog.device import devices
from asynclog.device.torch_private import (
    count_dispatch_modes,
    define_effect,
    forward_hooks_of,
    is_being_exported,
    is_dtensor,
    is_eager_code_traced,
    is_in_backward,
    without_dispatch_modes,
)
from asynclog.watch.context import Context
from asynclog.watch.sums import Sums, Tables
from asynclog.watch.torch_ops import fused_row_of

_MOST_CALLS = 2**17  # in one step. Their rows take 6 MiB
# Between the ops that it fuses, the compiler keeps these in float32. Passing such a tensor to our
# op would round it, and so change the training. Its sums are taken inside the graph instead.
_ROUNDED = (torch.bfloat16, torch.float16)

_hook_ids = itertools.count()
_hooks: "WeakValueDictionary[int, _Hook]" = WeakValueDictionary()  # by hook id


class Passes(Sums):
    """This holds the sums of one step's outputs, with a row for each call of a module."""

    def __init__(self, tables: Tables, in_capture: bool, step: int | None) -> None:
        super().__init__(tables, "output", in_capture)
        self.step = step  # the loop's step at the last call
        self.calls = 0
        self.seen_forward: set[int] = set()  # layers
        self.forward_order: list[int] | None = None  # of the layers, if the rows are in another


class Outputs:
    """Any thread may run a forward pass, and autograd's threads may recompute one."""

    def __init__(
        self,
        model: nn.Module,
        modules: dict[str, nn.Module],
        tables: Tables,
        context: Context,
        send_skipped: Callable[[list[Passes], int], None],
    ) -> None:
        """`send_skipped` gets the outputs of a step that had no optimizer step, with that step."""
        self.is_wanted = True  # the coming step is to be measured
        self.unseen = dict(enumerate(modules))  # the modules whose hook has not yet run
        self._model = model
        self._modules = modules
        self._layer_names = list(modules)
        self._layers = [array("q", [layer]) for layer in range(len(modules))]
        self._tables, self._context = tables, context
        self._send_skipped = send_skipped
        self._lock = context.recorder.queue.lock
        self._first_calls: dict[int, None] = {}  # layers, in the order of a forward pass
        # By whether a graph is being captured, and whether the model is in training mode.
        self._passes: dict[tuple[bool, bool], Passes] = {}

    def hook(self, undo: ExitStack) -> None:
        for layer, module in enumerate(self._modules.values()):
            undo.callback(_keep_out_of_copies(forward_hooks_of(module)))
            undo.callback(module.register_forward_hook(_Hook(self, layer)).remove)

    def take(self, in_capture: bool) -> list[Passes]:
        """Return the new passes. Evaluation mode counts only if the step had no other pass."""
        if not self._passes:
            return []
        with self._lock:
            found = [self._passes.pop((in_capture, mode), None) for mode in (True, False)]
        return [each for each in found if each is not None][:1]

    def note_call(self, layer: int) -> None:
        self._first_calls[layer] = None

    def see_next(self, layer: int, output: object) -> bool:
        """Do what `see` does, if this only continues an eager forward pass. Tell whether it did.

        A block pushes this code out of the processor's caches, so each call in it costs 1 to 2 µs.
        It runs no torch op and takes no fake tensor, so an export or a dispatch mode needs no test.
        """
        if (
            not (self.is_wanted and self._context.is_open)
            or is_in_backward()
            or is_eager_code_traced()
        ):
            return False
        if type(output) is not Tensor and (output := _first_float(output)) is None:
            return False
        with self._lock:
            passes = self._passes.get((False, self._model.training))
            if not (passes and passes.parts and passes.step == self._context.shared_step):
                return False
            if passes.calls >= _MOST_CALLS or not passes.add_next(self._layers[layer], output):
                return False
            passes.calls += 1
            passes.seen_forward.add(layer)
            self._first_calls[layer] = None
        self.unseen.pop(layer, None)
        return True

    def see(self, layer: int, output: Tensor, size: int = 0) -> None:
        """With a `size`, `output` is the row of sums for an output with that many elements."""
        if count_dispatch_modes():
            # Selective checkpointing would cache our ops' results, and hand them to the model's.
            with without_dispatch_modes():
                return self.see(layer, output, size)
        in_capture, context = devices.in_capture(), self._context
        if not (self.is_wanted or in_capture) or not context.is_open:
            return None
        if in_capture:
            context.graph.check()
        with self._lock:
            passes = self._current_passes(in_capture)
            if not is_in_backward():
                passes.seen_forward.add(layer)
                self._first_calls[layer] = None
            elif layer in passes.seen_forward:  # it is being recomputed
                return None
            elif passes.forward_order is None:
                # This is reentrant checkpointing, whose first pass looks like an evaluation.
                passes.forward_order = [*self._first_calls, *range(len(self._layer_names))]
            passes.calls += 1
            if passes.calls > _MOST_CALLS:
                context.warn_once(
                    "too many outputs",
                    f"the watched modules were called {_MOST_CALLS:,} times with no optimizer "
                    "step, so their further outputs in this step are left out",
                )
            elif size:
                passes.add_rows([layer], [size], output)
            else:
                context.measure(passes, self._layers[layer], (output,), self._layer_names)
        self.unseen.pop(layer, None)
        return None

    def _current_passes(self, in_capture: bool) -> Passes:
        """Outputs stay at the `logger.step` of their pass. If that is not set, they join the next
        optimizer step, unless the loop has dropped them: it has moved on, and no gradient is left.
        """
        key, step = (in_capture, self._model.training), self._context.shared_step
        passes = self._passes.get(key)
        if passes is not None and passes.step != step and key == (False, True):
            # The loop sets `logger.step` before a pass, but logs a step after the pass.
            is_set = self._context.recorder.steps.fixed is not None
            own = passes.step if is_set else step
            passes.step = step
            is_over = is_set or all(each.grad is None for each in self._model.parameters())
            if is_over and own is not None and own >= 0 and not is_in_backward():
                self._send_skipped([self._passes.pop(key)], own)
        if key not in self._passes:
            self._passes[key] = Passes(self._tables, in_capture, step)
        return self._passes[key]


class _Hook:
    def __init__(self, outputs: Outputs, layer: int) -> None:
        self.outputs, self.layer = outputs, layer
        hook_id = next(_hook_ids)
        _hooks[hook_id] = self
        # For compiled code. An int would be a constant, and each block would need its own graph.
        self._hook_id = torch.tensor(hook_id, device="cpu")

    def __call__(self, module: nn.Module, inputs: object, output: object) -> None:
        if is_dynamo_compiling():
            if torch.is_grad_enabled() and (tensor := _to_measure(output)) is not None:
                self._add_to_graph(tensor)
        elif not torch.is_grad_enabled():
            self.outputs.note_call(self.layer)
        elif self.outputs.see_next(self.layer, output):
            return
        elif (tensor := _to_measure(output)) is not None:
            self.outputs.see(self.layer, tensor)

    def _add_to_graph(self, tensor: Tensor) -> None:
        local: Any = tensor.detach()
        local = local.to_local() if is_dtensor(local) else local
        if local.dtype in _ROUNDED and local.numel() > 0:
            _see_in_graph(self._hook_id, fused_row_of(local), local.numel())
        else:
            _see_in_graph(self._hook_id, local, 0)


def _to_measure(output: object) -> Tensor | None:
    return None if is_being_exported() else _first_float(output)


def _first_float(output: object) -> Tensor | None:
    """In a tuple or a mapping, the first float tensor is usually the hidden state."""
    if isinstance(output, Tensor):
        return output if output.is_floating_point() or output.is_complex() else None
    if isinstance(output, dict):
        output = list(output.values())
    for part in output if isinstance(output, (tuple, list)) else ():
        if (found := _first_float(part)) is not None:
            return found
    return None


def _see(hook_id: Tensor, output: Tensor, size: int) -> None:
    if (hook := _hooks.get(int(hook_id))) is not None:
        hook.outputs.see(hook.layer, output, size)


_see_in_graph = define_effect(
    "asynclog::watch", "(Tensor hook_id, Tensor output, SymInt size) -> ()", _see
)


def _keep_out_of_copies(hooks: Any) -> Callable[[], None]:
    """Have `deepcopy` and `pickle` leave our hooks out of this dict. Return an undo function.

    So an averaged copy of the model is not watched, and a saved model loads without asynclog.
    """

    def others() -> list[tuple[int, object]]:
        return [(key, hook) for key, hook in hooks.items() if not isinstance(hook, _Hook)]

    def undo() -> None:
        if len(others()) == len(hooks):
            vars(hooks).pop("__reduce_ex__", None)

    hooks.__reduce_ex__ = lambda _: (OrderedDict, (), None, None, iter(others()))
    return undo
