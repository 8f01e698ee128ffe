"""A seeded simulation of the ranks' real protocol code, on one thread and a clock of its own.

`schedule` draws what each rank does and suffers, `job` plays that out over the fake `store`, and
`checks` compares what was written and reported with what was logged.
"""

from collections import Counter

from rank_simulation.checks import check
from rank_simulation.job import SimulatedJob
from rank_simulation.schedule import draw_schedule


def simulate(seed: int) -> Counter:
    """Totals of what happened in this schedule. An AssertionError if the invariant broke."""
    job = SimulatedJob(draw_schedule(seed))
    job.run()
    return check(job)
