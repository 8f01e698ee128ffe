"""A patch replaces one method of one object."""

from collections.abc import Callable
from functools import partial, update_wrapper

Function = Callable[..., object]


class Patch:
    """Calls `around(method, *arguments)` in place of the method, until `undo`."""

    def __init__(self, owner: object, name: str, around: Function) -> None:
        method = getattr(owner, name)
        update_wrapper(self, method, updated=())
        self._owner, self._name, self._earlier = owner, name, vars(owner).get(name)
        self._call = partial(around, method)
        vars(owner)[name] = self

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> tuple[Function, tuple[object, str]]:
        return getattr, (self._owner, self._name)  # a copy of the owner has its own method

    def undo(self) -> None:
        attributes = vars(self._owner)
        if attributes.get(self._name) is self:
            del attributes[self._name]
            if self._earlier is not None:
                attributes[self._name] = self._earlier
