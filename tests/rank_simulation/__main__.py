"""Run many schedules, and print how often each kind of problem occurred."""

import argparse
import os
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tqdm import tqdm

from rank_simulation import simulate


def attempt(seed):
    began = time.process_time()
    try:
        totals, failure = simulate(seed), None
    except Exception:
        totals, failure = Counter(), f"seed {seed}: {traceback.format_exc(limit=-1)}"
    return totals, failure, time.process_time() - began


def main():
    parser = argparse.ArgumentParser("simulate-ranks", description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    if min(options.count, options.jobs) < 1:
        parser.error("--count and --jobs must be at least 1")
    seeds = range(options.first_seed, options.first_seed + options.count)
    totals, failures, cpu_s = Counter(), 0, 0.0
    with ProcessPoolExecutor(options.jobs) as pool:
        outcomes = pool.map(attempt, seeds, chunksize=10)
        for its_totals, failure, its_cpu_s in tqdm(outcomes, total=len(seeds), disable=None):
            totals.update(its_totals)
            cpu_s += its_cpu_s
            if failure:
                failures += 1
                tqdm.write(failure)
    for what, count in sorted(totals.items()):
        print(f"{count:>12,}  {what}")
    print(
        f"{len(seeds) - failures:,} of {len(seeds):,} schedules hold, "
        f"at {cpu_s / len(seeds) * 1e3:.0f} ms of CPU each"
    )
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
