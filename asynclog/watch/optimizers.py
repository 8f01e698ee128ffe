"""Hearing of an optimizer's backward passes and steps, also of steps that a GradScaler skips."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, wraps
from threading import get_ident
from typing import Any, Protocol
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer

from asynclog.capture.torch_compile import uncompiled
from asynclog.device.torch_private import scale_of, wrap_backward

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_hooked: "WeakSet[OptimizerHooks]" = WeakSet()


class Listener(Protocol):
    def see_backward(self, accumulates: bool) -> Callable[[], None] | None:
        """A pass of autograd begins, over any model. Returns what to call when it has ended."""

    def see_unscaling(self, scale: Tensor) -> None:
        """The gradients are about to be divided by this."""

    def see_gradients(self) -> None:
        """They are as the optimizer gets them. It may be called again before the step is over."""

    def see_step(self, scale: Tensor | None, found_inf: Tensor | None, is_skipped: bool) -> None:
        """It is over. A fused optimizer skips by itself, if `found_inf` says so."""

    def see_further_pass(self) -> None:
        """The optimizer has called its closure once more, as LBFGS does."""


def check_optimizers(given: object) -> list[Optimizer]:
    optimizers = list(map(unwrap, given if isinstance(given, list | tuple) else [given]))
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise TypeError(f"watch takes a torch optimizer, or a list of them, not {given!r:.80}")
    return list(dict.fromkeys(optimizers))


def unwrap(optimizer: Any) -> Any:
    """Accelerate and Lightning wrap one, in a subclass that takes no hooks."""
    inner = getattr(optimizer, "optimizer", None)
    return unwrap(inner) if isinstance(inner, Optimizer) else optimizer


class OptimizerHooks:
    """For the thread that steps."""

    def __init__(self, optimizer: Optimizer, listener: Listener, undo: ExitStack) -> None:
        self.optimizer = optimizer
        self._scale: Tensor | None = None  # as a GradScaler last had it
        self._listener = listener
        self._has_stepped = False
        self._thread: int | None = None  # that took the last step
        undo.callback(optimizer.register_step_pre_hook(self._before_step).remove)
        undo.callback(optimizer.register_step_post_hook(self._after_step).remove)
        undo.callback(_hooked.discard, self)
        _hooked.add(self)
        _wrap_torch()

    def before_backward(self, accumulates: bool) -> Callable[[], None] | None:
        """Another thread's pass is part of another training, and may end while this one clips."""
        is_ours = self._thread in (None, get_ident())
        return self._listener.see_backward(accumulates) if is_ours else None

    def before_unscale(self, scale: Tensor) -> None:
        self._listener.see_unscaling(scale)

    def before_scaler_step(self, scale: Tensor) -> None:
        self._scale, self._has_stepped = scale, False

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
        listen = uncompiled(lambda: next(calls, listener.see_further_pass)())

        def closure_then_listen(*args: object, **kwargs: object) -> Any:
            loss = closure(*args, **kwargs)
            listen()
            return loss

        return closure_then_listen


@cache
def _wrap_torch() -> None:
    """Neither a backward pass as a whole nor a GradScaler has hooks.

    The wrappers stay, as others may wrap them in turn. Without a watch they only pass the call on.
    """
    wrap_backward(_begin_backward)
    _wrap_grad_scaler()


def _begin_backward(accumulates: bool) -> Callable[[], None]:
    ends = [hooks.before_backward(accumulates) for hooks in list(_hooked)]

    def end() -> None:
        for each in filter(None, ends):
            each()

    return end


def _wrap_grad_scaler() -> None:
    """A step that it skips reaches none of the optimizer's hooks."""
    scaler_class: Any = torch.amp.GradScaler
    unscale, step = scaler_class.unscale_, scaler_class.step

    @wraps(unscale)
    def watched_unscale(self: Any, optimizer: Any) -> None:
        _tell(self, optimizer, OptimizerHooks.before_unscale)
        unscale(self, optimizer)

    @wraps(step)
    def watched_step(self: Any, optimizer: Any, *args: object, **kwargs: object) -> Any:
        told = _tell(self, optimizer, OptimizerHooks.before_scaler_step)
        result = step(self, optimizer, *args, **kwargs)
        for hooks in told:
            uncompiled(hooks.after_scaler_step)()
        return result

    scaler_class.unscale_, scaler_class.step = watched_unscale, watched_step


@uncompiled
def _tell(
    scaler: Any, optimizer: Any, method: Callable[[OptimizerHooks, Tensor], None]
) -> list[OptimizerHooks]:
    found = [hooks for hooks in list(_hooked) if hooks.optimizer is unwrap(optimizer)]
    if not found or (scale := scale_of(scaler)) is None:
        return []
    for hooks in found:
        method(hooks, scale.clone())  # `update` changes it in place
    return found
