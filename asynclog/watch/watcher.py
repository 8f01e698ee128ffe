"""A watcher connects the parts of one watch that run in the training loop."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

from torch import nn
from torch.optim import Optimizer

from asynclog.capture.step_clock import OptimizerSteps
from asynclog.core.locks import run_with_lock
from asynclog.core.tasks import FunctionTask
from asynclog.device.torch_private import count_autograd_nodes
from asynclog.errors import AsyncLogError
from asynclog.watch import kernel
from asynclog.watch.alarm import Alarm, BackwardOrder
from asynclog.watch.context import Context
from asynclog.watch.model import CannotWatch, Parameters, holdings, is_fully_sharded
from asynclog.watch.observer import Observer
from asynclog.watch.optimizers import OptimizerHooks, unwrap
from asynclog.watch.outputs import Outputs, Passes
from asynclog.watch.reading import DeferredStep, Measurement, Route
from asynclog.watch.statistics import Layers, source_of
from asynclog.watch.stepper import Stepper
from asynclog.watch.sums import Tables

_GRACE_STEPS = 10  # for each watched module to be called
_LOCK_PATIENCE_S = 2.0


class Watcher:
    """The training thread owns it. The hooks keep it alive, and it keeps its logger alive."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        modules: dict[str, nn.Module],
        statistics: Sequence[str],
        every: int,
        observer: Observer,
        context: Context,
    ) -> None:
        self.is_open = True
        self.sources = set(map(source_of, statistics))
        self.steps_done = 0
        self.nodes_at_last_step = 0
        self.model = model
        self._every = every
        self._observer, self._context = observer, context
        self._of_parameters = [each for each in statistics if source_of(each) != "output"]
        of_outputs = [each for each in statistics if source_of(each) == "output"]
        self._modules = Layers(
            list(modules), [1] * len(modules), of_outputs, context.scope, context.names
        )
        self._tables = Tables(context.allows_kernel, statistics)
        self.outputs = Outputs(model, modules, self._tables, context, self._send_skipped)
        self._steppers: list[Stepper] = []
        self._optimizer_hooks = ExitStack()
        self._steps = OptimizerSteps(clock := context.recorder.step_clock)

        with ExitStack() as undo:
            undo.push(self._optimizer_hooks)
            self.follow(optimizers)
            self.load_kernel()
            self._backward = BackwardOrder(self._parameters.by_name, self._warn_of_no_step)
            undo.callback(self._backward.finish)
            self.outputs.hook(undo)
            undo.callback(clock.stop_listening, self._steps)
            with context.recorder.queue.lock:
                clock.listen(self._steps)
            self._undo = undo.pop_all()
        alarm = Alarm(self._backward, observer, statistics)
        self._route = Route(context.recorder, observer, alarm, arrived=[])

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        """Watch the steps of these optimizers, in place of any earlier ones."""
        parameters = self._find_parameters(optimizers)
        if not parameters.fits_each_optimizer and not is_fully_sharded(self.model):
            kinds = " or ".join(dict.fromkeys(type(each).__name__ for each in optimizers))
            raise CannotWatch(
                f"the optimizer ({kinds}) holds none of this model's parameters: pass the model "
                "that it trains. One that steps copies of them, as DeepSpeed's does, or that only "
                "stands in for layerwise optimizers, cannot be watched"
            )
        self._optimizer_hooks.close()
        self.optimizers, self._parameters = optimizers, parameters
        added = range(len(self._steppers), len(optimizers))
        self._steppers[len(optimizers) :] = []
        self._steppers += [Stepper(index, self._every, self, self._context) for index in added]
        for optimizer, stepper in zip(optimizers, self._steppers, strict=True):
            OptimizerHooks(optimizer, stepper, self._optimizer_hooks)

    def load_kernel(self) -> None:
        """Loading waits for the device, so do it early, and not in the loop or a capture."""
        if self._context.allows_kernel:
            for index in {p.get_device() for p in self._parameters.by_name.values() if p.is_cuda}:
                kernel.load(index)

    def overlaps(self, optimizers: Sequence[Optimizer]) -> bool:
        """Tell whether these optimizers share a parameter with the watched ones."""
        theirs = set().union(*holdings(optimizers))
        return not all(map(theirs.isdisjoint, holdings(self.optimizers)))

    def measure(self, optimizer: object = None) -> None:
        if not (chosen := self._steppers if optimizer is None else self.steppers_of(optimizer)):
            raise ValueError("this watch does not have that optimizer")
        for stepper in chosen:
            stepper.measure()

    def steppers_of(self, optimizer: object) -> list[Stepper]:
        pairs = zip(self.optimizers, self._steppers, strict=True)
        return [stepper for own, stepper in pairs if own is unwrap(optimizer)]

    def close(self, has_failed: bool = False) -> None:
        if not self.is_open:
            return
        with self._undo:
            self.is_open = False
            if not self._context.is_open:
                return
            # A call that is stuck on a hung device holds the lock, and must not hang this one.
            run_with_lock(self._context.recorder.queue.lock, _LOCK_PATIENCE_S, self._send_the_rest)
        if self.steps_done:
            self._warn_of_silent_modules()
        elif self._backward.has_seen_a_pass and not has_failed:
            self._warn_of_no_step()

    def end_capture(self, has_failed: bool) -> None:
        """The graph may have only the forward and backward passes."""
        outputs = self.outputs.take(in_capture=True)
        lack_a_step = [stepper.end_capture(has_failed) for stepper in self._steppers]
        if any(lack_a_step) and not has_failed:
            raise AsyncLogError(
                "watch.measure() was captured, but optimizer.step() was not: call measure() after "
                "each replay instead"
            )
        if outputs:
            self.keep_for_replays(replace(self.new_measurement(), outputs=outputs), None)

    # The steppers call these: see `stepper.Owner`.

    def current_parameters(self) -> Parameters:
        """Until the first step, FSDP2 may show whole parameters in place of its shards."""
        if not self.steps_done or not self._parameters.is_of(self.optimizers):
            self._parameters = self._find_parameters(self.optimizers)
        return self._parameters

    def new_measurement(self) -> Measurement:
        return Measurement(self._parameters.layers, self._modules)

    def new_deferred_step(self, optimizer: int | None, again: bool = False) -> DeferredStep:
        deferred = DeferredStep(self._route)
        with self._context.recorder.queue.lock:
            self._steps.add(optimizer, deferred.set_step, again)
        return deferred

    def keep_for_replays(self, measurement: Measurement, optimizer: int | None) -> None:
        self._backward.finish()
        self._context.graph.check().append(partial(self._send_replay, measurement, optimizer))

    def note_step(self) -> None:
        self.steps_done += 1
        self.nodes_at_last_step = count_autograd_nodes()
        self.outputs.is_wanted = any(stepper.is_due for stepper in self._steppers)
        if self.steps_done == len(self._steppers):
            self._backward.finish()
        if self.steps_done == _GRACE_STEPS * self._every:
            self._warn_of_silent_modules()
        self._context.recorder.wait_for_room()
        self._context.diagnostics.run_deferred()

    def note_extra_pass(self) -> None:
        self.outputs.take(in_capture=False)
        self._steps.ignore_nodes()

    def _find_parameters(self, optimizers: Sequence[Optimizer]) -> Parameters:
        return Parameters(self.model, optimizers, self._of_parameters, self._tables, self._context)

    def _send_replay(
        self, measurement: Measurement, optimizer: int | None, replay_number: int, step: int | None
    ) -> None:
        if self.is_open:
            self._context.recorder.wait_for_room()
            self.steps_done += optimizer is not None
            deferred = self.new_deferred_step(optimizer) if step is None else self._at_step(step)
            if replay_number % self._every == 0:
                deferred.send(measurement)

    def _send_skipped(self, outputs: list[Passes], step: int) -> None:
        self._at_step(step).send(replace(self.new_measurement(), outputs=outputs))

    def _at_step(self, step: int) -> DeferredStep:
        deferred = DeferredStep(self._route)
        deferred.set_step(step, False)
        return deferred

    def _send_the_rest(self, is_locked: bool) -> None:
        """A loop that stops at a bad loss never gets to its step, so look at what led up to it."""
        if not is_locked:
            self._context.warn_once(
                "stuck", "a call on another thread has not returned, so watch may lack a step"
            )
            return
        with suppress(RuntimeError):  # the device has failed, as the user is being told
            for stepper in self._steppers:
                stepper.send_unfinished()
            if outputs := self.outputs.take(in_capture=False):
                measurement = replace(self.new_measurement(), outputs=outputs, makes_points=False)
                self.new_deferred_step(0).send(measurement)
            self._steps.release()  # so that what follows moves no other step
            for stepper in self._steppers:
                stepper.search_last_backward()
        self._steps.release()
        self._context.recorder.queue.submit(FunctionTask(self._observer.draw_soon))

    def _warn_of_silent_modules(self) -> None:
        if names := list(self.outputs.unseen.values()):
            more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
            self._context.warn_once(
                "silent modules",
                f"watch has seen no output of {', '.join(map(repr, names[:3]))}{more}. If the "
                "model is compiled, call watch before the first forward pass of any model of its "
                "class, or call torch.compiler.reset(): code that is compiled already runs no new "
                "hook. Otherwise they were not called, ran without gradients, or gave no floats",
            )

    def _warn_of_no_step(self) -> None:
        self._context.warn_once(
            "no step",
            "the watched model has had gradients, but its optimizer has not stepped, so watch has "
            "measured nothing: pass the optimizer whose step() runs. If yours wraps several torch "
            "optimizers, pass a list of those",
        )
