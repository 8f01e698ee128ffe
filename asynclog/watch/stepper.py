"""A stepper measures the steps of one optimizer.

A step's gradients are measured at the end of the last backward pass that changed them, before any
clipping. If no pass did, they are measured at the step. `measure` overrides both.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import NamedTuple, Protocol

from torch import Tensor
from torch.optim import Optimizer

from asynclog.device import devices
from asynclog.device.torch_private import (
    BackwardPass,
    count_autograd_nodes,
    is_in_backward,
    version_of,
)
from asynclog.watch.context import Context
from asynclog.watch.model import Parameters, Update, gradients_of, holds
from asynclog.watch.outputs import Outputs
from asynclog.watch.reading import DeferredStep, Measurement
from asynclog.watch.sums import Sums


class Owner(Protocol):
    """The steppers of one watch share this. `Watcher` implements it."""

    sources: set[str]  # of its statistics
    optimizers: Sequence[Optimizer]
    outputs: Outputs
    steps_done: int  # of all its optimizers
    nodes_at_last_step: int

    def current_parameters(self) -> Parameters: ...

    def new_measurement(self) -> Measurement: ...

    def new_deferred_step(self, optimizer: int, again: bool) -> DeferredStep:
        """The result will be told the step of the gradients that are now ready."""

    def keep_for_replays(self, measurement: Measurement, optimizer: int) -> None: ...

    def note_extra_pass(self) -> None: ...

    def note_step(self) -> None: ...


class _Backward(NamedTuple):
    """Holds the sums of the gradients after a backward pass, until a step takes them."""

    parameters: Parameters
    sums: Sums
    in_capture: bool


@dataclass
class _Step:
    """Holds an optimizer step's state, from when its gradients are measured until it is over."""

    parameters: Parameters
    in_capture: bool
    nodes: int
    steps_before: int
    loop_step: int | None
    is_unscaled: bool
    is_repeat: bool  # it replaces an earlier measurement of the same step
    measurement: Measurement | None = None  # None for a step that `every` skips
    deferred: DeferredStep | None = None  # None until `_claim`, and in a capture
    sample: tuple[Tensor, Tensor] | None = None  # a weight and its gradient, which may be replaced
    update: Update | None = None


