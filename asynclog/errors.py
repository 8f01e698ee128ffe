"""These are asynclog's exceptions and warnings."""

from collections.abc import Iterator
from contextlib import contextmanager


class AsyncLogWarning(RuntimeWarning):
    """Something went wrong with logging, and training goes on."""


class AsyncLogError(RuntimeError):
    """Logging cannot do what was asked: a closed logger, missing ranks, a `strict` failure."""


class NonFiniteError(AsyncLogError):
    """A NaN or an infinity was logged under `on_nonfinite="raise"`."""


class Rejected(Exception):
    """Raised by a sink for data that it will never take: drop and count it, do not retry."""


class Gone(Exception):
    """Raised by a sink whose destination will not come back, so that nobody waits for it.

    All that it lacks is saved for replay. That begins with what its `_unconfirmed()` returns.
    """


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the import of an optional library, so that its absence names what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. This part of asynclog needs the '{extra}' extra of torch-asynclog: "
            f"pip install {extra}",
            name=error.name,
        ) from error
