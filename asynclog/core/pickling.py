"""Keeps private names out of pickles, so that the inside of the package can change freely.

A pickle names a class by its public module. Its state has the object's public attributes, those of
a user's subclass, and under `ARGUMENTS` what is needed to build the private ones again. Copies are
made from the same state.
"""

import inspect
from collections.abc import Callable, Iterable
from functools import cached_property, wraps
from typing import Any, TypeVar

from asynclog._migration import migrate

C = TypeVar("C", bound=type[Any])
State = dict[str, Any]

ARGUMENTS = "(arguments)"  # no attribute can have this name
_CALL = "_asynclog_call"  # an attribute: the arguments of our `__init__`, by name


def split_state(class_name: str, state: State) -> tuple[State, State]:
    """Returns the arguments and the attributes, from a pickle of any release."""
    if ARGUMENTS not in state:
        return migrate(class_name, state)
    return state[ARGUMENTS], {name: x for name, x in state.items() if name != ARGUMENTS}


def pickled_with(**private_attributes: str) -> Callable[[C], C]:
    """Stores each private attribute under a key that never changes: `key="_attribute"`.

    If a pickle lacks a key, the attribute has the class's default.
    """

    def decorate(cls: C) -> C:
        cached = [name for name, x in vars(cls).items() if isinstance(x, cached_property)]
        left_out = {*private_attributes.values(), *cached}

        def get_state(self: Any) -> State:
            state = {name: x for name, x in vars(self).items() if name not in left_out}
            stored = {key: getattr(self, name) for key, name in private_attributes.items()}
            return state | {ARGUMENTS: stored}

        def set_state(self: Any, state: State) -> None:
            stored, attributes = split_state(cls.__qualname__, state)
            vars(self).update(attributes, **{private_attributes[k]: x for k, x in stored.items()})

        return _with_methods(cls, __getstate__=get_state, __setstate__=set_state)

    return decorate


def pickled_by_arguments(cls: C) -> C:
    """Stores the arguments of this class's `__init__`, which runs again as the pickle loads.

    So a copy of an open sink is not open. A subclass's `__init__` does not run again. The class
    must set each of its private attributes in `__init__`, or annotate it in its body. It may list
    public attributes that a copy must not have in `_not_copied`.
    """
    init = cls.__init__
    positional = list(inspect.signature(init).parameters)[1:]
    declared = {name for base in cls.__mro__ for name in inspect.get_annotations(base)}

    @wraps(init)
    def recording_init(self: Any, /, *args: Any, **kwargs: Any) -> None:
        if isinstance(only := kwargs.get("only"), Iterable) and not isinstance(only, str | tuple):
            kwargs["only"] = list(only)  # it may be a generator, or change later
        init(self, *args, **kwargs)
        vars(self)[_CALL] = dict(zip(positional, args, strict=False)) | kwargs

    def get_state(self: Any) -> object:
        state: Any = object.__getstate__(self)
        attributes, slots = state if isinstance(state, tuple) else (state, None)
        if _CALL not in (attributes or ()):  # a subclass has not called our `__init__`
            return state
        recording_init(unused := object.__new__(cls), **attributes[_CALL])
        ours = {name for name in (*vars(unused), *declared) if name.startswith("_")}
        ours.update(getattr(cls, "_not_copied", ()))
        kept = {k: x for k, x in attributes.items() if k not in ours and not _is_mark(k)}
        if type(self).__setstate__ is set_state:
            kept[ARGUMENTS] = attributes[_CALL]
        else:  # a subclass's own `__setstate__` expects every attribute
            kept = vars(unused) | kept
        return (kept, slots) if slots else kept

    def set_state(self: Any, state: Any) -> None:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        if _CALL not in attributes:  # else a subclass's own `__getstate__` has kept every attribute
            arguments, attributes = split_state(cls.__qualname__, attributes)
            recording_init(unused := object.__new__(cls), **arguments)
            attributes = vars(unused) | attributes
        vars(self).update(attributes)
        for name, value in slots.items():
            setattr(self, name, value)

    return _with_methods(
        cls, __init__=recording_init, __getstate__=get_state, __setstate__=set_state
    )


def _with_methods(cls: C, **methods: object) -> C:
    for name, method in methods.items():
        setattr(cls, name, method)
    return cls


def _is_mark(attribute: str) -> bool:
    """Whether the package has set this attribute from outside the class."""
    return attribute.startswith("_asynclog_")
