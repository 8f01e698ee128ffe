"""wandb's service, the process that writes a run's file and uploads it. Its private names."""

import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from asynclog.sinks.wandb import hooks

_ANSWER_S = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0)
_END_S = 2.0


class ServiceDied(ConnectionError):
    pass


def wait_for_service(run: Any) -> None:
    """It answers only after all that this process has sent. Raises ServiceDied or TimeoutError."""
    for seconds in _ANSWER_S:  # older versions notice its death only when they send something
        try:
            answer = hooks.interface(run).deliver_status()
            wait = getattr(answer, "wait_or", None) or partial(answer.wait, cancel=True)
            if wait(timeout=seconds) is not None:
                return
        except TimeoutError:
            pass
        except (AttributeError, TypeError):  # an unknown version, which says nothing of the service
            raise
        except Exception as error:  # each version has classes of its own for a closed connection
            raise ServiceDied("wandb's service has died") from error
    raise TimeoutError("wandb's service does not answer")


def has_died(run: Any) -> bool:
    try:
        wait_for_service(run)
    except OSError as error:
        return isinstance(error, ServiceDied)
    return False


def wait_for_end(run: Any) -> None:
    """On SIGTERM it closes its connections first, and writes the rest of the file after that."""
    handle = getattr(_connection(run), "_proc", None)
    process = getattr(handle, "_process", None) or getattr(handle, "_internal_proc", None)
    if process is None:  # another process has started it
        time.sleep(_END_S)
    else:
        with suppress(subprocess.TimeoutExpired):  # it may stay on, to upload
            process.wait(_END_S)


def after_teardown(run: Any, action: Callable[[], object]) -> None:
    """Call `action` once the service has ended, at `wandb.teardown()` or at exit."""

    def tear_down(go_on: Callable[..., object], *arguments: object, **options: object) -> object:
        try:
            return go_on(*arguments, **options)
        finally:
            action()

    with suppress(AttributeError):
        hooks.intercept_at(_connection(run), "teardown", tear_down)


@contextmanager
def delaying_teardown(run: Any, seconds: float) -> Iterator[None]:
    """The teardown at exit cancels the upload of a run that another thread is still finishing."""
    done = threading.Event()

    def tear_down(go_on: Callable[..., object], *arguments: object, **options: object) -> object:
        done.wait(seconds)
        return go_on(*arguments, **options)

    with ExitStack() as undo:
        undo.callback(done.set)
        with suppress(AttributeError):
            undo.callback(hooks.intercept_at(_connection(run), "teardown", tear_down))
        yield


def exit_code_seen() -> int:
    """What wandb would end its runs with at exit, from its hooks on `sys.exit` and on exceptions.

    It does not forget a `sys.exit` that was caught, so this means little until the script ends.
    """
    for hook in (sys.exit, sys.excepthook):  # another library may have replaced one of them
        owner = getattr(hook, "__self__", None)
        if type(owner).__module__.startswith("wandb."):
            return int(getattr(owner, "exit_code", 0))
    return 0


def gave_up_uploading(run: Any) -> bool:
    """After a refusal or its last retry, the run goes on, and `finish()` returns as usual."""
    if getattr(run, "_finish_timed_out", False):
        return True
    with suppress(OSError), open(run.settings.log_internal, "rb") as log:
        return any(b"filestream: fatal error" in line for line in log)
    return False


def _connection(run: Any) -> Any:
    return getattr(vars(run).get("_wl"), "_connection", None)
