"""Cleaning up after a `with` statement that Ctrl-C kept from calling `__exit__`."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any


class watched_exit:
    """A decorator for `__exit__`, in a class that has the methods `_watch` and `_abandon`.

    KeyboardInterrupt can come as `__enter__` returns, or before the first line of `__exit__`, where
    no `try` can catch it. But a `with` statement looks up `__exit__` before it enters, and holds
    what it finds for just as long as it runs. So this gives it an object of its own, and passes a
    weak reference to that to `instance._watch`, which keeps it for as long as it wants to be told.
    `instance._abandon()` is then called as the statement ends, however it ends.
    """

    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., None]:
        if instance is None:
            return self._method
        held = partial(self._method, instance)  # a bound method is let go before it is called
        instance._watch(weakref.ref(held, lambda _: instance._abandon()))
        return held
