"""Running a script on several ranks under the real torchrun, on loopback."""

import json
import textwrap
from pathlib import Path

from support.waiting import run_python, write_script

PRELUDE = """
import json, os, signal, sys, time, warnings
import torch, torch.distributed as dist
from asynclog import AsyncLogError, AsyncLogger, AsyncLogWarning, read_jsonl
from support.clock import JobClock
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
