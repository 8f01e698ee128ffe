"""What every built-in sink promises: plain, subclassed and wrapped."""

import dataclasses
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from asynclog import AsyncLogger, AsyncLogWarning, sinks
from support.destinations import DESTINATIONS, InMLflow, InTracker, InWandb

STEPS = range(8)


class Wrapper:
    """Passes on all but `write`, which its subclasses give."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


def ignoring(write, batch):
    write(batch)


def returning(write, batch):
    return write(batch)


def yielding(write, batch):
    yield from write(batch)


def rebuilding(write, batch):
    write(dataclasses.replace(batch, names=list(batch.names), values=batch.values.copy()))


class Form:
    """How the user's code stands between the logger and a built-in sink."""

    def __init__(self, style=None, subclassed=False, write_only=False):
        self.style, self.subclassed, self.write_only = style, subclassed, write_only

    def make(self, destination, **options):
        base, style = destination.sink_class, self.style

        class Subclass(base):
            def write(self, batch):
                return style(super().write, batch)

        return destination.make(Subclass if self.subclassed else base, **options)

    def wrap(self, sink):
        style = self.style

        class Wrapped(object if self.write_only else Wrapper):
            def __init__(self, inner):
                self.inner = inner

            def write(self, batch):
                return style(self.inner.write, batch)

        return sink if style is None or self.subclassed else Wrapped(sink)


FORMS = {
    "plain": Form(),
    **{f"subclass {s.__name__}": Form(s, subclassed=True) for s in (ignoring, returning, yielding)},
    **{f"wrapper {s.__name__}": Form(s) for s in (ignoring, returning, yielding, rebuilding)},
    "wrapper with only write": Form(ignoring, write_only=True),
}


@pytest.fixture(params=FORMS)
def form(request):
    return FORMS[request.param]


@pytest.fixture(
    params=[
        pytest.param(kind, marks=[pytest.mark.slow] * (kind in (InTracker, InWandb, InMLflow)))
        for kind in DESTINATIONS
    ]
)
def destination(request):
    return request.param(request)


@pytest.fixture
def warned():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(each.message) for each in caught if each.category is AsyncLogWarning]


def log_curves(logger, *names, steps=STEPS):
    for step in steps:
        logger.log({name: step + len(name) for name in names}, step)


def assert_curves(destination, *names):
    expected = {name: [(step, step + len(name)) for step in STEPS] for name in names}
    curves = destination.curves()
    if destination.keeps_every_point:
        assert curves == expected
    else:
        assert curves.keys() == expected.keys()
        for name, points in curves.items():
            assert points[-1] == expected[name][-1]
            assert points == [point for point in expected[name] if point in points]


def assert_all_counted(logger, count):
    (stats,) = logger.stats().values()
    assert (stats["written"], stats["pending"], stats["dropped"]) == (count, 0, 0)


def test_every_built_in_sink_is_here():
    exported = {getattr(sinks, name) for name in sinks.__all__}
    built_in = {kind for kind in exported if hasattr(kind, "write")} - {sinks.Sink}
    assert built_in == {destination.sink_class for destination in DESTINATIONS}


def test_all_arrives(destination, form, warned):
    logger = AsyncLogger(form.wrap(form.make(destination)))
    log_curves(logger, "loss", "accuracy", steps=STEPS[:4])
    assert logger.flush()
    log_curves(logger, "loss", "accuracy", steps=STEPS[4:])
    logger.text("note", "hello")
    assert logger.close()
    assert_curves(destination, "loss", "accuracy")
    assert form.write_only or destination.texts() == ["hello"]
    assert_all_counted(logger, 2 * len(STEPS) + (not form.write_only))
    assert warned() == []


@pytest.mark.parametrize("form", ["plain", "wrapper rebuilding"], indirect=True)
def test_only_the_chosen_names_arrive(destination, form, memory, warned):
    sink = form.wrap(form.make(destination, only=["val/*", "loss", "note"]))
    with AsyncLogger(sink, memory) as logger:
        log_curves(logger, "loss", "loss2", "val/accuracy")
        logger.flush()
        log_curves(logger, "other")
        logger.text("note", "hello")
        logger.text("other note", "not this")
    assert_curves(destination, "loss", "val/accuracy")
    assert destination.texts() == ["hello"]
    assert len(memory.history) == 4 and warned() == []


def test_only_covers_summaries_and_media_but_not_the_config():
    with AsyncLogger(memory := sinks.Memory(only="epoch/*")) as logger:
        logger.config({"lr": 0.1})
        with logger.epoch(0):
            logger.log(2, 0)
            logger.text("note", "hello")
    assert memory.history == {"epoch/loss": [(0, 2)]}
    assert (memory.media, memory.config) == ({}, {"lr": 0.1})
    assert_all_counted(logger, 2)


def test_an_only_that_is_wrong_is_named():
    with pytest.raises(TypeError, match="only takes names or globs"):
        sinks.Memory(only=[1])
    logger = AsyncLogger(sinks.Memory(only="los"))
    logger.log(1)
    with pytest.warns(AsyncLogWarning, match="'los' in Memory's only matches no name"):
        logger.close()


def test_an_outage_loses_nothing_and_repeats_nothing(destination, form, warned):
    logger = AsyncLogger(form.wrap(form.make(destination)))
    destination.fail_once()
    log_curves(logger, "loss", "accuracy")
    assert logger.close()
    assert destination.failures == 1
    assert_curves(destination, "loss", "accuracy")
    assert_all_counted(logger, 2 * len(STEPS))
    assert ["ConnectionError: down" in message for message in warned()] == [True]


def test_two_live_loggers_share_one_sink(destination, form, warned):
    sink = form.make(destination)
    train, val = AsyncLogger(form.wrap(sink)), AsyncLogger(form.wrap(sink))

    def log_and_flush(logger, name):
        for step in STEPS[:-1]:
            log_curves(logger, name, steps=[step])
            assert logger.flush()

    with ThreadPoolExecutor() as pool:
        list(pool.map(log_and_flush, (train, val), ("train/loss", "val/accuracy")))
    log_curves(train, "train/loss", steps=STEPS[-1:])
    assert train.close()
    log_curves(val, "val/accuracy", steps=STEPS[-1:])
    assert val.close()
    assert_curves(destination, "train/loss", "val/accuracy")
    assert all("already holds a run" in message for message in warned())


def test_a_wrapper_that_fails_after_the_sink_has_written_repeats_nothing(destination, warned):
    failures = {"write": 1, "write_media": 1, "close": 1}

    class Failing(Wrapper):
        def __getattr__(self, name):
            method = super().__getattr__(name)

            def call(*arguments):
                method(*arguments)
                if failures.pop(name, None):
                    raise OSError("the wrapper's own")

            return call if name in failures else method

        def write(self, batch):
            self.__getattr__("write")(batch)

    with AsyncLogger(Failing(destination.make(destination.sink_class))) as logger:
        log_curves(logger, "loss")
        logger.text("note", "hello")
    assert logger.close() and failures.keys() <= {"close"}
    assert_curves(destination, "loss")
    assert destination.texts() == ["hello"]


@pytest.mark.parametrize(
    "make", [sinks.Memory, sinks.Console, sinks.TensorBoard, lambda: sinks.Jsonl("run.jsonl")]
)
def test_an_open_sink_can_be_pickled(make):
    with AsyncLogger(sink := make()) as logger:
        log_curves(logger, "loss")
        assert logger.flush()
        saved = pickle.dumps(sink)
    with AsyncLogger(pickle.loads(saved), resume_step=8) as logger:
        logger.log(1)
    assert_all_counted(logger, 1)
