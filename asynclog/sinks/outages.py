"""Telling an outage by its causes, as libraries wrap them in errors of their own."""

import re
import socket
from collections.abc import Iterator

_TOO_MANY_REQUESTS = 429
# urllib3 and MLflow give the status only in their messages.
_STATUS_IN_WORDS = re.compile(r"too many (5\d\d|429) error responses|error code (5\d\d|429) != ")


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
    response = getattr(error, "response", error)
    status = getattr(response, "status_code", None) or getattr(response, "status", None)
    if isinstance(status, int):
        return status >= 500 or status == _TOO_MANY_REQUESTS
    return _STATUS_IN_WORDS.search(str(error)) is not None
