"""When a point goes out: promptly and corrected, or once and final."""

from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed import HashStore

from asynclog import AsyncLogger, sinks
from asynclog.core.batch import Batch, batch_of
from asynclog.core.entries import ENTRY, NO_ENTRIES, join
from asynclog.core.media import Media, Text
from asynclog.core.metrics import total_of
from asynclog.core.names import Names
from asynclog.core.state import CloseReason
from asynclog.core.tasks import Barrier
from asynclog.distributed.job import Job
from asynclog.engine.pipeline import Options, Pipeline
from asynclog.limits import RANK_TIMEOUT_S
from asynclog.points.dispatcher import Dispatcher
from asynclog.runtime.diagnostics import Diagnostics
from asynclog.sinks import Memory
from asynclog.sinks.binding import Binding
from support import wandb
from support.clock import JobClock
from support.destinations import as_curves


class Received:
    """In place of a sink's worker. `items` has every point and media in order, with any repeats."""

    def __init__(self, takes_corrections, steps_only_rise=False):
        members = {"takes_corrections": takes_corrections, "_steps_only_rise": steps_only_rise}
        self.binding = Binding(type("Sink", (Memory,), members | {"_keeps_steps": False})(), None)
        self.batches = []
        self.items = []
        self.totals = {}  # of each name's last point

    def put(self, items):
        for item in items:
            if isinstance(item, Batch):
                self.batches.append(item)
                names = [item.names[name] for name in item.ids]
                self.items += zip(names, item.steps.tolist(), item.values.tolist(), strict=True)
                if item.totals is not None:
                    self.totals.update(zip(names, item.totals.tolist(), strict=True))
            else:
                self.items.append((item.name, item.step, None))

    @property
    def curves(self):
        return as_curves(self.items)

    @property
    def corrected(self):
        return {name: list(dict(points).items()) for name, points in self.curves.items()}


class Loop:
    """Calls and the worker's ticks, on a clock of the test's own. Names with "sum" are summed."""

    def __init__(self, every=1, axis=None, steps_only_rise=False):
        self.file, self.server = Received(True), Received(False, steps_only_rise)
        self.names = Names({"*sum*": "sum"})
        self.now, self.position = 0.0, 0
        self.entries, self.extras = [], []
        self.dispatcher = Dispatcher(
            [self.file, self.server], every, self.names, Diagnostics(False), lambda: self.now, axis
        )

    def entry(self, name, step, value):
        entry = np.zeros(1, ENTRY)
        entry["name"], entry["step"], entry["value"] = self.names.ids([name]), step, value
        entry["weight"], entry["rest"], entry["order"] = 1, np.nan, self.position
        self.position += 1
        return entry

    def log(self, name, step, value=1, then=None):
        self.entries.append(self.entry(name, step, value))
        if then is not None:
            self.wait(then)

    def count(self, counter, step, total):
        self.log(counter, step, total)
        self.entries[-1]["name"] = self.names.register([total_of(counter)])

    def media(self, step):
        self.extras.append((self.position, Media("note", step, 0, Text(""), 0)))
        self.position += 1

    def tick(self, *barriers, own=None, watched=()):
        entries, extras, self.entries, self.extras = self.entries, self.extras, [], []
        self.dispatcher.push(join(entries), extras, watched, barriers, own)

    def wait(self, seconds):
        """As the worker, which sleeps unless something is held for a time."""
        self.tick()
        for _ in range(seconds):
            self.now += 1
            if self.dispatcher.is_holding:
                self.tick()

    def hurry(self):
        self.tick(Barrier(ends_windows=False))

    def flush(self):
        self.tick(Barrier())