class Stepper:
    """Listens to an optimizer's hooks. The thread that steps the optimizer owns it."""

    def __init__(self, index: int, every: int, owner: Owner, context: Context) -> None:
        self._count = 0  # of the steps that are over
        self._index = index
        self._every = every
        self._owner = owner
        self._context = context
        self._step: _Step | None = None
        self._backward: _Backward | None = None  # the last since the last step
        self._divisor: Tensor | None = None  # a GradScaler's scale, which is in those gradients
        # For each CUDA graph that has a backward pass but no step: what each replay refills.
        self._replayed: list[_Backward | None] = []
        self._scale: Tensor | None = None  # if there is a GradScaler
        self._is_unscaled = False  # the scaler has unscaled since the last step

    @property
    def is_due(self) -> bool:
        return self._count % self._every == 0

    def measure(self, backward: _Backward | None = None) -> None:
        """Measure the gradients now, or use `backward`. This replaces the step's earlier sums."""
        if not self._context.is_open:
            return
        if in_capture := devices.in_capture():
            self._context.graph.check()
        self._send_if_abandoned(is_new_attempt=True)
        earlier, owner = self._step, self._owner
        parameters = owner.current_parameters()
        if backward is not None and not backward.parameters.is_like(parameters):
            backward = None
        step = _Step(
            parameters,
            in_capture,
            count_autograd_nodes(),
            owner.steps_done,
            self._context.shared_step,
            self._is_unscaled and backward is None,
            is_repeat=earlier is not None and earlier.deferred is not None,
        )
        step.sample = parameters.last_gradient(self._index)
        if in_capture or self.is_due:
            step.measurement = measurement = owner.new_measurement()
            if earlier is not None and (replaced := earlier.measurement) is not None:
                measurement.outputs += replaced.outputs
                if earlier.deferred is not None:  # the loop may have skipped it for its NaN
                    earlier.deferred.send(replace(replaced, makes_points=False, scale=self._scale))
            if backward is not None:
                measurement.sums["grad"], measurement.divisor = backward.sums, self._divisor
            elif "grad" in owner.sources:
                gradients = parameters.gradients(self._index)
                measurement.sums["grad"] = parameters.measure("grad", gradients, in_capture)
            if owner.sources & {"weight", "update"}:
                weights = parameters.weights[self._index]
                measurement.sums["weight"] = parameters.measure("weight", weights, in_capture)
        self._step = step
        if len(owner.optimizers) == 1:  # with several, this one may not be the next to step
            self._claim(step)

    def send_unfinished(self) -> None:
        """Send what `measure` took for a step that never came, as that step may have gone wrong."""
        step, self._step, self._is_unscaled = self._step, None, False
        if step is None or step.in_capture or step.steps_before != self._owner.steps_done:
            return
        if step.deferred is None:
            self._claim(step)
        if (measurement := step.measurement) is not None and self._scale is not None:
            # Otherwise its gradients have a scale that we were never told.
            measurement.makes_points = step.is_unscaled or measurement.divisor is not None
        self._send(step)

    def search_last_backward(self) -> None:
        """The loop may have stopped at its NaN, as `error_if_nonfinite` makes clipping do."""
        if (backward := self._backward) is not None and self._has_gradients():
            measurement = replace(self._owner.new_measurement(), makes_points=False)
            measurement.sums["grad"], measurement.scale = backward.sums, self._scale
            self._owner.new_deferred_step(self._index, False).send(measurement)

    def end_capture(self, has_failed: bool) -> bool:
        """Tell whether `measure` was captured without its step."""
        if self._backward is not None and self._backward.in_capture:
            self._replayed += [self._backward] * (not has_failed)
            self._backward = None
        if self._step is None or not self._step.in_capture:
            return False
        self._step = None
        return True

    def see_backward(self, backward: BackwardPass) -> Callable[[], None] | None:
        may_be_captured = self._context.graph.parts is not None
        if not (self.is_due or may_be_captured) or "grad" not in self._owner.sources:
            return None
        if not (has_gradients := self._has_gradients()):  # the loop has dropped them
            self._backward = None
        if not backward.accumulates:
            return None
        # Noting a gradient takes 2 µs, so none is noted if the pass is known to change one.
        optimizer, before = self._owner.optimizers[self._index], []
        if has_gradients and not holds(optimizer, backward.find_leaf()):
            before = list(self._gradients())
        return partial(self._after_backward, self._count, before, list(map(version_of, before)))

    def see_scale(self, scale: Tensor) -> None:
        self._scale = scale
        self._send_if_abandoned()
        if not self._is_unscaled:
            self._divisor = scale
        if (step := self._step) and step.measurement is not None and not step.is_unscaled:
            step.measurement.divisor = scale

    def see_unscaling(self, scale: Tensor) -> None:
        self._scale = self._divisor = scale
        self._send_if_abandoned(is_new_attempt=self._is_unscaled)
        self._is_unscaled = True
        if self._step is not None and self._step.measurement is not None:
            self._step.measurement.divisor = scale

    def see_gradients(self) -> None:
        if (
            self._step is None
            or self._is_outdated(self._step)
            or self._has_new_gradients(self._step)
        ):
            self.measure(self._last_backward())
        if (step := self._step) is None or not self._context.is_open:
            return
        self._claim(step)
        if step.measurement is not None and "update" in self._owner.sources:
            step.update = Update(step.parameters.trained_weights(self._index))

    def see_extra_pass(self) -> None:
        self._owner.note_extra_pass()

    def see_step(self, scale: Tensor | None, found_inf: Tensor | None, is_skipped: bool) -> None:
        step, self._step, self._scale, self._is_unscaled = self._step, None, scale, False
        self._backward = self._divisor = None
        if step is None or not self._context.is_open:
            return
        if (measurement := step.measurement) is not None:
            measurement.found_inf, measurement.was_skipped = found_inf, is_skipped
            if step.update is not None and not is_skipped:
                changes, in_capture = step.update.finish(), devices.in_capture()
                measurement.sums["update"] = step.parameters.measure("update", changes, in_capture)
        self._claim(step)
        self._send(step)
        if not step.in_capture:
            self._count += 1
            self._owner.note_step()

    def _gradients(self) -> Iterator[Tensor]:
        return gradients_of(self._owner.optimizers[self._index])

    def _has_gradients(self) -> bool:
        return next(self._gradients(), None) is not None

    def _after_backward(self, count: int, before: list[Tensor], versions: Sequence[object]) -> None:
        if count != self._count:  # the optimizer has stepped inside the pass
            return
        triples = zip_longest(self._gradients(), before, versions)
        is_unchanged = all(now is then and version_of(now) == x for now, then, x in triples)
        if is_unchanged or not self._context.is_open:
            return
        self._backward = self._divisor = None
        if (in_capture := devices.in_capture()) and self._context.graph.parts is None:
            self._replayed.append(None)  # without `logger.capture()`, the graph is left as it is
        elif in_capture or self.is_due:
            parameters = self._owner.current_parameters()
            sums = parameters.measure("grad", parameters.gradients(self._index), in_capture)
            self._backward = _Backward(parameters, sums, in_capture)

    def _last_backward(self) -> _Backward | None:
        """Return the backward pass that made this step's gradients, if that is known."""
        if is_in_backward() or not self._has_gradients():
            return None
        if self._backward is not None and self._backward.in_capture == devices.in_capture():
            return self._backward
        return self._replayed[0] if len(self._replayed) == 1 else None

    def _claim(self, step: _Step) -> None:
        """Assign the forward passes so far, and their loss, to this step. This is idempotent."""
        if step.deferred is None and not step.in_capture:
            step.deferred = self._owner.new_deferred_step(self._index, step.is_repeat)
        if step.measurement is not None:
            step.measurement.outputs += self._owner.outputs.take(step.in_capture)

    def _send(self, step: _Step) -> None:
        if step.measurement is not None:
            step.measurement.scale = self._scale
            if step.deferred is None:
                self._owner.keep_for_replays(step.measurement, self._index)
            else:
                step.deferred.send(step.measurement)

    def _is_outdated(self, step: _Step) -> bool:
        """Tell whether another optimizer and then a forward pass ran since the measurement."""
        owner = self._owner
        is_after_another = owner.steps_done != step.steps_before
        return is_after_another and count_autograd_nodes() != owner.nodes_at_last_step

    def _has_new_gradients(self, step: _Step) -> bool:
        if step.sample is None or count_autograd_nodes() == step.nodes:
            return False
        weight, gradient = step.sample
        return weight.grad is not gradient

    def _send_if_abandoned(self, is_new_attempt: bool = False) -> None:
        """The loop may have measured a step, skipped it, and gone on to the next.

        If it zeroes its gradients in place, we notice that only when it measures or unscales them
        again, at another step.
        """
        if (step := self._step) is not None:
            has_moved_on = is_new_attempt and step.loop_step != self._context.shared_step
            if has_moved_on or self._has_new_gradients(step):
                self.send_unfinished()
