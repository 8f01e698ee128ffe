"""Where asynclog reaches into a wandb run. Its private names, and its versions' differences.

A run checks and encodes each call on the caller's thread, and then sends a protobuf message to
wandb's service. asynclog steps in at that point, where the caller has had any error, and where
nothing can change the data any more.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any, Literal

Message = Any  # one of wandb's protobuf messages
Send = Callable[[Message], None]
Undo = Callable[[], None]

# The methods that a run's calls end in.
ROW = "_publish_partial_history"  # run.log and run.watch
DEFINITION = "_publish_metric"  # run.define_metric
SUMMARY = "_publish_summary"  # writing to run.summary
SUMMARY_READ = "deliver_get_summary"  # this and the next take no message
STEP_READ = "deliver_history_step"  # older versions count run.step in the run itself

_ANSWER_S = 30.0


def messages() -> Any:
    """The module with the classes of wandb's messages."""
    return import_module("wandb.proto.wandb_internal_pb2")


def can_intercept(run: Any) -> bool:
    return all(hasattr(_interface(run), name) for name in (ROW, DEFINITION, SUMMARY, SUMMARY_READ))


def sender(run: Any, method: str) -> Send:
    """The method as it is now, which a later `intercept` does not change."""
    return getattr(_interface(run), method)


def intercept(run: Any, method: str, handler: Callable[..., object]) -> Undo:
    """Call `handler(original, *arguments)` in place of the method, but not in a forked child."""
    interface, pid = _interface(run), os.getpid()
    original, active = getattr(interface, method, None), [handler]
    if original is None:
        return active.clear

    def call(*arguments: object) -> object:
        for each in active[:] if os.getpid() == pid else ():
            return each(original, *arguments)
        return original(*arguments)

    def undo() -> None:
        active.clear()
        if getattr(interface, method) is call:  # else a later one stands in front, and calls it
            setattr(interface, method, original)

    setattr(interface, method, call)
    return undo


def before_finish(
    run: Any, action: Callable[[], object], place: Literal["first", "last"] = "first"
) -> Undo | None:
    """Have `run.finish()` call `action` before it begins, at this place among such actions.

    Gives the function that undoes it, if it worked.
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


def wait_for_service(run: Any) -> None:
    """wandb's service answers only after all that this process has sent."""
    answer = _interface(run).deliver_status()
    wait = answer.wait_or if hasattr(answer, "wait_or") else partial(answer.wait, cancel=True)
    wait(timeout=_ANSWER_S)


def send_filler(run: Any, text: str) -> None:
    """Add a record to the run's log that means nothing, and holds this text."""
    record = messages().Record(uuid=text)
    record.telemetry.SetInParent()
    _interface(run)._publish(record)


def has_defined_metrics(run: Any) -> bool:
    """Whether `define_metric` may have been called. The run does not keep for what."""
    try:
        return run._is_attached or run._telemetry_obj.feature.metric
    except AttributeError:
        return True


def is_finished(run: Any) -> bool:
    return getattr(run, "_is_finished", False) is True


def is_in_shared_mode(run: Any) -> bool:
    return run.settings.mode == "shared"


def syncs_tensorboard() -> bool:
    import wandb

    return bool(getattr(wandb, "patched", {}).get("tensorboard"))


def _interface(run: Any) -> Any:
    """None for a disabled run."""
    if run.disabled:  # asking also attaches a run that was unpickled
        return None
    return getattr(run, "_interface", None) or getattr(vars(run).get("_backend"), "interface", None)
