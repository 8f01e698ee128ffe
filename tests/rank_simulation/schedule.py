"""A schedule says what each rank's script does and when, and what happens to its process."""

import random
from dataclasses import dataclass, field
from typing import NamedTuple

RANK_TIMEOUT_S = 12.0
SUMMARY_TIMEOUT_S = 20.0
RULES = {"loss": "mean", "rows": "sum", "low": "min", "high": "max", "state": "last"}
MEDIA = "picture"  # the first rank has this name for images


class Log(NamedTuple):
    name: str
    step: int
    value: int
    weight: int


class EndEpoch(NamedTuple):
    epoch: int
    step: int | None  # None if an exception ends it
    value: int
    weight: int


class Flush(NamedTuple):
    pass


class Close(NamedTuple):
    failed: bool


@dataclass
class RankPlan:
    script: list = field(default_factory=list)  # of (the earliest time, an action)
    starts_at: float = 0.0
    dies_at: float | None = None
    frozen: tuple[float, float] | None = None  # the whole process, from and until


@dataclass
class Schedule:
    random: random.Random  # goes on to draw the delays
    plans: list[RankPlan]
    limits: dict[str, int]  # small ones, so that small jobs meet them
    job_freezes: list[tuple[float, float]]  # all processes at once: when, and for how long
    first_rank_hosts_store: bool


def draw_schedule(seed):
    rng = random.Random(seed)
    world = rng.randint(*rng.choices([(2, 4), (5, 8), (9, 20), (21, 64)], [45, 42, 10, 3])[0])
    group = rng.choice([2, 3, 4]) if world <= 16 else rng.choice([2, 16])
    limits = {"_SMALLEST_GROUP": group}
    for limit, value in [
        ("_MAX_MESSAGE_ENTRIES", 24),
        ("_MAX_MERGED_BYTES", 4_000),
        ("_MAX_QUEUED_ENTRIES", 30),
    ]:
        if rng.random() < 0.07:
            limits[limit] = value
    plans = [RankPlan() for _ in range(world)]
    duration = _write_scripts(rng, plans)

    def victim():
        """Favour the first rank and a leader, whose problems affect the others."""
        return plans[rng.choice([0, group % world, *(rng.randrange(world) for _ in range(4))])]

    for _ in _sometimes(rng, 0.25):
        _pause_loop(victim().script, rng.uniform(0, duration), _pause_s(rng), rng.random() < 0.5)
    for _ in _sometimes(rng, 0.25):
        since = rng.uniform(0, duration + 1)
        victim().frozen = since, since + _pause_s(rng)
    for _ in _sometimes(rng, 0.2):
        victim().dies_at = max(rng.uniform(-0.5, duration + 2), 0)
    for _ in _sometimes(rng, 0.1):
        victim().starts_at = _pause_s(rng)
    for _ in _sometimes(rng, 0.25):  # it has fewer steps, or fails
        script = victim().script
        cut = rng.randrange(len(script))
        script[cut:] = [(script[cut][0], Close(failed=rng.random() < 0.3))]
    freezes = [(rng.uniform(0, duration + 1), 100.0)] if rng.random() < 0.2 else []
    return Schedule(rng, plans, limits, freezes, rng.random() < 0.5)


def _write_scripts(rng, plans):
    """Write scripts that run in lock step, give or take a moment. Return their duration."""
    everyone = range(len(plans))
    lags = [rng.uniform(0, 0.8) * (rng.random() < 0.3) for _ in plans]
    now = 0.0

    def do(ranks, action):
        for rank in ranks:
            plans[rank].script.append((now + lags[rank], action()))

    def log(ranks, name, step):
        do(ranks, lambda: Log(name, step, rng.randint(-99, 99), rng.randint(1, 4)))

    def some():
        return rng.choice([everyone, [0], rng.sample(everyone, rng.randint(1, len(plans)))])

    def when(chance):
        return rng.sample(range(steps), rng.randint(1, 3)) if rng.random() < chance else []

    steps, step_s = rng.randint(4, 12), rng.choice([0.02, 0.2, 0.6])
    names, micro_batches = rng.sample(sorted(RULES), rng.randint(1, 2)), rng.randint(1, 2)
    pauses, flushes, epochs, media = when(0.3)[:2], when(0.35), when(0.4), when(0.04)
    late_from, own_axis = rng.choice([1, 2, steps, steps, steps]), when(0.08)
    evaluators, few, take_turns = some(), some(), rng.random() < 0.2
    for step in range(steps):
        if step in pauses or rng.random() < 0.2:
            log(rng.choice([[0], few]), "lr", step)
        if step in pauses:
            if rng.random() < 0.3:
                evaluators = some()
            now += RANK_TIMEOUT_S + rng.uniform(-1, 3)
        for _ in range(micro_batches):
            for name in names:
                log(everyone, name, step)
            now += step_s / micro_batches
        if step >= late_from:
            log(some() if take_turns else evaluators, "evaluation", step - late_from)
        if step in own_axis:
            log(few, "samples", 1000 * (step + 1))
        if step in media:
            log(everyone[1:], MEDIA, step)
        if step in epochs:
            do(
                everyone if rng.random() < 0.85 else some(),
                lambda step=step: EndEpoch(
                    step, step if rng.random() < 0.99 else None, rng.randint(-99, 99), 2
                ),
            )
        if step in flushes:
            do(some(), Flush)
    do(everyone, lambda: Close(failed=False))
    return now


def _pause_loop(script, since, pause_s, catches_up):
    for index, (at, action) in enumerate(script):
        if at >= since:
            script[index] = max(at, since + pause_s) if catches_up else at + pause_s, action


def _pause_s(rng):
    return rng.uniform(0.5, 1.6 * RANK_TIMEOUT_S)


def _sometimes(rng, chance):
    return range(rng.randint(1, 2) if rng.random() < chance else 0)
