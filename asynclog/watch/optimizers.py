"""These hooks report an optimizer's backward passes and steps, even if a GradScaler skips one."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, wraps
from operator import call
from threading import get_ident
from typing import Any, Protocol
from weakref import ref

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from asynclog.capture.torch_compile import uncompiled
from asynclog.device.torch_private import BackwardPass, scale_of, takes_step_hooks, wrap_backward
from asynclog.watch.model import CannotWatch, holdings

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_hooked: "set[ref[OptimizerHooks]]" = set()  # a WeakSet fails if a thread adds to it during a copy


class Listener(Protocol):
    def see_backward(self, backward: BackwardPass) -> Callable[[], None] | None:
        """An autograd pass begins, over any model. Return a callback for its end."""

    def see_scale(self, scale: Tensor) -> None:
        """A scaler begins its step. Unless it has unscaled the gradients, they have this scale."""

    def see_unscaling(self, scale: Tensor) -> None:
        """The gradients are about to be divided by this scale."""

    def see_gradients(self) -> None:
        """The gradients are ready for the optimizer. This may be called twice in one step."""

    def see_step(self, scale: Tensor | None, found_inf: Tensor | None, is_skipped: bool) -> None:
        """The step is over. A fused optimizer skips by itself, if `found_inf` says so."""

    def see_extra_pass(self) -> None:
        """The optimizer has called its closure once more, as LBFGS does."""


def check_optimizers(given: object) -> list[Optimizer]:
    optimizers = list(map(unwrap, given if isinstance(given, list | tuple) else [given]))
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise CannotWatch(f"watch takes a torch optimizer, or a list of them, not {given!r:.80}")
    for each in optimizers:
        if not takes_step_hooks(each):
            raise CannotWatch(
                f"watch cannot see the steps of {type(each).__name__}, which takes no hooks. If it "
                "wraps torch optimizers of the model's own parameters, pass those. DeepSpeed's "
                "optimizers keep the gradients to themselves, and cannot be watched"
            )
    return list(dict.fromkeys(optimizers))


def unwrap(optimizer: Any) -> Any:
    """Return the innermost optimizer. A wrapper's `step` may run no hooks, or never be called.

    Accelerate and Lightning name it `optimizer`. In others, such as Lookahead and SAM, it is the
    attribute that holds the same parameters.
    """
    if isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        return unwrap(inner)
    for inner in vars(optimizer).values() if hasattr(optimizer, "param_groups") else ():
        if isinstance(inner, Optimizer) and holdings([inner]) == holdings([optimizer]):
            return unwrap(inner)
    return optimizer


class OptimizerHooks:
    """The thread that steps the optimizer owns this."""

    def __init__(self, optimizer: Optimizer, listener: Listener, undo: ExitStack) -> None:
        self.optimizer = optimizer
        self._scale: Tensor | None = None  # the GradScaler's last scale
        self._listener = listener
        self._has_stepped = False
        self._thread: int | None = None  # the one that took the last step
        undo.callback(optimizer.register_step_pre_hook(self._before_step).remove)
        undo.callback(optimizer.register_step_post_hook(self._after_step).remove)
        undo.callback(_hooked.discard, reference := ref(self, _hooked.discard))
        _hooked.add(reference)
        _wrap_torch()

    def before_backward(self, backward: BackwardPass) -> Callable[[], None] | None:
        """Another thread's pass is part of another training, and may end during our clipping."""
        is_ours = self._thread in (None, get_ident())
        return self._listener.see_backward(backward) if is_ours else None

    def before_unscale(self, scale: Tensor) -> None:
        self._listener.see_unscaling(scale)

    def before_scaler_step(self, scale: Tensor) -> None:
        self._scale, self._has_stepped = scale, False
        self._listener.see_scale(scale)

    def after_scaler_step(self) -> None:
        if not self._has_stepped:
            self._listener.see_gradients()
            self._listener.see_step(self._scale, None, is_skipped=True)

    @uncompiled
    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Arguments | None:
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._then_listen(kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._then_listen(args[1]), *args[2:]), kwargs
        self._listener.see_gradients()
        if isinstance(scale := getattr(optimizer, "grad_scale", None), Tensor):
            self._listener.see_unscaling(scale)
        return None

    @uncompiled
    def _after_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        self._has_stepped, self._thread = True, get_ident()
        found_inf = getattr(optimizer, "found_inf", None)
        found_inf = found_inf if isinstance(found_inf, Tensor) else None
        self._listener.see_step(self._scale, found_inf, is_skipped=False)

    def _then_listen(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """With a closure, as in Lightning, the gradients are only made inside the step."""
        listener = self._listener
        calls = iter([listener.see_gradients])
        listen = uncompiled(lambda: next(calls, listener.see_extra_pass)())

        def closure_then_listen(*args: object, **kwargs: object) -> Any:
            loss = closure(*args, **kwargs)
            listen()
            return loss

        return closure_then_listen


def _all_hooks() -> Iterator[OptimizerHooks]:
    return filter(None, map(call, list(_hooked)))


@cache
def _wrap_torch() -> None:
    """Neither a backward pass as a whole nor a GradScaler has hooks.

    The wrappers stay, as others may wrap them in turn. Without a watch they only pass the call on.
    """
    wrap_backward(_begin_backward)
    _wrap_scaler(GradScaler)
    GradScaler.__init_subclass__ = classmethod(_wrap_new_scaler)  # type: ignore[assignment, method-assign]


def _begin_backward(backward: BackwardPass) -> Callable[[], None]:
    ends = [hooks.before_backward(backward) for hooks in _all_hooks()]

    def end() -> None:
        for each in filter(None, ends):
            each()

    return end


@cache
def _wrap_scaler(scaler_class: Any) -> None:
    """A step that a scaler skips reaches none of the optimizer's hooks.

    A subclass may have methods of its own, which need not call those of its base class.
    """
    unscale: Any = vars(scaler_class).get("unscale_")
    step: Any = vars(scaler_class).get("step")

    @wraps(unscale)
    def watched_unscale(self: Any, optimizer: Any, *args: object, **kwargs: object) -> Any:
        _notify(self, scaler_class, "unscale_", optimizer, OptimizerHooks.before_unscale)
        return unscale(self, optimizer, *args, **kwargs)

    @wraps(step)
    def watched_step(self: Any, optimizer: Any, *args: object, **kwargs: object) -> Any:
        notified = _notify(self, scaler_class, "step", optimizer, OptimizerHooks.before_scaler_step)
        result = step(self, optimizer, *args, **kwargs)
        for hooks in notified:
            uncompiled(hooks.after_scaler_step)()
        return result

    if unscale is not None:
        scaler_class.unscale_ = watched_unscale
    if step is not None:
        scaler_class.step = watched_step
    for subclass in scaler_class.__subclasses__():
        _wrap_scaler(subclass)


def _wrap_new_scaler(scaler_class: Any, /, **options: object) -> None:
    super(GradScaler, scaler_class).__init_subclass__(**options)
    _wrap_scaler(scaler_class)


@uncompiled
def _notify(
    scaler: Any,
    owner: type,
    name: str,
    optimizer: Any,
    method: Callable[[OptimizerHooks, Tensor], None],
) -> list[OptimizerHooks]:
    """Report a call of `owner.name`, unless a subclass has reported it and called `super()`."""
    found = [hooks for hooks in _all_hooks() if hooks.optimizer is unwrap(optimizer)]
    if not found or (scale := scale_of(scaler)) is None:
        return []
    owners = (x for x in type(scaler).__mro__ if issubclass(x, GradScaler) and name in vars(x))
    if next(owners) is not owner:
        return []
    for hooks in found:
        method(hooks, scale.clone())  # `update` changes it in place
    return found
