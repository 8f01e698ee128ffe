"""Users' own sinks, and wrappers around more than one sink."""

import dataclasses
import sqlite3
import threading

import pytest

from asynclog import AsyncLogger, AsyncLogWarning, read_jsonl
from asynclog.sinks import Jsonl, Memory, Rejected, TensorBoard
from asynclog.sinks.guard import guarded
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
class BuiltInRows(Rows):
    write = Rows.write


class Tee:
    def __init__(self, *sinks):
        self.sinks = sinks

    def write(self, batch):
        for sink in self.sinks:
            sink.write(batch)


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
def test_of_two_wrapped_sinks_only_the_failing_one_pays(order, errors, kept):
    failing, healthy = BuiltInRows({2: list(errors)}), BuiltInRows()
    with pytest.warns(AsyncLogWarning):
        outcome = log_and_close(Tee(*[failing, healthy][::order]))
    assert outcome == (len(kept) == 5, len(kept), 5 - len(kept))
    assert (failing.steps, healthy.steps) == (kept, [0, 1, 2, 3, 4])


def test_a_generator_that_is_offered_the_rest_does_not_repeat_it_in_its_base():
    own = Rows({3: [OSError()]})

    class Both(Jsonl):
        def write(self, batch):
            super().write(batch)
            yield from own.write(batch)

    with pytest.warns(AsyncLogWarning, match="retried"):
        assert log_and_close(Both("run.jsonl")) == (True, 5, 0)
    assert own.steps == [step for step, _ in read_jsonl("run.jsonl")["loss"]] == [0, 1, 2, 3, 4]


def test_a_wrapper_may_write_one_batch_under_two_names():
    class Twice(TensorBoard):
        def write(self, batch):
            for prefix in ("a/", "b/"):
                super().write(dataclasses.replace(batch, names=[prefix + n for n in batch.names]))

    assert log_and_close(Twice("run")) == (True, 5, 0)
    assert scalars("run") == {f"{to}/loss": [(s, s) for s in range(5)] for to in "ab"}


def test_a_wrapper_that_never_builds_the_same_batch_still_gets_past_a_rejected_row():
    class Restamping(BuiltInRows):
        attempts = 0

        def write(self, batch):
            self.attempts += 1
            super().write(dataclasses.replace(batch, times=batch.times + self.attempts))

    with pytest.warns(AsyncLogWarning):
        complete, written, dropped = log_and_close(Restamping({0: [Rejected()] * 1000}))
    assert (complete, written, dropped) == (False, 0, 5)


def test_a_wrapped_sink_shows_its_progress_and_stops_at_the_deadline():
    go_on, steps = threading.Event(), []

    @guarded
    class Slow:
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
    eventually(lambda: not logger.stats()["Tee"]["pending"])
    assert steps == [0, 1, 2] and logger.stats()["Tee"]["dropped"] == 2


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
