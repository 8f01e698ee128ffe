"""Running a script on several ranks under the real torchrun, on loopback, or ranks as threads."""

import json
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from torch.distributed import HashStore

from asynclog import AsyncLogger
from asynclog.distributed import Job
from support.clock import JobClock
from support.waiting import DEADLINE_S, run_python, write_script

PRELUDE = """
import json, os, signal, sys, time, warnings
import torch, torch.distributed as dist
from asynclog import AsyncLogError, AsyncLogger, AsyncLogWarning, read_jsonl
from support.waiting import eventually

warned = []
warnings.showwarning = lambda message, *_: warned.append(str(message))
warnings.filterwarnings("always", category=AsyncLogWarning)
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

def report(**results):
    with open(f"rank-{rank}.json", "w") as file:
        json.dump({"warned": [w for w in warned if w.startswith("asynclog")], **results}, file)
"""


def torchrun(ranks, source, *options, backend="gloo", status=0):
    """What each rank passed to `report`, by rank."""
    start = f"dist.init_process_group({backend!r})\n" if backend else ""
    script = write_script(PRELUDE + start + textwrap.dedent(source))
    launch = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *LOOPBACK, *options]
    run_python(*launch, script, status=status)
    return {int(path.stem[5:]): json.loads(path.read_text()) for path in Path().glob("rank-*.json")}


LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


@contextmanager
def loggers_in_one_process(world, *targets, global_ranks=None, **options):
    """A logger for each rank, and a function that has all of them do a thing at once."""
    store, timeout = HashStore(), options.pop("rank_timeout", DEADLINE_S)
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(world) as pool:
        JobClock.shorten_pauses(patch.setattr)
        loggers = []
        for index in range(world):
            job = Job(store, "job", index, global_ranks or range(world), timeout, DEADLINE_S)
            patch.setattr("asynclog.logger.find_job", lambda *_, job=job: job)
            loggers.append(AsyncLogger(*targets, **options))
        try:
            yield loggers, lambda function, each=loggers: list(pool.map(function, each))
        finally:
            list(pool.map(AsyncLogger.close, loggers))
