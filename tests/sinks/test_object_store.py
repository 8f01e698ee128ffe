"""TensorBoard files in a store that cannot append, and limits the writes to one object."""

import pickle
from itertools import pairwise

import pytest
import torch

from asynclog import AsyncLogger, AsyncLogWarning, SummaryWriter, cli
from asynclog.sinks import TensorBoard
from support.faults import replay_command
from support.waiting import eventually

NEVER = 3600


def test_a_burst_is_merged(object_store):
    object_store.set_interval(NEVER)
    with AsyncLogger(object_store.url) as logger:
        for step in range(100):
            logger.histogram("weights", torch.arange(100.0), step)
    assert [each.step for each in object_store.download().Histograms("weights")] == [*range(100)]
    paths, _, sizes = zip(*object_store.uploads, strict=True)
    assert len(paths) == len(set(paths)) == 2 and sum(sizes) < max(sizes) + 100


def test_the_drop_ins_burst_is_merged_too(object_store):
    object_store.set_interval(NEVER)
    with SummaryWriter(object_store.url) as writer:
        for step in range(100):
            writer.add_scalar("loss", step, step)
            writer.add_histogram("weights", torch.arange(100.0), step, bins=4)
    assert object_store.steps() == [*range(100)]
    assert len(object_store.download().Histograms("weights")) == 100
    assert len(object_store.uploads) == 2


def test_uploads_to_one_name_are_apart_however_often_it_is_flushed(object_store):
    object_store.set_interval(0.05)
    with AsyncLogger(object_store.url) as logger:
        for step in range(30):
            logger.log(step, step)
            assert logger.flush()
            assert object_store.steps() == [*range(step + 1)]
    for (path, first, _), (next_path, second, _) in pairwise(object_store.uploads):
        assert next_path > path or (next_path == path and second - first >= 0.05)


def fire_timer(sink, object_store):
    eventually(sink._unconfirmed)
    object_store.set_interval(0)
    sink._output._timer.cancel()
    sink._output._upload_when_due()


def test_the_last_items_go_out_in_a_quiet_loop(object_store):
    object_store.set_interval(NEVER)
    with AsyncLogger(sink := TensorBoard(object_store.url)) as logger:
        logger.text("note", "hello", 0)
        fire_timer(sink, object_store)
        assert len(object_store.download().Tensors("note")) == 1 and not sink._unconfirmed()


def test_the_logger_retries_what_the_timer_failed_to_upload(object_store):
    object_store.set_interval(NEVER)
    with AsyncLogger(sink := TensorBoard(object_store.url)) as logger:
        object_store.failure = "refuse"
        logger.text("note", "hello", 0)
        fire_timer(sink, object_store)
        with pytest.warns(AsyncLogWarning, match="ConnectionError: 503"):
            logger.text("note", "again", 1)
            eventually(lambda: object_store.failures > 2)
        object_store.failure = None
        eventually(lambda: not sink._unconfirmed())
        assert len(object_store.download().Tensors("note")) == 2


@pytest.mark.parametrize("failure", ["refuse", "lose the reply"])
@pytest.mark.filterwarnings("ignore::asynclog.AsyncLogWarning")
def test_a_failed_upload_is_no_success_and_repeats_nothing(object_store, failure):
    object_store.set_interval(0.2)
    with AsyncLogger(object_store.url) as logger:
        object_store.failure = failure
        logger.log(0, 0)
        assert not logger.flush(0.3)
        logger.log(1, 1)
        eventually(lambda: object_store.failures)
        object_store.failure = None
        assert logger.flush()
        assert object_store.steps() == [0, 1]


def test_a_wrapper_that_never_flushes_loses_nothing(object_store):
    class Wrapper:
        inner = TensorBoard(object_store.url)
        open, write = inner.open, inner.write

    object_store.set_interval(NEVER)
    with AsyncLogger(Wrapper()) as logger:
        logger.log(0, 0)
    assert object_store.steps() == [0]


def test_what_waits_is_kept_when_another_logger_opens_the_sink(object_store):
    object_store.set_interval(NEVER)
    with AsyncLogger(sink := TensorBoard(object_store.url)) as first:
        first.text("note", "hello", 0)
        eventually(sink._unconfirmed)
        assert not pickle.loads(pickle.dumps(sink))._unconfirmed()
        with AsyncLogger(sink, resume_step=1):
            assert first.flush()
            assert len(object_store.download().Tensors("note")) == 1


def test_what_was_never_uploaded_is_saved_at_the_deadline(object_store):
    object_store.set_interval(0.1)
    logger = AsyncLogger(object_store.url)
    logger._pipeline._outboxes[0].binding.target._output._tried_at += NEVER  # so all of it waits
    object_store.failure = "refuse"
    with pytest.warns(AsyncLogWarning) as caught:
        for step in range(3):
            logger.log(step, step)
        assert not logger.close(0.2)
    object_store.failure = None
    assert logger.stats()["TensorBoard"]["written"] == 0
    assert cli.main(replay_command(caught)[1:]) == 0
    assert object_store.steps() == [0, 1, 2]
