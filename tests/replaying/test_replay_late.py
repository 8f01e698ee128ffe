"""Replaying into a target that has some of the values already, or has gone on without them."""

import threading
import time
from pathlib import Path

import pytest

from asynclog import AsyncLogError, AsyncLogger, AsyncLogWarning, read_jsonl, read_table, replay
from asynclog.replaying import target_contents
from asynclog.sinks import TensorBoard
from support import tensorboard
from support.saved_logs import EVERYTHING, row, write_log

targets = pytest.mark.parametrize("target", ["run", "run.jsonl"])


def read(target):
    curves = (read_jsonl if target.endswith(".jsonl") else tensorboard.scalars)(target)
    assert table(target) == curves["loss"]
    return curves


def table(target):
    columns = read_table(target)
    return list(zip(columns["step"], columns["value"], strict=True))


def job(target, steps, value, **options):
    with AsyncLogger(target, **options) as logger:
        for step in steps:
            logger.log(value, step)


def save(steps, value, path="saved.jsonl"):
    return write_log([row(step, {"loss": value}, time=time.time()) for step in steps], path)


def curve(*parts):
    return [(step, value) for steps, value in parts for step in steps]


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@targets
@pytest.mark.parametrize("resumed_at", [1, 3, 5, 8, 10])
def test_after_the_job_has_resumed(target, resumed_at):
    job(target, range(5), 1)
    saved = save(range(5, 10), 2)
    job(target, range(resumed_at, 15), 3, resume_step=resumed_at)
    report = replay(saved, target)
    kept = range(5, resumed_at)
    expected = curve((range(min(5, resumed_at)), 1), (kept, 2), (range(resumed_at, 15), 3))
    assert read(target) == {"loss": expected}
    assert (report.sent, report.held, report.unsent) == (len(kept), 5 - len(kept), 0)
    assert ("restart it" in str(report)) == (target == "run" and bool(kept))
    before = contents()
    assert replay(saved, target).held == 5 and contents() == before


@targets
@pytest.mark.parametrize("turns", ["ab", "ba"])
def test_the_files_of_two_jobs_in_either_order(target, turns):
    save(range(3), 1, "a")
    save(range(3, 6), 2, "b")
    job(target, range(6, 9), 3, resume_step=6)
    for path in turns:
        replay(path, target)
    assert read(target)["loss"] == curve((range(3), 1), (range(3, 6), 2), (range(6, 9), 3))


@targets
@pytest.mark.filterwarnings("ignore:.*already holds a run")
def test_a_later_job_wins_without_a_resume_step(target):
    saved = save(range(5), 1)
    job(target, range(3, 8), 2)
    replay(saved, target)
    assert read(target)["loss"] == curve((range(3), 1), (range(3, 8), 2))


@targets
@pytest.mark.parametrize("logged", [0, 2])
@pytest.mark.filterwarnings("ignore:.*already holds a run")
def test_while_the_next_job_is_running(target, logged):
    saved = save(range(3), 1)
    with AsyncLogger(target, resume_step=3) as logger:
        for step in range(3, 8):
            if step == 3 + logged:
                logger.flush()
                replay(saved, target)
            logger.log(2, step)
    assert read(target)["loss"] == curve((range(3), 1), (range(3, 8), 2))


def test_a_row_that_comes_while_a_file_is_sorted_is_kept(monkeypatch):
    saved, find, rows = (
        save(range(2), 1),
        target_contents._first_late_step,
        [row(3, {"loss": 2}, time=1e10)],
    )
    job("run.jsonl", [2], 2)

    def meanwhile(log):
        with open("run.jsonl", "a") as file:
            file.write(Path(write_log(rows)).read_text())
        rows.clear()
        return find(log)

    monkeypatch.setattr(target_contents, "_first_late_step", meanwhile)
    replay(saved, "run.jsonl")
    assert read_jsonl("run.jsonl")["loss"] == curve((range(2), 1), (range(2, 4), 2))


@pytest.mark.slow
@pytest.mark.parametrize("fast", [True, False])
def test_the_real_server_shows_every_step(fast):
    job("run", range(5), 1)
    saved = save(range(5, 10), 2)
    job("run", range(8, 15), 3, resume_step=8)
    replay(saved, "run")
    with tensorboard.serve("run", fast) as server:
        assert server.shows({"loss": curve((range(5), 1), (range(5, 8), 2), (range(8, 15), 3))})


def test_in_an_object_store(object_store):
    object_store.set_interval(0)
    job(object_store.url, range(2), 1)
    saved = save(range(1, 5), 1)
    job(object_store.url, range(4, 6), 3, resume_step=4)
    assert replay(saved, object_store.url).sent == 2
    assert object_store.steps() == list(range(6))


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("has_resumed", [False, True])
def test_a_saved_correction_replaces_its_point(is_remote, has_resumed, object_store):
    target = object_store.url if is_remote else "run"
    job(target, range(3), 1)
    saved = save(range(2, 4), 2)
    if has_resumed:
        job(target, [4], 3, resume_step=4)
    replay(saved, target)
    assert table(target) == curve((range(2), 1), (range(2, 4), 2), ([4] * has_resumed, 3))


def test_a_replay_mends_a_damaged_event_file():
    saved = write_log([row(step, {"loss": 1}) for step in range(9)])
    replay(saved, "run")
    (path,) = Path("run").iterdir()
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    assert replay(saved, "run").sent == 5
    with pytest.warns(AsyncLogWarning, match="points may be missing"):
        assert read("run")["loss"] == curve((range(9), 1))


def test_a_gap_within_an_event_file_is_refused():
    replay(write_log([row(step, {"loss": 1}) for step in (0, 1, 4)]), "run")
    saved = write_log([row(step, {"loss": 1}) for step in (2, 3)])
    before = contents()
    with pytest.raises(ValueError, match=r"nothing was sent.*new directory"):
        replay(saved, "run")
    assert contents() == before


@targets
def test_a_second_replay_adds_nothing_but_a_correction(target):
    rows = [*EVERYTHING, row(3, {"loss": 0.1, "nan": "NaN", "huge": 1e39})]
    first = replay(write_log(rows), target)
    before = contents()
    assert replay("log.jsonl", target).held == first.sent and contents() == before
    assert replay(write_log([row(3, {"loss": 0.5})]), target).sent == 1


def test_a_write_that_was_both_delivered_and_saved():
    release = threading.Event()

    class Slow(TensorBoard):
        def write(self, batch):
            release.wait()
            super().write(batch)

    logger = AsyncLogger(Slow("run"))
    for step in range(5):
        logger.log(0.5, step)
    with pytest.warns(AsyncLogWarning, match="asynclog replay") as caught:
        assert not logger.close(0.5)
    release.set()
    for thread in logger._pipeline.barriers._threads():
        thread.join(60)
    replay(*str(caught[-1].message).split()[-2:])
    assert read("run")["loss"] == curve((range(5), 0.5))


def test_a_torn_event_file_and_a_bad_line_in_the_target():
    saved = write_log([row(step, {"loss": 1}) for step in range(3)])
    replay(saved, "run")
    (path,) = Path("run").iterdir()
    path.write_bytes(path.read_bytes()[:-5])
    assert replay(saved, "run").sent == 1
    Path("run.jsonl").write_text("hello\n")
    with pytest.raises(AsyncLogError, match=r"nothing was sent.*run\.jsonl, line 1"):
        replay(saved, "run.jsonl")