@pytest.mark.parametrize("calls_per_tick", range(1, 8))
def test_a_steady_loop_has_only_its_newest_step_held(calls_per_tick):
    loop = Loop()
    logged = [(name, step, 1) for step in range(12) for name in ("sum", "loss")]
    for count, call in enumerate(logged, 1):
        loop.log(*call)
        if count % calls_per_tick == 0:
            loop.tick()
            assert loop.file.items == logged[: 2 * call[1]]
            # The step before is final once both names have moved on.
            assert loop.server.items == logged[: 2 * max(count // 2 - 1, 0)]
    loop.log("sum", 11, 1)
    loop.flush()
    assert loop.file.items == loop.server.items == [*logged[:-2], logged[-1], ("sum", 11, 2)]


@pytest.mark.parametrize("seconds", [0, 1, 29])
@pytest.mark.parametrize("hurried", [False, True])
def test_slow_micro_batches_make_one_point(seconds, hurried):
    loop = Loop()
    for step in range(5):
        for batch in range(8):
            loop.log("sum", step, 100)
            loop.log("mean", step, batch, then=seconds)
            if hurried:
                loop.hurry()
            assert len(loop.server.items) == 2 * step
    loop.flush()
    expected = {"sum": [(s, 800) for s in range(5)], "mean": [(s, 3.5) for s in range(5)]}
    assert loop.server.curves == loop.file.corrected == expected
    assert (len(loop.file.items) > 10) == (seconds > 0 or hurried)


def test_a_slow_window_makes_one_point_for_each_name():
    loop = Loop(every=2)
    for step in range(4):
        for _ in range(3):
            loop.log("sum", step, then=5)
        loop.log("last of the step", step, step, then=5)
    loop.flush()
    expected = {"sum": [(1, 6), (3, 6)], "last of the step": [(1, 0.5), (3, 2.5)]}
    assert loop.server.curves == loop.file.corrected == expected


def test_a_window_that_a_late_step_closes_cuts_no_step_short():
    loop = Loop(every=2)
    for name, step in [("sum", 6), ("sum", 7), ("val", 1), ("sum", 7), ("sum", 8)]:
        loop.log(name, step, then=5)
    assert loop.server.curves["sum"] == [(7, 3)]


def test_results_that_no_window_reduces_stay_apart():
    loop = Loop(every=10)
    loop.names.keep_out_of_windows(["val"])
    for step in range(3):
        loop.log("val", step, step, then=0)
    assert loop.server.items == [("val", 0, 0), ("val", 1, 1)]


@pytest.mark.parametrize("calls_per_tick", [1, 3])
def test_a_rare_name_is_final_once_the_loop_has_logged_two_later_steps(calls_per_tick):
    loop = Loop()
    loop.log("val", 10)
    for step in (10, 20, 20, 30):
        assert "val" not in loop.server.curves
        loop.log("loss", step, then=5 if calls_per_tick == 1 else None)
    loop.tick()
    assert loop.server.items == [("val", 10, 1), ("loss", 10, 1), ("loss", 20, 1)]


def test_a_name_with_one_value_at_each_step_so_far_may_still_get_two():
    loop = Loop()
    for step in (0, 1, 2, 3, 4, 4):
        loop.log("loss", step, then=5)
    assert loop.server.curves["loss"] == [(step, 1) for step in range(4)]


def test_an_evaluation_that_has_been_late_may_begin_while_the_loop_saves_a_checkpoint():
    loop = Loop()
    for name, step in [("loss", 0), ("loss", 1), ("sum", 0), ("loss", 10), ("sum", 10)]:
        loop.log(name, step, then=1)
    for name, step in [("loss", 11), ("loss", 12), ("loss", 13), ("sum", 10)]:
        loop.log(name, step, then=1)
    loop.flush()
    assert loop.server.curves["sum"] == [(0, 1), (10, 2)]


def test_a_name_that_counts_micro_batches_cuts_no_step_short():
    loop = Loop()
    for batch in range(12):
        loop.log("sum", batch // 4)
        loop.log("of the batch", batch, then=5)
    loop.flush()
    assert loop.server.curves["sum"] == [(0, 4), (1, 4), (2, 4)]


@given(st.lists(st.tuples(st.sampled_from(["sum a", "sum b"]), st.integers(0, 3), st.booleans())))
def test_steps_in_any_order_lose_no_point(program):
    loop = Loop()
    for name, step, has_tick in program:
        loop.log(name, step, then=0 if has_tick else None)
    loop.flush()
    for name, points in loop.file.curves.items():
        assert last_of_each_run(loop.server.curves[name]) == last_of_each_run(points)


def last_of_each_run(points):
    return [list(run)[-1] for _, run in groupby(points, lambda point: point[0])]


def test_sinks_with_equal_options_share_their_batches():
    files, servers = [Received(True), Received(True)], [Received(False), Received(False, True)]
    loop = Loop()
    loop.dispatcher = Dispatcher(files + servers, 1, loop.names, Diagnostics(False), lambda: 0)
    loop.log("loss", 0)
    loop.flush()
    for first, second in (files, servers):
        assert first.batches[0] is second.batches[0]


def test_a_point_that_is_wanted_goes_although_nothing_new_has_come():
    loop = Loop()
    loop.log("sum", 0)
    loop.log("other sum", 0, then=5)
    loop.tick(Barrier(ends_windows=False, wanted=loop.names.ids(["sum"])))
    assert loop.server.items == [("sum", 0, 1)]


@pytest.mark.parametrize("every", [1, 5])
@pytest.mark.parametrize("axis", [None, "tokens"])
@pytest.mark.parametrize("step", [7, 8], ids=["at the last step", "after it"])
@pytest.mark.parametrize("name", ["test/acc", "test/sum"])
def test_nothing_is_held_for_more_than_30_s_of_quiet(name, step, axis, every):
    loop = Loop(every, axis)
    for each in range(8):
        loop.log("loss", each)
        loop.count("tokens", each, 10 * (each + 1))
    loop.log(name, step, 0.5, then=29)
    assert name not in loop.server.curves
    loop.wait(1)
    assert loop.server.curves == loop.file.curves and loop.server.curves[name] == [(step, 0.5)]
    assert loop.server.totals.get(name) == (axis and 80)
    assert not loop.dispatcher.is_holding


def test_a_name_that_is_quiet_goes_while_others_go_on():
    loop = Loop()
    loop.log("sum", 0)
    for _ in range(30):
        loop.log("val", 0, then=1)
    assert loop.server.items == [("sum", 0, 1)]


def test_a_value_after_30_s_of_quiet_makes_a_second_point_with_all():
    loop = Loop()
    for _ in range(2):
        loop.log("sum", 0, then=35)
    assert loop.server.items == [("sum", 0, 1), ("sum", 0, 2)]


def test_a_pause_splits_its_window_and_moves_no_other():
    loop = Loop(every=4)
    for step in range(12):
        loop.log("sum", step, then=35 if step == 5 else 1)
    loop.flush()
    assert loop.server.curves == loop.file.curves == {"sum": [(3, 4), (5, 2), (7, 2), (11, 4)]}


@given(st.lists(st.tuples(st.integers(0, 1), st.sampled_from([0, 35]))), st.integers(1, 4))
def test_pauses_neither_lose_a_value_nor_count_it_twice(program, every):
    loop, step = Loop(every), 0
    for move, pause in program:
        loop.log("sum", step := step + move, then=pause)
    loop.flush()
    assert sum(x for _, x in loop.file.corrected.get("sum", ())) == len(program)
    assert loop.server.corrected == loop.file.corrected


def test_a_validation_on_its_own_steps_is_final_at_its_next_step_or_after_30_s():
    loop = Loop()
    for epoch in range(3):
        loop.log("loss", 100 * epoch + 99)
        for batch in range(4):
            loop.log("val", epoch, batch, then=5)
            loop.media(100 * epoch + 99)
        assert len(loop.server.curves.get("val", [])) == epoch
    for step in range(300, 326):
        assert len(loop.server.curves["val"]) == 2 or step == 325
        loop.log("loss", step, then=1)
    assert loop.server.curves["val"] == [(epoch, 1.5) for epoch in range(3)]


@pytest.mark.parametrize("seconds", [1, 5])
@pytest.mark.parametrize("steps_in_a_batch", [1, 4])
def test_a_validation_beside_the_training_makes_one_point(seconds, steps_in_a_batch):
    loop, steps = Loop(), iter(range(100, 200))
    loop.log("loss", next(steps))
    for epoch in range(3):
        for _ in range(4):
            loop.log("val sum", epoch)
            for _ in range(steps_in_a_batch):
                loop.log("loss", next(steps), then=seconds)
    loop.flush()
    assert loop.server.curves["val sum"] == [(0, 4), (1, 4), (2, 4)]


@pytest.mark.parametrize("seconds", [1, 5, 29])
def test_a_validation_beside_the_training_may_begin_at_the_loops_own_step(seconds):
    loop = Loop()
    for step in range(12):
        loop.log("loss", step, then=seconds)
        loop.log("val sum", step // 4 * 4)
    loop.flush()
    assert loop.server.curves["val sum"] == [(0, 4), (4, 4), (8, 4)]


def test_a_flush_in_a_step_loses_nothing():
    loop = Loop()
    loop.log("sum", 0)
    loop.flush()
    loop.log("sum", 0, then=5)
    loop.log("loss", 1)
    loop.log("loss", 2, then=0)
    assert loop.server.curves["sum"] == [(0, 1), (0, 2)]


@pytest.mark.parametrize("seconds", [None, 0, 5])
def test_points_go_before_the_media_of_a_later_step(seconds):
    loop = Loop(steps_only_rise=True)
    for step in range(3):
        loop.media(step)
        loop.log("sum", step, then=seconds)
        loop.media(step)
        loop.log("sum", step, then=seconds)
    loop.flush()
    steps = [step for _, step, _ in loop.server.items]
    assert steps == sorted(steps)
    assert loop.server.curves["sum"] == [(0, 2), (1, 2), (2, 2)]


@pytest.mark.parametrize("steps_only_rise", [False, True])
def test_media_far_ahead_neither_cut_later_points_short_nor_hold_them(steps_only_rise):
    loop = Loop(steps_only_rise=steps_only_rise)
    loop.media(1000)
    for _ in range(2):
        loop.log("sum", 0, then=5)
    loop.log("loss", 1)
    loop.log("loss", 2, then=0)
    assert loop.server.curves["sum"] == [(0, 2)]


def test_a_rare_name_goes_before_the_media_and_the_layers_of_the_next_step():
    loop = Loop(steps_only_rise=True)
    loop.log("val", 0)
    loop.log("loss", 1)
    loop.media(1)
    loop.tick(watched=[("", batch_of(loop.entry("norm", 1, 1), loop.names.table))])
    assert not loop.server.items
    loop.log("loss", 2, then=0)
    assert loop.server.items == [("val", 0, 1), ("loss", 1, 1), ("note", 1, None), ("norm", 1, 1)]


@pytest.mark.parametrize(("steps_only_rise", "seconds"), [(False, 0), (True, 30)])
def test_media_wait_only_where_steps_must_rise_and_at_most_30_s(steps_only_rise, seconds):
    loop = Loop(steps_only_rise=steps_only_rise)
    loop.media(1)
    for _ in range(seconds):
        assert not loop.server.items
        loop.log("sum", 0, then=1)
    loop.log("sum", 0, then=0)
    assert loop.server.items == [("note", 1, None)]


def test_with_ranks_media_wait_for_the_points_of_earlier_steps():
    loop = Loop(steps_only_rise=True)
    loop.log("sum", 0)
    loop.tick(own=loop.entries[0])
    loop.media(1)
    loop.tick(own=loop.entry("sum", 1, 1))
    assert loop.file.curves["note"] and not loop.server.items
    for step in range(4):  # the slowest rank's
        loop.log("sum", step)
    loop.tick(own=NO_ENTRIES)
    assert loop.server.items == [("sum", 0, 2), ("sum", 1, 1), ("note", 1, None), ("sum", 2, 1)]


def test_with_ranks_a_late_value_is_known_though_it_comes_sorted_by_step():
    loop = Loop()
    own = join([loop.entry("loss", 0, 1), loop.entry("loss", 9, 1), loop.entry("val sum", 1, 1)])
    for name, step in [("loss", 0), ("val sum", 1), ("loss", 9)]:
        loop.log(name, step)
    loop.tick(own=own)
    for name, step in [("val sum", 1), ("loss", 10), ("loss", 11)]:
        loop.now += 5
        loop.tick(own=NO_ENTRIES)
        loop.log(name, step)
        loop.tick(own=NO_ENTRIES)
    assert "val sum" not in loop.server.curves
    loop.flush()
    assert loop.server.curves["val sum"] == [(1, 2)]


calls = st.tuples(st.sampled_from(["sum a", "sum b", "mean"]), st.sampled_from([0, 0, 0, 1, 2]))
pauses = st.sampled_from([None, None, 0, 1, 5, "hurry"])


@settings(max_examples=150)
@given(st.lists(st.tuples(calls, pauses), max_size=40), st.sampled_from([1, 2, 3]))
def test_the_pace_of_a_loop_changes_no_point(program, every):
    paced, at_once, step = Loop(every), Loop(every), 0
    for (name, move), pause in program:
        step += move
        at_once.log(name, step)
        paced.log(name, step, then=None if pause == "hurry" else pause)
        if pause == "hurry":
            paced.hurry()
    paced.flush()
    at_once.flush()
    assert paced.server.curves == paced.file.corrected == at_once.file.curves


@settings(max_examples=150)
@given(st.lists(st.tuples(calls, st.sampled_from([None, None, 0, 5, 20]), st.booleans())))
def test_steps_that_only_rise_reach_a_sink_in_order(program):
    loop, step = Loop(steps_only_rise=True), 0
    for (name, move), pause, is_media in program:
        step += move
        loop.media(step) if is_media else loop.log(name, step)
        if pause is not None:
            loop.wait(pause)
    loop.wait(30)
    steps = [step for _, step, _ in loop.server.items]
    assert steps == sorted(steps) and not loop.dispatcher.is_holding
    assert loop.server.corrected == loop.file.corrected


class Server(sinks.Memory):
    """Keeps repeats, as wandb and MLflow do."""

    takes_corrections = False

    def __init__(self):
        super().__init__()
        self.points = []

    def write(self, batch):
        super().write(batch)
        self.points += [
            (name, row.step, x) for row in batch.rows() for name, x in row.values.items()
        ]


def train_slowly(logger, steps):
    """Each micro-batch reaches the sinks that take corrections before the next begins."""
    for step in steps:
        for _ in range(8):
            with logger.timer("batch"):
                logger.log(100, step, name="tokens")
            logger._pipeline._catch_up()


def test_final_points_of_values_and_timers(memory):
    with AsyncLogger(server := Server(), memory, reduce={"tokens": "sum"}) as logger:
        train_slowly(logger, range(3))
        assert memory.history["tokens"][-1] == (2, 800) != server.history["tokens"][-1]
    assert as_curves(server.points) == memory.history


@pytest.mark.parametrize("passes_on_open", [True, False])
def test_final_points_under_a_wrapper(passes_on_open):
    server = Server()
    wrapper = SimpleNamespace(write=server.write, **{"open": server.open} if passes_on_open else {})
    with AsyncLogger(wrapper, reduce={"tokens": "sum"}) as logger:
        train_slowly(logger, range(3))
    unknown_yet = [] if passes_on_open else [(0, 100)]
    assert as_curves(server.points)["tokens"] == [*unknown_yet, (0, 800), (1, 800), (2, 800)]


@pytest.mark.slow
@pytest.mark.parametrize("native", [False, True])
def test_final_points_in_wandb(run, native):
    class Wandb(sinks.Wandb):
        takes_corrections = False

    with AsyncLogger(Wandb(run, native_step=native), reduce={"tokens": "sum"}) as logger:
        for step in range(3):
            logger.text("note", "", step)
            train_slowly(logger, [step])
        assert logger.flush()
    run.finish()
    curve = wandb.curve(wandb.rows("."), "tokens", "_step" if native else "global_step")
    assert curve == [(0, 800), (1, 800), (2, 800)]


@pytest.mark.slow
def test_final_points_in_mlflow(store):
    class MLflow(sinks.MLflow):
        takes_corrections = False

    run_id = store.create_run(store.get_experiment_by_name("tests").experiment_id).info.run_id
    with AsyncLogger(MLflow(run_id), reduce={"tokens": "sum"}) as logger:
        train_slowly(logger, range(3))
    points = [(point.step, point.value) for point in store.get_metric_history(run_id, "tokens")]
    assert sorted(points) == [(0, 800), (1, 800), (2, 800)]


def test_final_points_when_a_rank_is_slower(memory, monkeypatch):
    JobClock.shorten_pauses(monkeypatch.setattr)
    store, clock, server = HashStore(), JobClock(2), Server()
    jobs = [Job(store, "job", rank, range(2), 1e4, 1e4, clock) for rank in range(2)]
    ranks = [
        Pipeline([server, memory], Options(every=1, reduce={"*": "sum"}, job=job)) for job in jobs
    ]
    for rank in ranks:
        clock.follow(rank)
    for step in range(2):
        ranks[0].recorder.record(100, step, None, 1)
        for batch in range(1, 4):
            ranks[1].recorder.record(1, step, None, 1)
            point = step, 100 + batch
            clock.run_until(lambda point=point: point in memory.history.get("loss", ()))
    with ThreadPoolExecutor() as pool:
        assert all(pool.map(lambda rank: rank.close(CloseReason.REQUESTED), ranks))
    assert server.points == [("loss", 0, 103), ("loss", 1, 103)]


@pytest.mark.parametrize("every", [1, 5])
@pytest.mark.parametrize("step", [2, 3], ids=["at the last step", "ahead of the other rank"])
def test_with_ranks_the_wait_for_the_others_counts_as_quiet(monkeypatch, step, every):
    JobClock.shorten_pauses(monkeypatch.setattr)
    store, clock, server = HashStore(), JobClock(2), Server()
    jobs = [Job(store, "job", rank, range(2), RANK_TIMEOUT_S, 1e4, clock) for rank in range(2)]
    ranks = [Pipeline([server], Options(every=every, job=job)) for job in jobs]
    for rank in ranks:
        clock.follow(rank)
        for each in range(3):
            rank.recorder.record(1, each, None, 1)
    ranks[0].recorder.record(0.5, step, "test/acc", 1)
    clock.run_until(lambda: "test/acc" in server.history or clock() > 35)
    assert ("test/acc", step, 0.5) in server.points
    with ThreadPoolExecutor() as pool:
        assert all(pool.map(lambda rank: rank.close(CloseReason.REQUESTED), ranks))
