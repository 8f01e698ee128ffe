"""`state_dict` and `load_state_dict`, and the older way to resume with `resume_step`."""

import io
import json
import math
import sqlite3
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp

from asynclog import AsyncLogger, AsyncLogWarning, NonFiniteError, read_jsonl, read_table
from asynclog.distributed import total_buffer
from asynclog.sinks import Jsonl, Memory
from support.ranks import loggers_in_one_process, torchrun


def curves(path):
    table, found = read_table(path), {}
    for name, step, value in zip(table["name"], table["step"], table["value"], strict=True):
        found.setdefault(name, []).append((step, value))
    return found


def saved(state):
    torch.save({"logger": state}, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)["logger"]


def explicit(logger, step, value):
    logger.log(value, step)
    logger.count("tokens", 10)


def counts_first(logger, step, value):
    logger.count("tokens", 10)
    logger.log(value, step)


def fixed(logger, step, value):
    logger.step = step
    logger.count("tokens", 10)
    logger.log(value)


def counted(logger, step, value):
    logger.log(value)
    logger.log(0.5, name="lr")
    logger.count("tokens", 10)


@pytest.mark.parametrize("path", ["run.jsonl", "run"])
@pytest.mark.parametrize("train", [explicit, counts_first, fixed, counted])
def test_a_resumed_run_has_the_curves_of_one_that_never_stopped(path, train):
    with AsyncLogger(path) as logger:
        for step in range(9):
            train(logger, step, step if step < 4 else -1)
            if step == 3:
                state = saved(logger.state_dict())
    with AsyncLogger(path) as logger:
        logger.config({"resumed": True})
        logger.load_state_dict(state)
        assert logger.step == 3
        for step in range(4, 6):
            train(logger, step, step)
        assert logger.total("tokens") == 60
    assert curves(path)["loss"] == [(step, step) for step in range(6)]
    assert curves(path)["tokens"] == [(step, 10 * step + 10) for step in range(6)]


@pytest.mark.parametrize("path", ["run.jsonl", "run"])
@pytest.mark.parametrize("train", [explicit, counts_first, fixed])
@pytest.mark.parametrize("is_summary", [False, True])
def test_the_evaluation_at_the_next_step_stays(path, train, is_summary):
    with AsyncLogger(path) as logger:
        for step in range(7):
            train(logger, step, step if step < 4 else -1)
            if step + 1 in (4, 6):
                if is_summary:
                    with logger.epoch(0, "val", step=step + 1) as val:
                        val.add(step + 1)
                else:
                    logger.log({"val/loss": step + 1}, step + 1)
            if step == 3:
                state = logger.state_dict()
    with AsyncLogger(path) as logger:
        logger.load_state_dict(state)
        train(logger, 4, 4)
    found = curves(path)
    assert found["val/loss"] == [(4, 4)] and found["loss"] == [(step, step) for step in range(5)]
    assert found["tokens"] == [(step, 10 * step + 10) for step in range(5)]


def summary(logger):
    with logger.epoch(0, "val", step=8) as val:
        val.add(1.0)


@pytest.mark.parametrize(
    "last",
    [
        summary,
        lambda logger: logger.text("sample", "text", 8),
        lambda logger: logger.count("tokens", 1, step=8),
        lambda logger: setattr(logger, "step", 8),
    ],
)
def test_the_state_reaches_as_far_as_anything_that_was_logged(logger, last):
    logger.log(0, 3)
    last(logger)
    assert logger.state_dict()["resume_step"] == 9


def test_charts_against_a_counter_go_on():
    with AsyncLogger("run", axis="tokens") as logger:
        for step in range(6):
            explicit(logger, step, step if step < 2 else -1)
            if step == 1:
                state = logger.state_dict()
    with AsyncLogger("run", axis="tokens") as logger:
        logger.load_state_dict(state)
        explicit(logger, 2, 2)
    assert curves("run")["loss"] == [(10, 0), (20, 1), (30, 2)]


@pytest.mark.parametrize("every", [1, 2])
def test_one_logger_can_go_back_to_its_own_state(memory, every):
    with AsyncLogger(memory, every=every) as logger:
        for step in range(7):
            explicit(logger, step, step if step < 2 else -1)
            if step == 1:
                state = logger.state_dict()
        for _ in range(2):
            logger.load_state_dict(state)
            assert logger.total("tokens") == 20
            explicit(logger, 2, 2)
            explicit(logger, 3, 3)
    assert memory.history["tokens"] == [(0, 10), (1, 20), (2, 30), (3, 40)][every - 1 :: every]
    means = [(1, 0.5), (3, 2.5)] if every == 2 else [(step, step) for step in range(4)]
    assert memory.history["loss"] == means


