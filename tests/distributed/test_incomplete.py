"""These fixed schedules check which ranks are named, and which points are counted."""

import random
from types import SimpleNamespace

import pytest
from rank_simulation.checks import named_ranks
from rank_simulation.job import SUMMARY, SimulatedJob
from rank_simulation.schedule import RANK_TIMEOUT_S, Close, EndEpoch, Flush, Log, RankPlan, Schedule

from asynclog.distributed import Job, waiting
from asynclog.distributed.waiting import RankTable, Reason

LONG_S = 2 * RANK_TIMEOUT_S


def logs(name, steps, at=0.0, step_s=0.1):
    return [(at + index * step_s, Log(name, step, 1, 1)) for index, step in enumerate(steps)]


def epochs(numbers, value, at=0.0):
    return [(at, EndEpoch(epoch, 10 * epoch, value, 1)) for epoch in numbers]


def plan(*script, failed=False, **problems):
    return RankPlan([*script, (script[-1][0] if script else 0, Close(failed))], **problems)


def play(*plans, **limits):
    job = SimulatedJob(Schedule(random.Random(0), list(plans), limits, [], False))
    job.run()
    first = job.processes[0]
    return SimpleNamespace(
        rows={
            step: sum(part.value for part in parts)
            for (name, step), parts in job.points.items()
            if name == "rows"
        },
        summaries={
            epoch: part.value for (name, epoch), (part, *_) in job.points.items() if name == SUMMARY
        },
        incomplete=first.ranks.incomplete // 2,  # each point has a tracer
        warned=[message for _, message in first.warnings],
        closed=[each.closed and each.closed.result for each in job.processes],
        flushes=first.flushes,
    )


def assert_complete(job, rows):
    assert job.rows == rows
    assert (job.incomplete, job.warned) == (0, []) and all(job.closed)


def test_a_pause_of_all_ranks_after_a_value_of_one_costs_nothing():
    rows = logs("rows", range(30), LONG_S)
    job = play(plan(*logs("lr", [0]), *rows), plan(*logs("rows", range(30), LONG_S + 1.5)))
    assert_complete(job, dict.fromkeys(range(30), 2))


def test_a_rank_with_fewer_steps_may_idle_before_it_closes():
    last = LONG_S, Flush()
    job = play(plan(*logs("rows", range(4)), last), plan(*logs("rows", range(2)), last))
    assert_complete(job, {0: 2, 1: 2, 2: 1, 3: 1})


def test_an_epoch_that_only_the_first_rank_runs_lacks_nobody():
    assert_complete(
        play(plan((0, EndEpoch(0, 0, 1, 1)), (LONG_S, Flush())), plan((LONG_S, Flush()))), {}
    )


def test_a_late_rank_can_correct_only_the_last_summary():
    late = epochs(range(2), 3, RANK_TIMEOUT_S + 2)
    job = play(plan(*epochs(range(2), 1), (LONG_S, Flush())), plan(*late))
    assert (job.summaries, job.incomplete, job.closed[0]) == ({0: 1, 1: 2}, 1, False)
    assert [message[:14] for message in job.warned] == ["rank 1 did not"]


@pytest.mark.parametrize("first_at, second_at", [(0, 0), (0, 3), (3, 0)])
def test_a_summary_that_lacks_a_rank_keeps_its_place(first_at, second_at):
    last = LONG_S, Flush()
    failing = [(second_at, EndEpoch(1, None, 3, 1)), *epochs([2, 3], 3, second_at)]
    job = play(plan(*epochs([1, 2, 3], 1, first_at), last), plan(*failing, last))
    assert list(job.summaries.items()) == [(1, 1), (2, 2), (3, 2)]
    assert (job.incomplete, job.closed[0]) == (1, False)
    assert [message[:20] for message in job.warned] == ["rank 1 left an epoch"]


def test_a_summary_that_comes_after_a_later_one_was_written_is_reported():
    last = 2 * LONG_S, Flush()
    failing = [(0, EndEpoch(1, None, 1, 1)), *epochs([2], 1)]
    job = play(plan(*failing, last), plan(*epochs([1, 2], 3, RANK_TIMEOUT_S + 2), last))
    assert (job.summaries, job.incomplete, job.closed) == ({2: 2}, 1, [False, False])
    assert [message[:14] for message in job.warned] == ["rank 1 did not"]


def test_a_flush_waits_only_once_for_a_rank_that_never_logs():
    script = [*logs("rows", [0]), (0, Flush()), *logs("rows", [1, 2]), (0, Flush())]
    job = play(plan(*script), plan((LONG_S, Flush())))
    assert_complete(job, {0: 1, 1: 1, 2: 1})
    assert [each.result for each in job.flushes] == [True, True]
    assert job.flushes[1].until - job.flushes[1].since < 3


def test_a_flush_is_false_while_a_stalled_rank_owes_its_usual_value():
    first = plan(*logs("rows", range(3), step_s=3), (7, Flush()))
    job = play(first, plan(*logs("rows", [0]), *logs("rows", [1, 2], LONG_S)))
    assert [each.result for each in job.flushes] == [False]
    assert (job.rows, job.incomplete) == ({0: 2, 1: 1, 2: 2}, 1)  # the last point was corrected


