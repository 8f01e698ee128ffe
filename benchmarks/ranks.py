"""The writing rank's cost in a large job, simulated on one machine against a real TCPStore.

The first rank is a real logger in this process. The store has a process of its own, as under
torchrun. The other ranks are simulated in a few more: each has a real connection and speaks the
real protocol, but is handed ready-made entries instead of running a logger.
"""

import multiprocessing
import resource
import statistics
import tempfile
import time
from collections import deque
from datetime import timedelta

import numpy as np
from torch.distributed import TCPStore

from asynclog.core.entries import ENTRY, WATERMARK
from asynclog.core.names import Names
from asynclog.core.state import CloseReason
from asynclog.distributed.job import Job
from asynclog.distributed.messages import FINISHED, Message, Status
from asynclog.distributed.transport import PeerTransport
from asynclog.engine.pipeline import Options, Pipeline
from asynclog.limits import ROUND_S
from asynclog.sinks import Batch, TensorBoard

NAMES = [f"metric/{index}" for index in range(32)]
STEP_S = 0.1
SIMULATORS = 4
PREFIX = "benchmark"


def _job(store: TCPStore, index: int, world: int) -> Job:
    return Job(store, PREFIX, index, range(world), rank_timeout=60, summary_timeout=60)


def _connect(port: int) -> TCPStore:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 2**14), most))
    return TCPStore("127.0.0.1", port, is_master=not port, timeout=timedelta(seconds=120))


def _host_store(pipe) -> None:
    store = _connect(0)
    pipe.send(store.port)
    while pipe.recv():
        pipe.send(time.process_time())


def _simulate(port: int, ranks: range, world: int, steps: int, pipe) -> None:
    store, names = _connect(port), Names()
    ids = names.ids(NAMES)
    transports = {rank: PeerTransport(_job(store, rank, world), names) for rank in ranks}
    outboxes = {rank: deque() for rank in ranks}
    logged = dict.fromkeys(ranks, 0)
    pipe.send("connected")
    start = pipe.recv()
    while transports:
        began = time.time()
        for rank, transport in list(transports.items()):
            reached = min(max(int((time.time() - start) / STEP_S) + 1, 0), steps)
            entries = np.zeros((reached - logged[rank], len(ids)), ENTRY)
            entries["name"], entries["rank"], entries["value"] = ids, rank, rank
            entries["step"] = np.arange(logged[rank], reached)[:, None]
            entries[WATERMARK], entries["rest"], entries["weight"] = 2 * entries["step"], np.nan, 1
            if entries.size:
                status = Status(FINISHED if reached == steps else 2 * (reached - 1))
                outboxes[rank].append(Message(entries.reshape(-1), statuses={rank: status}))
            logged[rank] = reached
            is_over = time.time() > start + steps * STEP_S + 4 * ROUND_S
            leaving = is_over and transport.delivered.watermark == FINISHED
            transport.round(outboxes[rank], leaving, [])
            if transport.has_left:
                del transports[rank]
        time.sleep(max(began + ROUND_S - time.time(), 0))


class _Arrivals:
    def __init__(self) -> None:
        self.at: dict[int, float] = {}
        self.values: list[float] = []

    def write(self, batch: Batch) -> None:
        self.at.update(dict.fromkeys(batch.steps.tolist(), time.time()))
        self.values += batch.values.tolist()


def _measure(world: int, steps: int) -> dict:
    context = multiprocessing.get_context("spawn")

    def start(target, *arguments):
        ours, theirs = context.Pipe()
        context.Process(target=target, args=(*arguments, theirs), daemon=True).start()
        return ours

    host = start(_host_store)
    port = host.recv()
    shares = [range(first, world, SIMULATORS) for first in range(1, SIMULATORS + 1)]
    simulators = [start(_simulate, port, share, world, steps) for share in shares]
    for simulator in simulators:
        simulator.recv()

    def store_cpu() -> float:
        host.send(True)
        return host.recv()

    with tempfile.TemporaryDirectory() as scratch:
        arrivals = _Arrivals()
        job = _job(_connect(port), 0, world)
        pipeline = Pipeline([TensorBoard(scratch), arrivals], Options(every=1, job=job))
        first_at = time.time() + 4 * ROUND_S  # by then, the ranks have found each other
        for simulator in simulators:
            simulator.send(first_at)
        time.sleep(first_at - time.time())
        own, stores = time.process_time(), store_cpu()
        values = dict.fromkeys(NAMES, 0.0)
        for step in range(steps):
            pipeline.recorder.record(values, step, None, 1)
            time.sleep(max(first_at + (step + 1) * STEP_S - time.time(), 0))
        own, stores = time.process_time() - own, store_cpu() - stores
        assert pipeline.close(CloseReason.REQUESTED)
    host.send(False)
    assert np.allclose(arrivals.values, [(world - 1) / 2] * steps * len(NAMES))
    delays = [arrivals.at[step] - first_at - step * STEP_S for step in range(steps - 1)]
    return {
        "ranks": f"{world:,}",
        "writing rank, % of a core": own / (steps * STEP_S) * 100,
        "store, % of a core": stores / (steps * STEP_S) * 100,
        "median delay s": statistics.median(delays),
        "longest delay s": max(delays),
    }


def run(device: str, quick: bool) -> list[dict]:
    return [_measure(world, 20 if quick else 100) for world in ((40,) if quick else (8, 64, 1024))]