def test_the_state_is_plain_and_exact_also_after_close():
    with AsyncLogger(None, totals={"tokens": 2**70}) as logger:
        logger.count("tokens", 1, step=0)
        logger.count("seconds", 0.25, step=0)
        state = logger.state_dict()
    assert state == logger.state_dict() == saved(state) == json.loads(json.dumps(state))
    assert dict(state["totals"]) == {"tokens": 2**70 + 1, "seconds": 0.25}


def test_sinks_beneath_a_wrapper_and_your_own_hear_of_the_restart(memory):
    class Wrapper:
        open, write = memory.open, memory.write

    class Sqlite:
        db = sqlite3.connect(":memory:", check_same_thread=False)
        db.execute("CREATE TABLE points (step)")

        def restart(self, context):
            self.db.execute("DELETE FROM points WHERE step >= ?", [context.resume_step])

        def write(self, batch):
            self.db.executemany("INSERT INTO points VALUES (?)", [[x.step] for x in batch.rows()])

    with AsyncLogger(Wrapper(), Sqlite()) as logger:
        logger.log(0, 0)
        state = logger.state_dict()
        logger.log(1, 1)
        logger.load_state_dict(state)
    assert memory.history == {"loss": [(0, 0)]}
    assert Sqlite.db.execute("SELECT * FROM points").fetchall() == [(0,)]


@pytest.mark.parametrize("state", [None, {"model": {}, "logger": {}}, "checkpoint.pt"])
def test_a_wrong_state_is_refused_and_discards_nothing(logger, history, state):
    logger.log(1, 5)
    with pytest.raises(ValueError, match=r"takes what logger.state_dict\(\) returned"):
        logger.load_state_dict(state)
    assert history() == {"loss": [(5, 1)]}


def test_no_state_is_given_after_a_nan(device):
    with AsyncLogger(None, on_nonfinite="raise") as logger:
        logger.log(torch.ones((), device=device), 0)
        state = logger.state_dict()
        for _ in range(2):  # the alarm is set again
            logger.log(torch.full((), math.nan, device=device), 1)
            for _ in range(2):  # as in an `except` block that saves
                with pytest.raises(NonFiniteError, match="'loss' is nan at step 1"):
                    logger.state_dict()
            logger.load_state_dict(state)
            assert logger.state_dict() == state


def test_a_sink_that_is_down_holds_up_no_checkpoint(memory, monkeypatch):
    monkeypatch.setattr("asynclog.engine.barriers.STALL_S", 3600)
    is_back, rows = threading.Event(), []

    def flaky(step, values):
        if not is_back.is_set():
            raise ConnectionError
        rows.append(step)

    with pytest.warns(AsyncLogWarning, match="kept and retried"), AsyncLogger(flaky, memory) as log:
        log.log(1, 0)
        state = log.state_dict()
        assert memory.history == {"loss": [(0, 1)]}
        log.load_state_dict(state)
        is_back.set()
    assert rows == [0]


def test_a_state_from_before_the_first_point_discards_nothing():
    with AsyncLogger("run.jsonl") as logger:
        state = logger.state_dict()  # as a rank has that leaves the logging to another
        logger.log(1, 3)
    with pytest.warns(AsyncLogWarning, match="already holds"), AsyncLogger("run.jsonl") as logger:
        logger.load_state_dict(state)
    assert read_jsonl("run.jsonl") == {"loss": [(3, 1)]}


def test_it_fits_torch_distributed_checkpoint():
    with AsyncLogger("run.jsonl") as logger:
        explicit(logger, 0, 0)
        dcp.save({"logger": logger}, checkpoint_id="checkpoint")
        explicit(logger, 1, -1)
    with AsyncLogger("run.jsonl") as logger:
        dcp.load({"logger": logger}, checkpoint_id="checkpoint")
        assert logger.total("tokens") == 10
    assert read_jsonl("run.jsonl")["loss"] == [(0, 0)]


def test_it_fits_accelerate():
    accelerate = pytest.importorskip("accelerate")
    for job in range(2):
        accelerator = accelerate.Accelerator(cpu=True)
        with AsyncLogger("run.jsonl") as logger:
            accelerator.register_for_checkpointing(logger)
            if job:
                accelerator.load_state("checkpoint")
            explicit(logger, job, job)
            accelerator.save_state("checkpoint")
    assert read_jsonl("run.jsonl")["tokens"] == [(0, 10), (1, 20)]