def test_a_late_rank_and_then_a_dead_one_are_each_named():
    steady = logs("rows", range(40), step_s=1)
    late = [(max(at, 16.5), action) for at, action in steady]
    job = play(plan(*steady), plan(*late), plan(*steady, dies_at=30.9))
    assert [message[:14] for message in job.warned] == ["rank 1 did not", "rank 2 did not"]
    assert job.rows[0] == job.rows[39] == 2 and job.rows[20] == 3
    assert 0 <= job.incomplete - sum(rows < 3 for rows in job.rows.values()) <= 1
    assert job.closed == [False, False, None]


def test_late_ranks_whose_values_a_leader_has_merged_are_all_named():
    on_time = [plan(*logs("rows", range(3)), (2 * LONG_S, Flush())) for _ in range(4)]
    late = [
        plan(*logs("rows", range(3), LONG_S, step_s=0), (2 * LONG_S, Flush())) for _ in range(4)
    ]
    job = play(*on_time, *late, _SMALLEST_GROUP=4)
    assert (job.rows, job.incomplete) == ({0: 4, 1: 4, 2: 8}, 2)
    assert job.closed == [False, True, True, True, False, False, False, False]
    assert named_ranks(job.warned) == {4, 5, 6, 7}


def test_a_rank_that_dies_before_it_ever_reports_is_named():
    job = play(plan(*logs("rows", range(3))), plan(dies_at=0, starts_at=1))
    assert (job.incomplete, job.closed[0]) == (3, False)
    assert [message[:7] for message in job.warned] == ["rank 1 "]


@pytest.mark.parametrize("steps", [2, 4])
def test_a_rank_that_fails_is_missing_from_the_later_steps_only(steps):
    job = play(plan(*logs("rows", range(4))), plan(*logs("rows", range(steps)), failed=True))
    assert (job.incomplete, job.closed[0]) == (4 - steps, steps == 4)
    assert (
        len(job.warned) == sum("rank 1 ended in a failure" in m for m in job.warned) == (steps < 4)
    )


def test_values_that_a_rank_drops_are_counted_by_the_first():
    rows = logs("rows", range(10), step_s=1)
    job = play(plan(*rows, frozen=(0, 8)), plan(*rows), _MAX_QUEUED_ENTRIES=10)
    assert job.incomplete == sum(count < 2 for count in job.rows.values()) > 0
    assert job.closed == [False, False]
    assert [message[:32] for message in job.warned] == ["rank 1 could not pass values on,"]


def test_ranks_may_evaluate_checkpoints_out_of_order():
    ahead, last = logs("loss", [1000]), (4 * LONG_S, Flush())
    quick, slow = logs("rows", [200], 1), logs("rows", [100], LONG_S)
    job = play(plan(*ahead, last), plan(*ahead, *quick, last), plan(*ahead, *slow, last))
    assert_complete(job, {200: 1, 100: 1})


@pytest.mark.parametrize("step_s", [0.01, 0.3, 2])
def test_a_name_may_go_back_on_all_ranks_together(step_s):
    steps = [0, 1, 2, 3, 3] * 3 + [4, 4, 5]
    job = play(*(plan(*logs("rows", steps, lag, step_s)) for lag in (0, 1, 5)))
    assert_complete(job, {0: 3, 1: 3, 2: 3, 3: 6, 4: 6, 5: 3})


def test_a_name_that_goes_back_on_one_rank_is_complete_at_its_later_steps():
    before, after = logs("rows", range(5)), logs("rows", range(5, 10), 5, step_s=1)
    job = play(plan(*before, *logs("rows", [1], 4), *after), plan(*before, *after))
    assert (job.rows, job.incomplete) == ({**dict.fromkeys(range(10), 2), 1: 1}, 1)
    assert ["'rows' went back" in message for message in job.warned] == [True]


def test_a_name_that_goes_back_with_a_rank_late_is_reported():
    before, last = logs("rows", range(5), step_s=2), (2 * LONG_S, Flush())
    on_time, late = logs("rows", range(5), 10), logs("rows", range(5), 10 + LONG_S)
    job = play(plan(*before, *on_time, last), plan(*before, *late, last))
    assert job.incomplete >= sum(rows < 2 for rows in job.rows.values()) > 0
    assert not job.closed[0] and job.warned


def test_the_count_goes_on_past_the_points_that_are_remembered(monkeypatch):
    monkeypatch.setattr(waiting, "_REMEMBERED", 16)
    job = play(plan(*logs("rows", range(100), step_s=0.5)), plan(dies_at=0, starts_at=1))
    assert job.incomplete == 100


def test_a_thousand_ranks_that_go_missing_one_by_one_get_a_few_warnings():
    warned = []
    diagnostics = SimpleNamespace(fail_once=lambda key, message: warned.append(message))
    table = RankTable(Job(None, "", 0, range(1001), 20, 300), diagnostics)
    for rank in range(1, 1001):
        table.refresh(now=rank / 8, connected=True)
        if rank == 1000:
            table.stop_waiting()
        table.note_missing(1 << rank | 2, Reason.LATE)
        table.warn()
    assert [message.partition(" did")[0] for message in warned] == [
        *(f"rank {rank}" for rank in range(1, 6)),
        "ranks 6 to 485",
        "ranks 486 to 965",
        "ranks 966 to 1000",
    ]
