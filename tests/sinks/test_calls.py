"""Users' own sinks, and wrappers around more than one sink."""

import dataclasses
import sqlite3
import threading
from types import SimpleNamespace

import pytest

from asynclog import AsyncLogger, AsyncLogWarning, read_jsonl
from asynclog.engine import barriers
from asynclog.sinks import Jsonl, Memory, Rejected, TensorBoard
from asynclog.sinks.base import BuiltInSink
from asynclog.sinks.guard import guarded
from support.faults import Tee
from support.tensorboard import scalars
from support.waiting import eventually


class Rows:
    """A generator sink. `errors` has, by step, what to raise there in turn."""

    def __init__(self, errors=None):
        self.errors = errors or {}
        self.steps = []

    def write(self, batch):
        for row in batch.rows():
            if self.errors.get(row.step):
                raise self.errors[row.step].pop()
            self.steps.append(row.step)
            yield 1


@guarded
class BuiltInRows(Rows, BuiltInSink):
    write = Rows.write


def log_and_close(*targets):
    """Whether all arrived, and the first sink's written and dropped."""
    logger = AsyncLogger(*targets)
    for step in range(5):
        logger.log(step, step)
    complete = logger.close()
    stats = next(iter(logger.stats().values()))
    assert not stats["pending"]
    return complete, stats["written"], stats["dropped"]


def test_a_wrapper_may_return_the_generator_of_a_users_sink():
    class Returning(Tee):
        def write(self, batch):
            return self.sinks[0].write(batch)

    rows = Rows({3: [OSError()]})
    with pytest.warns(AsyncLogWarning, match="retried"):
        assert log_and_close(Returning(rows)) == (True, 5, 0)
    assert rows.steps == [0, 1, 2, 3, 4]


class YieldingTee(Tee):
    def write(self, batch):
        for sink in self.sinks:
            yield from sink.write(batch)


@pytest.mark.parametrize("tee", [Tee, YieldingTee])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("errors", "kept"),
    [
        ([OSError()], [0, 1, 2, 3, 4]),
        ([Rejected()], [0, 1, 3, 4]),
        ([KeyError()] * 9, [0, 1, 3, 4]),
    ],
    ids=["outage", "rejected", "bug"],
)
def test_of_two_wrapped_sinks_only_the_failing_one_pays(tee, order, errors, kept):
    failing, healthy = BuiltInRows({2: list(errors)}), BuiltInRows()
    with pytest.warns(AsyncLogWarning):
        outcome = log_and_close(tee(*[failing, healthy][::order]))
    assert outcome == (len(kept) == 5, len(kept), 5 - len(kept))
    assert (failing.steps, healthy.steps) == (kept, [0, 1, 2, 3, 4])


@pytest.mark.parametrize(("error", "kept"), [(OSError, [0, 1, 2, 3, 4]), (Rejected, [0, 1, 2, 4])])
def test_a_generator_that_is_offered_the_rest_does_not_repeat_it_in_its_base(error, kept):
    own = Rows({3: [error()]})

    class Both(Jsonl):
        def write(self, batch):
            super().write(batch)
            yield from own.write(batch)

    with pytest.warns(AsyncLogWarning):
        assert log_and_close(Both("run.jsonl")) == (len(kept) == 5, len(kept), 5 - len(kept))
    assert own.steps == kept
    assert [step for step, _ in read_jsonl("run.jsonl")["loss"]] == [0, 1, 2, 3, 4]


def test_what_follows_a_yield_from_is_retried():
    uploads = Rows({0: [OSError()]})

    class Uploading(Jsonl):
        def write(self, batch):
            yield from super().write(batch)
            list(uploads.write(batch))

    with pytest.warns(AsyncLogWarning, match="retried"):
        assert log_and_close(Uploading("run.jsonl")) == (True, 5, 0)
    assert uploads.steps == [s for s, _ in read_jsonl("run.jsonl")["loss"]] == [0, 1, 2, 3, 4]


def test_a_subclass_may_write_one_batch_twice():
    class Mirror(Jsonl):
        def write(self, batch):
            for path in ("a.jsonl", "b.jsonl"):
                self.path = path
                super().write(batch)

    assert log_and_close(Mirror("a.jsonl")) == (True, 5, 0)
    assert read_jsonl("a.jsonl") == read_jsonl("b.jsonl") == {"loss": [(s, s) for s in range(5)]}


def test_a_retry_writes_again_what_a_subclass_has_emptied():
    posted, errors = [], [OSError()]

    class Spool(Memory):
        def write(self, batch):
            self.history.clear()
            super().write(batch)
            if errors:
                raise errors.pop()
            posted.extend(self.history["loss"])

    with pytest.warns(AsyncLogWarning, match="retried"):
        assert log_and_close(Spool()) == (True, 5, 0)
    assert posted == [(step, step) for step in range(5)]


def test_a_wrapper_may_buffer_many_batches_and_retry_by_itself():
    class Buffer:
        def __init__(self):
            self.inner, self.batches = BuiltInRows({99: [OSError()] * 3}), []
            self.write = self.batches.append

        def close(self):
            for batch in self.batches:
                try:
                    self.inner.write(batch)
                except OSError:
                    self.inner.write(batch)

    with pytest.warns(AsyncLogWarning, match="retried"), AsyncLogger(sink := Buffer()) as logger:
        for step in range(100):
            logger.log(step, step)
            logger.flush()
    assert sink.inner.steps == list(range(100))


