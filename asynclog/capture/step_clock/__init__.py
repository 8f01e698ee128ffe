"""The step clock gives a step to each count, timer, tracked batch and watched optimizer step.

1. `logger.step` decides while it is set, and else the step that a framework is training.
2. Otherwise a measurement takes the step that its pass of the loop logs with. Forward passes and
   the order of the first pass tell whether that `log` comes before the measurement or after it.
3. Only the names that keep up with the measurements count, whatever they are called.
4. In a pass that logs nothing, an optimizer step gets the next number, and the rest join the next
   `log`.
5. What has waited for 25 s, or meets a flush, goes on from the last step. While nothing has been
   logged, overdue counts and timings stay at the index of their epoch, or else at 0.

Autograd numbers the nodes that it makes, which shows whether a forward pass has run.
"""

from asynclog.capture.step_clock.clock import StepClock
from asynclog.capture.step_clock.measurements import UNQUEUED, Measurement
from asynclog.capture.step_clock.optimizers import OptimizerSteps

__all__ = ["UNQUEUED", "Measurement", "OptimizerSteps", "StepClock"]
