"""Telling an outage by its causes, as libraries wrap them in errors of their own."""

import socket
from collections.abc import Iterator

_TOO_MANY_REQUESTS = 429


def causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def is_outage(error: BaseException) -> bool:
    """Plain OSError covers a disk that is full or failing, and a network that is unreachable."""
    if type(error) is OSError or isinstance(
        error, ConnectionError | TimeoutError | socket.gaierror
    ):
        return True
    status = getattr(getattr(error, "response", None), "status_code", None)
    return isinstance(status, int) and (status >= 500 or status == _TOO_MANY_REQUESTS)
