"""Getting between a program and torch. Code that is being compiled is traced straight through."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from asynclog.syncs.private import never_compiled_alone

# Makes the call `function(*args, **kwargs)`, and gives its result.
Handler = Callable[[Callable[..., Any], Sequence[Any], Mapping[str, Any]], Any]


class TensorCalls(TorchFunctionMode):
    """Hands over each of this thread's operations on tensors."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler

    @never_compiled_alone
    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        return self._handler(func, args, kwargs or {})


@contextmanager
def calls_of(handler: Handler, name: str, *owners: Any) -> Iterator[None]:
    """Hands over the function of this name in each module or class, from every thread."""
    originals = {owner: getattr(owner, name) for owner in owners}
    for owner, original in originals.items():
        setattr(owner, name, _handed_over(original, handler))
    try:
        yield
    finally:
        for owner, original in originals.items():
            setattr(owner, name, original)


def _handed_over(function: Callable[..., Any], handler: Handler) -> Callable[..., Any]:
    @wraps(function)
    @never_compiled_alone
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return function(*args, **kwargs)
        return handler(function, args, kwargs)

    return call
