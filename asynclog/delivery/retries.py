"""What a sink's error means, and when to try again."""

import errno
import json
import time
from enum import Enum, auto

from asynclog.errors import Rejected
from asynclog.sinks.outages import asked_wait, causes, is_outage

_FIRST_PAUSE_S = 0.05
_LONGEST_PAUSE_S = 5.0
_AWAITED_PAUSE_S = 0.25  # the longest while somebody waits in `flush`
_TRIES_FOR_BAD_DATA = 4
_TRIES_IF_BLAMED = 8  # in a row: a sink that is only shaky after an outage seldom fails so often
_TRIES_BEFORE_OVERTAKING = 3
# An error of unknown cause has to last this long before later items are tried.
_TRIES_BEFORE_PROBING = 8
_PROBE_AFTER_S = 3.0

_BUGS = (
    *(TypeError, ValueError, LookupError, AttributeError, NameError, ArithmeticError),
    *(AssertionError, NotImplementedError, RecursionError),
)
_BAD_NAMES = errno.ENAMETOOLONG, errno.EILSEQ


class Cause(Enum):
    OUTAGE = auto()  # retried for as long as it takes
    BAD_DATA = auto()  # retrying it for ever would hold up everything behind it
    UNKNOWN = auto()  # an outage, until the sink is seen to take later items


def diagnose(error: BaseException) -> Cause:
    if isinstance(error, Rejected):
        return Cause.BAD_DATA
    for each in causes(error):
        if isinstance(each, OSError) and each.errno in _BAD_NAMES:
            return Cause.BAD_DATA
        if is_outage(each):
            return Cause.OUTAGE
    # A server that is down answers with a page, where its client expects JSON.
    is_bug = isinstance(error, _BUGS) and not isinstance(error, json.JSONDecodeError)
    return Cause.BAD_DATA if is_bug else Cause.UNKNOWN


class Retries:
    """How one kind of item has fared since the sink last took one. For the sink's thread."""

    def __init__(self) -> None:
        self.failures = 0
        self.not_before = 0.0  # a time that the server has named. Not even a `flush` hurries it
        self.suspects = 0  # items at the front of the lane that a probe has tried too
        self.suspect_bytes = 0
        self.blamed = 0  # those of them that are left, once the sink has taken a later one
        self._strikes = 0  # failures in a row that look like bad data
        self._cause = Cause.OUTAGE
        self._first_at = self._last_at = 0.0
        self._convicted: set[type] = set()  # errors that bad data has been seen to cause
        self._is_familiar = False

    @property
    def may_be_overtaken(self) -> bool:
        return self.failures >= _TRIES_BEFORE_OVERTAKING

    @property
    def wants_probe(self) -> bool:
        lasted = self._last_at - self._first_at
        has_lasted = self.failures >= _TRIES_BEFORE_PROBING and lasted >= _PROBE_AFTER_S
        is_open = self._cause is Cause.UNKNOWN and not self.blamed
        return is_open and (has_lasted or self._is_familiar)

    def pause(self, is_awaited: bool) -> float:
        if (
            not self.failures
            or self.blamed
            or (self._is_familiar and self._cause is Cause.BAD_DATA)
        ):
            return 0.0
        longest = _AWAITED_PAUSE_S if is_awaited else _LONGEST_PAUSE_S
        return min(_FIRST_PAUSE_S * 2 ** min(self.failures - 1, 16), longest)

    def due_at(self, is_awaited: bool) -> float:
        return max(self._last_at + self.pause(is_awaited), self.not_before)

    def hurry(self) -> None:
        self._last_at = 0.0

    def note_success(self) -> None:
        self.failures = self.suspects = self.suspect_bytes = self.blamed = self._strikes = 0

    def note_failure(self, error: BaseException) -> bool:
        """True if the data that caused it is to be given up."""
        self._cause, self._is_familiar = diagnose(error), type(error) in self._convicted
        self._strikes = self._strikes + 1 if self._cause is Cause.BAD_DATA else 0
        is_hopeless = isinstance(error, Rejected) or self._strikes >= _TRIES_FOR_BAD_DATA
        self.blamed *= self._cause is not Cause.OUTAGE
        if is_hopeless or (self.blamed and self.failures + 1 >= _TRIES_IF_BLAMED):
            self._convicted.add(type(error))
            self.failures = self.suspects = self.suspect_bytes = 0
            self.blamed = max(self.blamed - 1, 0)
            return True
        self._last_at = time.monotonic()
        self.not_before = self._last_at + asked_wait(error)
        if not self.failures:
            self._first_at = self._last_at
        self.failures += 1
        return False
