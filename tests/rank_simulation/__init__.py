"""This package runs the ranks' real code through seeded schedules, on one thread and a fake clock.

`schedule` draws each rank's calls, freezes and death, `job` runs them over the fake `store`, and
`checks` compares what was written and reported with what was logged.
"""

from collections import Counter

from rank_simulation.checks import check
from rank_simulation.job import SimulatedJob
from rank_simulation.schedule import draw_schedule


def simulate(seed: int) -> Counter:
    """Return counts of what happened in this schedule. Raise AssertionError if a check fails."""
    job = SimulatedJob(draw_schedule(seed))
    job.run()
    return check(job)
