"""Hooks into a wandb run. Its private names, and the differences between versions, are here.

A run checks and encodes each call on the caller's thread, and then sends a protobuf message to
wandb's service. asynclog steps in at that point, where the caller has had any error, and where
nothing can change the data any more.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from enum import IntEnum
from functools import partial
from importlib import import_module
from operator import itemgetter
from typing import Any, Literal

Message = Any  # one of wandb's protobuf messages
Send = Callable[[Message], None]
Undo = Callable[[], None]

# The methods that a run's calls end in.
ROW = "_publish_partial_history"  # run.log and run.watch
DEFINITION = "_publish_metric"  # run.define_metric
SUMMARY = "_publish_summary"  # writing to run.summary
SUMMARY_READ = "deliver_get_summary"  # this and the next take no message
STEP_READ = "_asynclog_step"  # run.step
METHODS = ROW, DEFINITION, SUMMARY, SUMMARY_READ, STEP_READ


class Layer(IntEnum):
    """A call passes its handlers in this order."""

    RELAY = 1
    SHARED_RUN = 2
    ADDED_ROWS = 3


def messages() -> Any:
    """Return the module with the classes of wandb's messages."""
    return import_module("wandb.proto.wandb_internal_pb2")


def can_intercept(run: Any) -> bool:
    return all(hasattr(interface(run), name) for name in (ROW, DEFINITION, SUMMARY, SUMMARY_READ))


def sender(run: Any, method: str) -> Send:
    """Return the original method, which skips all handlers."""
    return _chain(run, method).original


def intercept(run: Any, method: str, layer: Layer, handler: Callable[..., object]) -> Undo:
    """Call `handler(call_next, *arguments)` in place of the method, but not in a forked child."""
    return _chain(run, method).add(layer, handler)


def intercept_at(owner: object, function: str, handler: Callable[..., object]) -> Undo:
    """Intercept a function of another of wandb's objects."""
    return _chain_at(owner, function).add(Layer.SHARED_RUN, handler)


def intercept_file_names(handler: Callable[..., object]) -> Undo:
    """Intercept the function that names a media file. Its first argument is the key."""
    try:
        media = import_module("wandb.sdk.data_types.base_types.media")
        return intercept_at(media, "_wb_filename", handler)
    except (ImportError, AttributeError):
        return lambda: None


class _Chain:
    """Replaces a method and calls its handlers, for the rest of the run's life."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self.original = original
        self._handlers: list[tuple[Layer, int, Callable[..., object]]] = []

    def add(self, layer: Layer, handler: Callable[..., object]) -> Undo:
        self._handlers.append(entry := (layer, os.getpid(), handler))
        return partial(self._handlers.remove, entry)

    def __call__(self, *arguments: object, **options: object) -> object:
        call = self.original
        for _, pid, handler in sorted(self._handlers, key=itemgetter(0), reverse=True):
            if pid == os.getpid():
                call = partial(handler, call)
        return call(*arguments, **options)


class _Step(property):
    """Replaces `Run.step`, so that it can be intercepted. Only some versions send a message."""

    def __init__(self, stock: Any) -> None:
        super().__init__(lambda run: vars(run).get(STEP_READ, partial(stock.fget, run))())
        self.stock = stock


def _chain(run: Any, method: str) -> _Chain:
    if method == STEP_READ:
        if not isinstance(type(run).step, _Step):
            type(run).step = _Step(type(run).step)
        return vars(run).setdefault(method, _Chain(partial(type(run).step.stock.fget, run)))
    return _chain_at(interface(run), method)


def _chain_at(owner: object, method: str) -> _Chain:
    if not isinstance(getattr(owner, method), _Chain):
        setattr(owner, method, _Chain(getattr(owner, method)))
    return getattr(owner, method)


def before_finish(
    run: Any, action: Callable[[], object], place: Literal["first", "last"] = "first"
) -> Undo | None:
    """Have `run.finish()` call `action` before it begins, at this place among such actions.

    Return the function that undoes this, or None if the hook could not be added.
    """
    active = [action]

    def call() -> None:
        for each in active[:]:
            with suppress(Exception):  # it would abort finish()
                each()

    try:
        from wandb.sdk.wandb_run import TeardownHook, TeardownStage

        hooks = run._teardown_hooks
        hooks.insert(len(hooks) if place == "last" else 0, TeardownHook(call, TeardownStage.EARLY))
    except (ImportError, AttributeError):
        return None
    return active.clear  # removing the hook could make a running finish() skip another


def before_teardown(run: Any, action: Callable[[], object]) -> Undo:
    """Have `wandb.teardown()` call `action` first, as it ends a run without its `finish()`."""
    import wandb

    def tear_down(call_next: Callable[..., object], **options: object) -> object:
        action()
        return call_next(**options)

    undo = ExitStack()  # it may be closed twice
    with suppress(AttributeError):
        if not run.disabled:  # for which `setup` would start wandb's service
            setup = getattr(wandb.setup(), "_instance", None) or wandb.setup()
            undo.callback(intercept_at(setup, "_teardown", tear_down))
    return undo.close


def send_filler(run: Any, text: str) -> None:
    """Add a record to the run's log that means nothing, and holds this text."""
    record = messages().Record(uuid=text)
    record.telemetry.SetInParent()
    interface(run)._publish(record)


def has_defined_metrics(run: Any) -> bool:
    """Tell whether `define_metric` may have been called. The run does not keep for what."""
    try:
        return run._is_attached or run._telemetry_obj.feature.metric
    except AttributeError:
        return True


def has_had_steps(run: Any) -> bool:
    """Tell whether `run.log` has been given a step, and so may have left its row open."""
    with suppress(AttributeError):
        return run._telemetry_obj.feature.set_step_log
    return False


def is_finished(run: Any) -> bool:
    return getattr(run, "_is_finished", False) is True


def is_in_shared_mode(run: Any) -> bool:
    return run.settings.mode == "shared"


def syncs_tensorboard() -> bool:
    import wandb

    return bool(getattr(wandb, "patched", {}).get("tensorboard"))


def interface(run: Any) -> Any:
    """Return the run's connection to the service, or None for a disabled run."""
    if run.disabled:  # asking also attaches a run that was unpickled
        return None
    return getattr(run, "_interface", None) or getattr(vars(run).get("_backend"), "interface", None)
