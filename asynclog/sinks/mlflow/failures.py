"""Makes MLflow's calls fail promptly, and recognizes its refusals.

MLflow's HTTP client retries by itself, silently, for four minutes and up to two minutes apart. Its
settings for that are environment variables, which the user's own calls share. So we wrap the
private function that they end up in, and change its arguments only within `without_retries`.
"""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

from asynclog.errors import Rejected
from asynclog.sinks.base import WarnOnce
from asynclog.sinks.outages import BUSY_STATUSES
from asynclog.sinks.paths import without_passwords

_CONNECT_S = 5.0
_WARN_AFTER_S = 5.0
_REFUSING_CODES = ("INVALID_PARAMETER_VALUE", "BAD_REQUEST")
_REFUSING_STATUSES = (400, 413, 414, 415, 422)
# A file store keeps each metric and parameter in a file of its name, and calls this its own error.
_BAD_FILE = re.compile(
    r"(File name too long|Is a directory|Not a directory|File exists): "
    r"'.*?/[0-9a-f]{32}/(?:metrics|params)/(.*)'"
)

_is_our_call = ContextVar("asynclog_mlflow_call", default=False)


@contextmanager
def without_retries() -> Iterator[None]:
    """Make the block's requests fail at once, so that the logger does the retrying."""
    _wrap_requests()
    outer = _is_our_call.get()
    try:
        _is_our_call.set(True)  # in the `try`, as a replay does this where Ctrl-C may come
        yield
    finally:
        _is_our_call.set(outer)


@contextmanager
def rejecting_refusals() -> Iterator[None]:
    """Turn MLflow's refusal of a request into Rejected. All other errors pass."""
    try:
        yield
    except Exception as error:
        if _is_refusal(error):
            raise Rejected(without_passwords(str(error) or repr(error))) from error
        raise


@contextmanager
def warning_if_slow(uri: str, warn_once: WarnOnce) -> Iterator[None]:
    """Wrap calls that keep the client's silent retries. A local store is slow only when new."""
    message = (
        f"still waiting for MLflow at {without_passwords(uri)} to open the run; if it is down, "
        "its client tries for minutes and then raises: MLFLOW_HTTP_REQUEST_MAX_RETRIES limits that"
    )
    timer = threading.Timer(_WARN_AFTER_S, warn_once, [("mlflow wait", uri), message])
    timer.name, timer.daemon = "asynclog-mlflow-wait", True
    if not uri.startswith(("file:", "sqlite:")) and ("://" in uri or uri == "databricks"):
        with suppress(RuntimeError):  # no thread can start at exit
            timer.start()
    try:
        yield
    finally:
        timer.cancel()


def is_missing(error: BaseException) -> bool:
    """Tell whether MLflow's error says that the store has no such run."""
    return getattr(error, "error_code", None) == "RESOURCE_DOES_NOT_EXIST"


def refused_files(message: str) -> Callable[[str], bool] | None:
    """If a file store could make no file for a key, return a test for the keys that it fails on."""
    if (match := _BAD_FILE.search(message)) is None:
        return None
    reason, path = match.groups()
    is_bad_file = reason != "File exists"  # it is another key's, and stands where a folder should
    is_bad_folder = reason != "Is a directory"  # likewise, the other way round
    return lambda key: is_bad_file if key == path else is_bad_folder and key.startswith(f"{path}/")


def _is_refusal(error: Exception) -> bool:
    """A refused login does not count, as a new token fixes it."""
    message = str(error)
    return (
        isinstance(error, ImportError | UnicodeError)  # such as for an artifact store's library
        or getattr(error, "error_code", None) in _REFUSING_CODES
        or getattr(getattr(error, "response", None), "status_code", None) in _REFUSING_STATUSES
        or "error code 413" in message  # from a proxy, for a request that is too large
        or "File name too long" in message
        or refused_files(message) is not None
    )


@cache
def _wrap_requests() -> None:
    from mlflow.utils import rest_utils

    name = "_get_http_response_with_retries"
    if hasattr(rest_utils, name):
        setattr(rest_utils, name, _with_our_settings(getattr(rest_utils, name)))


def _with_our_settings(request: Callable[..., Any]) -> Callable[..., Any]:
    from mlflow.utils.request_utils import augmented_raise_for_status

    @wraps(request)
    def wrapper(*args: Any, **options: Any) -> Any:
        if not _is_our_call.get() or len(args) != 7:
            return request(*args, **options)
        method, url, retries, backoff, jitter, codes, _raise_on_status = args
        codes = tuple(code for code in codes if code not in BUSY_STATUSES)
        options["respect_retry_after_header"] = False  # the logger waits, and keeps its deadlines
        if isinstance(seconds := options.get("timeout"), int | float):
            options["timeout"] = min(seconds, _CONNECT_S), seconds
        # The first retry comes at once, and hides a kept connection that the server has closed.
        # The last response is returned, and not raised, as its body has the server's reason.
        response = request(method, url, min(retries, 1), backoff, jitter, codes, False, **options)
        if response.status_code in BUSY_STATUSES:  # MLflow's own error would lack the headers
            augmented_raise_for_status(response)
        return response

    return wrapper
