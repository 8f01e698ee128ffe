"""A busy server says when to try again."""

import math
import re
import signal
import time
import urllib.request
from email.utils import formatdate
from types import SimpleNamespace

import pytest
import requests

from asynclog import AsyncLogger, AsyncLogWarning, read_jsonl, replay
from asynclog.outbox import sender
from asynclog.replaying import sending
from asynclog.runtime.threads import BackgroundThread
from asynclog.sinks import MLflow
from asynclog.sinks.outages import asked_wait
from support.faults import replay_command
from support.saved_logs import curve_rows, write_log
from support.waiting import eventually, run_script

pytestmark = pytest.mark.filterwarnings("ignore::asynclog.AsyncLogWarning")
NOON = "Sat, 01 Jan 2000 12:00:00 GMT"


@pytest.fixture
def clock(monkeypatch):
    """That of the retries. It is the real one, and `ahead` seconds more."""
    clock = SimpleNamespace(ahead=0, monotonic=lambda: time.monotonic() + clock.ahead)
    for module in sender, sending:
        monkeypatch.setattr(module, "time", clock)
    return clock


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (429, {"Retry-After": "30"}, 30),
        (503, {"Retry-After": "1.5"}, 1.5),
        (503, {"Retry-After": "Sat, 01 Jan 2000 12:02:00 GMT", "Date": NOON}, 120),
        (503, {"Retry-After": "Sat Jan  1 12:02:00 2000 GMT", "Date": NOON}, 120),
        (429, {"Retry-After": "9" * 400}, 3600),
        (429, {"Retry-After": "Fri, 01 Jan 9999 12:00:00 GMT"}, 3600),
        *((429, {"Retry-After": x}, 0) for x in (NOON, "-5", "nan", "soon", "", None)),
        (429, {}, 0),
        (429, None, 0),
        (500, {"Retry-After": "30"}, 0),
    ],
)
def test_the_header(status, headers, seconds):
    error = RuntimeError()
    error.__cause__ = requests.HTTPError(response=SimpleNamespace(status=status, headers=headers))
    assert asked_wait(error) == seconds


def in_mlflow(server):
    return MLflow(server.run_id, tracking_uri=server.uri)


def by_requests(server):
    return lambda *_: requests.get(server.uri).raise_for_status()


def by_urllib(server):
    return lambda *_: urllib.request.urlopen(server.uri).close()


@pytest.mark.parametrize("make", [in_mlflow, by_requests, by_urllib])
@pytest.mark.parametrize(("status", "as_date"), [(429, False), (503, True)])
def test_not_even_a_flush_tries_sooner(server, clock, make, status, as_date):
    logger = AsyncLogger(make(server))
    server.retry_after = formatdate(time.time() + 600, usegmt=True) if as_date else 600
    server.refuse = lambda *_: status
    logger.log(1, 0)
    eventually(lambda: not logger.flush(0.05) and server.refusals)
    clock.ahead = 400
    assert not logger.flush(0.3) and len(server.refusals) == 1
    server.refuse, clock.ahead = lambda *_: None, 601
    assert logger.close()


def test_close_keeps_its_deadline_and_saves(server):
    logger = AsyncLogger(in_mlflow(server))
    server.retry_after, server.refuse = 3600, lambda *_: 429
    logger.log(1, 0)
    with pytest.warns(AsyncLogWarning) as caught:
        eventually(lambda: not logger.flush(0.05) and server.refusals)
        assert not logger.close(0.2)
    assert read_jsonl(replay_command(caught)[2]) == {"loss": [(0, 1)]}
    assert len(server.refusals) == 1


@pytest.mark.slow
def test_sigterm_keeps_its_deadline_and_saves(server):
    source = """
        import signal, sys
        from asynclog import AsyncLogger
        from asynclog.engine import barriers
        from asynclog.sinks import MLflow

        barriers.SIGTERM_STALL_S = 0.5
        logger = AsyncLogger(MLflow(sys.argv[1], tracking_uri=sys.argv[2]), catch_sigterm=True)
        logger.log(1, 0)
        signal.raise_signal(signal.SIGTERM)
    """
    server.retry_after, server.refuse = 3600, lambda path, _: 429 if "log-batch" in path else None
    _, err = run_script(source, server.run_id, server.uri, status=-signal.SIGTERM)
    assert read_jsonl(replay_command(err)[2]) == {"loss": [(0, 1)]}
    assert (len(server.refusals), server.status) == (1, "KILLED")


@pytest.mark.parametrize("request_", ["runs/get", "log-batch"])
def test_a_replay_waits_as_long_as_it_is_asked_to(server, clock, monkeypatch, request_):
    def skip(seconds):
        clock.ahead += math.ceil(seconds)

    clock.sleep = skip
    monkeypatch.setattr(BackgroundThread, "nap", staticmethod(skip))
    server.retry_after = 120
    server.refuse = lambda path, _: 429 if request_ in path and clock.ahead < 120 else None
    with pytest.warns(AsyncLogWarning, match=re.escape("again in 120 s, as it asks")):
        assert replay(write_log(curve_rows(2)), in_mlflow(server), progress=False).sent == 2
    assert len(server.refusals) == 1 and len(server.metrics) == 2