def test_a_subclass_may_pass_on_a_view_that_only_has_rows():
    class Prefixed(Jsonl):
        def write(self, batch):
            rows = [row._replace(values={"a/loss": row.values["loss"]}) for row in batch.rows()]
            super().write(SimpleNamespace(rows=lambda: rows))

    assert log_and_close(Prefixed("run.jsonl")) == (True, 5, 0)
    assert read_jsonl("run.jsonl") == {"a/loss": [(step, step) for step in range(5)]}


def test_a_wrapper_with_only_write_passes_on_each_loggers_resume_step():
    wrapper = Tee(Jsonl("run.jsonl"))
    log_and_close(wrapper)
    with AsyncLogger(wrapper, resume_step=2) as logger:
        logger.log(7)
    assert read_jsonl("run.jsonl") == {"loss": [(0, 0), (1, 1), (2, 7)]}


def test_a_subclass_that_leaves_out_open_keeps_its_points_at_a_restart():
    class Keeping(Memory):
        def open(self, context):
            pass

    log_and_close(sink := Keeping())
    with AsyncLogger(sink, resume_step=2) as logger:
        logger.log(7)
    assert [step for step, _ in sink.history["loss"]] == [0, 1, 2, 3, 4, 2]


def test_a_wrapper_may_write_one_batch_under_two_names():
    class Twice(TensorBoard):
        def write(self, batch):
            for prefix in ("a/", "b/"):
                super().write(dataclasses.replace(batch, names=[prefix + n for n in batch.names]))

    assert log_and_close(Twice("run")) == (True, 5, 0)
    assert scalars("run") == {f"{to}/loss": [(s, s) for s in range(5)] for to in "ab"}


def test_rejected_rows_do_not_run_the_wrapper_again():
    seen = []
    own = SimpleNamespace(write=lambda batch: seen.extend(batch.steps.tolist()))
    rejecting = BuiltInRows({step: [Rejected()] for step in (0, 2, 4)})
    with pytest.warns(AsyncLogWarning):
        assert log_and_close(Tee(own, rejecting)) == (False, 2, 3)
    assert (seen, rejecting.steps) == ([0, 1, 2, 3, 4], [1, 3])


@pytest.mark.parametrize("error", [KeyError, OSError])
def test_a_failing_wrapper_that_never_builds_the_same_batch_is_given_up(error, monkeypatch):
    monkeypatch.setattr(barriers, "STALL_S", 0.8)

    class Restamping(BuiltInRows):
        def write(self, batch):
            super().write(dataclasses.replace(batch, times=batch.times + len(self.steps)))
            raise error

    logger = AsyncLogger(Restamping())
    logger.log(1, 0)
    with pytest.warns(AsyncLogWarning):
        assert not logger.close()


def test_a_wrapped_sink_shows_its_progress_and_stops_at_the_deadline():
    go_on, steps = threading.Event(), []

    @guarded
    class Slow(BuiltInSink):
        def write(self, batch):
            for row in batch.rows():
                assert row.step < 2 or go_on.wait(60)
                steps.append(row.step)
                yield 1

    logger = AsyncLogger(Tee(Slow()))
    for step in range(5):
        logger.log(step, step)
    eventually(lambda: logger.stats()["Tee"]["written"] == 2)
    with pytest.warns(AsyncLogWarning, match="Tee has . values unwritten"):
        assert not logger.close(timeout=0.1)
    go_on.set()
    logger._pipeline._outboxes[0].sender.thread.join(60)
    assert steps == [0, 1, 2] and logger.stats()["Tee"]["saved"] == 3


def test_whatever_is_lazy_is_run():
    calls = []

    def note(name):
        def method(*_):
            calls.append(name)
            yield

        return method

    methods = ["open", "write", "write_media", "flush", "close"]
    lazy = type("Lazy", (), {name: note(name) for name in methods})
    with AsyncLogger(lazy()) as logger:
        logger.log(1, 0)
        logger.text("note", "hello", 1)
    assert calls == methods

    class Mapping:
        def write(self, batch):
            return map(calls.append, batch.steps.tolist())

    calls.clear()
    assert log_and_close(Mapping()) == log_and_close(note("callback")) == (True, 5, 0)
    assert calls == [0, 1, 2, 3, 4, *["callback"] * 5]


def test_what_a_sink_happens_to_return_is_left_alone():
    class Cursor(sqlite3.Cursor):
        def __next__(self):
            raise RuntimeError("the statement gave no rows")

    class Returning:
        def __init__(self, result):
            self.write = lambda batch: result

    with sqlite3.connect(":memory:") as db:
        for result in (17, [1, 2, 3], "text", db.cursor(Cursor)):
            assert log_and_close(Returning(result)) == (True, 5, 0)
    db.close()


@pytest.mark.parametrize("as_method", [False, True])
def test_an_async_sink_is_not_counted_as_written(as_method):
    async def send(*_):
        pass

    target = type("Async", (), {"write": send})() if as_method else send
    with pytest.warns(AsyncLogWarning) as caught:
        assert log_and_close(target) == (False, 0, 5)
    assert "send is async" in str(caught[0].message)


def test_a_built_in_sink_can_be_called_without_a_logger():
    batches = []
    log_and_close(type("Keeper", (), {"write": staticmethod(batches.append)})())
    memory, directory = Memory(), TensorBoard("run")
    for batch in batches:
        memory.write(batch)
        directory.write(batch=batch)
    assert memory.history == scalars("run") == {"loss": [(step, step) for step in range(5)]}