@pytest.mark.parametrize("path", ["run.jsonl", "run"])
@pytest.mark.parametrize("options", [{}, {"resume_step": 0}])
@pytest.mark.parametrize("steps", [[], [5]])
def test_a_forgotten_resume_warns_and_hides_nothing(path, options, steps):
    with AsyncLogger(path) as logger:
        logger.log(1, 3)
    with pytest.warns(AsyncLogWarning, match="already holds a run") as caught:  # noqa: SIM117
        with AsyncLogger(path, **options) as logger:
            for step in steps:
                logger.log(1, step)
                assert logger.flush() and caught
    assert len(caught) == 1 and curves(path)["loss"] == [(step, 1) for step in [3, *steps]]


def test_a_counter_that_resumes_without_its_total_warns(memory):
    with AsyncLogger(memory, resume_step=3, totals={"tokens": 30}) as logger:
        logger.count("tokens", 10)
        with pytest.warns(AsyncLogWarning, match="the total of 'rows' starts from 0 again"):
            logger.count("rows", 1)


@pytest.fixture
def short_grace(monkeypatch):
    monkeypatch.setattr(total_buffer, "_GRACE_S", 0.05)


def test_all_ranks_get_one_state_and_go_back_to_it(memory):
    with loggers_in_one_process(3, memory) as (loggers, on_all):
        on_all(lambda logger: explicit(logger, 0, 0))
        loggers[1].count("rows", 7, step=0)
        loggers[0].text("sample", "of the first rank alone", 1)
        states = on_all(AsyncLogger.state_dict)
        assert states[0] == states[1] == states[2]
        assert dict(states[0]["totals"]) == {"tokens": 30, "rows": 7}
        on_all(lambda logger: [explicit(logger, step, -1) for step in range(1, 5)])
        on_all(lambda logger: logger.load_state_dict(states[0]))
        on_all(lambda logger: [explicit(logger, step, step) for step in range(1, 3)])
        assert on_all(lambda logger: logger.total("tokens")) == [90] * 3
        assert on_all(AsyncLogger.flush) == [True] * 3
    assert memory.history["loss"] == [(0, 0), (1, 1), (2, 2)]
    assert memory.history["tokens"] == [(0, 30), (1, 60), (2, 90)]
    assert len(memory.media["sample"]) == 1


def test_the_ranks_agree_while_the_first_waits_for_a_slow_sink():
    other_is_done = threading.Event()

    def ask(logger):
        state = logger.state_dict()
        other_is_done.set()
        return state["resume_step"]

    with loggers_in_one_process(2, lambda *_: other_is_done.wait()) as (loggers, on_all):
        on_all(lambda logger: logger.log(0, 0))
        loggers[0].text("sample", "of the first rank alone", 1)
        assert on_all(ask) == [2, 2]


def test_the_first_rank_alone_gets_the_totals_up_to_its_step(short_grace):
    with loggers_in_one_process(2, Memory()) as ((first, second), _):
        for logger, steps in [(second, 5), (first, 3)]:
            for step in range(steps):
                explicit(logger, step, 0)
        state = first.state_dict()
        assert state["resume_step"] == 3 and dict(state["totals"]) == {"tokens": 60}
        for step in range(3, 5):
            explicit(first, step, 0)


def test_the_first_rank_gives_no_state_after_a_nan_on_another(short_grace):
    with loggers_in_one_process(2, Jsonl("run.jsonl"), on_nonfinite="raise") as (loggers, _):
        loggers[0].log(1.0, 0)
        loggers[1].log(math.nan, 0)
        with pytest.raises(NonFiniteError, match="on rank 1"):
            loggers[1].flush()
        with pytest.raises(NonFiniteError, match="'loss' is nan at step 0 on another rank"):
            loggers[0].state_dict()


def test_real_ranks_resume_through_torch_distributed_checkpoint():
    reports = torchrun(
        2,
        """
        import torch.distributed.checkpoint as dcp
        for steps in (range(5), range(2, 4)):
            with AsyncLogger("run.jsonl", distributed=True) as logger:
                if steps[0]:
                    dcp.load({"logger": logger}, checkpoint_id="checkpoint")
                for step in steps:
                    logger.log(steps[0], step)
                    logger.count("tokens", 1 + rank)
                    if step == 1:
                        dcp.save({"logger": logger}, checkpoint_id="checkpoint")
                total = logger.total("tokens")
            dist.barrier()
        report(total=total)
        """,
    )
    assert reports == {rank: {"warned": [], "total": 12} for rank in range(2)}
    assert read_jsonl("run.jsonl")["loss"] == [(0, 0), (1, 0), (2, 2), (3, 2)]
