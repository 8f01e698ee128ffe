"""The table of names under signals, whose handlers run at a function's entry or after a C call."""

import itertools
import sys
from contextlib import contextmanager, suppress

import pytest

from asynclog.core.names import ID_COUNT, Names
from asynclog.core.rules import Rule

CALLS = {
    "ids": lambda names: names.ids(["old", "sum a", "summary", "b"]),
    "summary_ids": lambda names: names.summary_ids(["old", "sum a", "summary", "b"]),
    "claim_for_media": lambda names: names.claim_for_media("b", "image"),
}


@contextmanager
def signal_at(point, handler):
    """Gives a list that is empty if the block has fewer points."""
    seen, fired = itertools.count(), []

    def profile(frame, event, _):
        is_ours = frame.f_globals["__name__"] == Names.__module__
        if is_ours and event in ("call", "c_return") and next(seen) == point:
            fired.append(True)
            handler()

    sys.setprofile(profile)
    try:
        with suppress(KeyboardInterrupt):
            yield fired
    finally:
        sys.setprofile(None)


def interrupt(names):
    raise KeyboardInterrupt


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("handler", [interrupt, lambda names: names.ids(["sum c", "sum a"])])
def test_a_signal_at_any_point(call, handler):
    for point in itertools.count():
        names = Names({"sum *": "sum"})
        names.ids(["old"])
        names.summary_ids(["summary"])
        with signal_at(point, lambda names=names: handler(names)) as fired:
            call(names)
        if not fired:
            break
        call(names)
        names.ids(["new"])
        assert list(map(names.find, names.table)) == list(range(len(names.table)))
        for name, rule in zip(names.table, names.rules, strict=False):
            assert rule == (Rule.SUM if name.startswith("sum ") else Rule.MEAN)
        assert names.is_media("b") != ("b" in names.table)
    assert point > 3


def test_other_ranks_names_cannot_overflow_the_ids():
    names = Names()
    names.summary_ids(["summary"])
    names.ids(list(map(str, range(ID_COUNT - 1))), ID_COUNT)
    with pytest.raises(ValueError, match="past the limit"):
        names.ids(["one more"], ID_COUNT)
    assert names.summary_ids(["one more"]) is None
