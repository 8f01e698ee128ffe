"""Tells what a sink's error means. Libraries wrap an outage in errors of their own."""

import errno
import json
import re
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from enum import Enum, auto
from typing import Any

from asynclog.errors import Rejected

_BUGS = (
    *(TypeError, ValueError, LookupError, AttributeError, NameError, ArithmeticError),
    *(AssertionError, NotImplementedError, RecursionError),
)
_BAD_FILE_NAMES = errno.ENAMETOOLONG, errno.EILSEQ  # some libraries name files after metrics
_TOO_MANY_REQUESTS = 429
BUSY_STATUSES = (_TOO_MANY_REQUESTS, 503)  # with these, a server may say when to try again
_LONGEST_WAIT_S = 3600.0  # a wrong header must not stop a sink for good
# urllib3 and MLflow give the status only in their messages.
_STATUS_IN_WORDS = re.compile(r"too many (5\d\d|429) error responses|error code (5\d\d|429) != ")


class Cause(Enum):
    OUTAGE = auto()
    REJECTED = auto()  # the sink will never take this data
    BUG = auto()  # this data sets it off
    UNKNOWN = auto()


def cause_of(error: BaseException) -> Cause:
    if isinstance(error, Rejected):
        return Cause.REJECTED
    for each in causes(error):
        if isinstance(each, OSError) and each.errno in _BAD_FILE_NAMES:
            return Cause.BUG
        if is_outage(each):
            return Cause.OUTAGE
    if isinstance(error, json.JSONDecodeError):  # a server that is down answers with a page
        return Cause.OUTAGE
    return Cause.BUG if isinstance(error, _BUGS) else Cause.UNKNOWN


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
    if isinstance(status := _status(_response(error)), int):
        return status >= 500 or status == _TOO_MANY_REQUESTS
    return _STATUS_IN_WORDS.search(str(error)) is not None


def asked_wait(error: BaseException) -> float:
    """The seconds that a busy server has asked for in its Retry-After header, or else 0."""
    for response in map(_response, causes(error)):
        with suppress(AttributeError, LookupError, TypeError, ValueError, OverflowError):
            if _status(response) in BUSY_STATUSES:
                return min(max(0.0, _seconds_in(response.headers)), _LONGEST_WAIT_S)
    return 0.0


def _seconds_in(headers: Any) -> float:
    """A date is compared with the server's own clock, as ours may differ."""
    if (date := parsedate_tz(headers["Retry-After"])) is None:
        return float(headers["Retry-After"])
    sent_at = parsedate_tz(headers.get("Date"))
    return mktime_tz(date) - (time.time() if sent_at is None else mktime_tz(sent_at))


def _response(error: BaseException) -> Any:
    return getattr(error, "response", error)


def _status(response: object) -> object:
    return getattr(response, "status_code", None) or getattr(response, "status", None)
