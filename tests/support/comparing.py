"""Comparing all that two runs of a script leave behind."""

import time
from contextlib import chdir
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.graph_pb2 import GraphDef

_BEGAN = time.time()


def with_and_without(script):
    """The results of `script(ours=...)`, run in the folders `ours` and `stock`."""
    for name in ("ours", "stock"):
        Path(name).mkdir()
        with chdir(name):
            result = script(ours=name == "ours")
        yield result


def everything(root, unread=()):
    """Each event file's events, by directory and suffix. The bytes of all other files, by path.

    Of those that end as one of `unread`, only the path counts.
    """
    found = {}
    for path in sorted(Path(root).rglob("*")):
        where = path.relative_to(root)
        if "tfevents" in path.name:
            events = map(_comparable, RawEventFileLoader(str(path)).Load())
            suffix = "" if path.suffix[1:].isdigit() else path.suffix
            found.setdefault(f"{where.parent}/events{suffix}", []).append(list(events))
        elif path.is_file():
            found[str(where)] = None if path.name.endswith(unread) else path.read_bytes()
    return found


def mlflow_run(store, run_id):
    run = store.get_run(run_id)
    points = {name: store.get_metric_history(run_id, name) for name in run.data.metrics}
    curves = {name: sorted({(p.step, p.value) for p in points[name]}) for name in points}
    return {"curves": curves, "parameters": run.data.params, "status": run.info.status}


def _comparable(record):
    """Without what differs between any two runs, and with sums rounded."""
    event = Event.FromString(record)
    if event.wall_time >= _BEGAN:
        event.wall_time = -1
    if event.graph_def:  # tracing numbers its nodes and its types anew each time
        return [node.op for node in GraphDef.FromString(event.graph_def).node]
    for value in event.summary.value:
        if value.HasField("histo"):
            value.histo.sum = round(value.histo.sum, 6)
            value.histo.sum_squares = round(value.histo.sum_squares, 6)
    return str(event).replace("-nan", "nan")  # so that NaN equals NaN


def assert_same(ours, stock, *, rel=0, abs=0, loose=(), path=""):
    """Floats may differ by `rel` or `abs`, and freely under a key that ends as one of `loose`."""
    if isinstance(stock, dict):
        assert sorted(ours) == sorted(stock), path
        for key, value in stock.items():
            assert_same(ours[key], value, rel=rel, abs=abs, loose=loose, path=f"{path}/{key}")
    elif isinstance(stock, list | tuple):
        assert len(ours) == len(stock), (path, len(ours), len(stock))
        for one, other in zip(ours, stock, strict=True):
            assert_same(one, other, rel=rel, abs=abs, loose=loose, path=path)
    elif isinstance(stock, float) or isinstance(ours, float):
        assert path.endswith(loose) or ours == pytest.approx(stock, rel, abs, nan_ok=True), path
    else:
        assert ours == stock, (path, ours, stock)
