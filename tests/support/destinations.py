"""Each built-in sink with its real destination: how to make it, read it back, and make it fail."""

import io
import json
import re
from collections import defaultdict
from pathlib import Path

import pytest
from torch.utils.tensorboard import SummaryWriter

from asynclog import sinks
from asynclog.sinks import files, memory
from asynclog.sinks.mlflow import open_run
from support import tensorboard, wandb


def as_curves(points):
    curves = defaultdict(list)
    for name, step, value in points:
        curves[name].append((step, value))
    return dict(curves)


class OpenedTwice:
    """As a wrapper does that reaches one sink by two paths."""

    def __init__(self, sink):
        self.sink, self.write = sink, sink.write

    def open(self, context):
        self.sink.open(context)
        self.sink.open(context)

    def close(self):
        self.sink.close()
        self.sink.close()


class Destination:
    """`curves` shows every point that arrived, with any repeats."""

    sink_class = None
    keeps_every_point = True

    def __init__(self, request):
        self.patch = request.getfixturevalue("monkeypatch")
        self.failures = 0

    def make(self, sink_class, **options):
        self.sink = sink_class(*self.arguments(), **options)
        return self.sink

    def fail_once(self):
        """An outage at the destination: half-way through a batch, if that is written in parts."""
        owner, name, after = self.weak_spot()
        function, calls = getattr(owner, name), []

        def failing(*args, **kwargs):
            calls.append(None)
            if len(calls) == after + 1:
                self.failures += 1
                raise ConnectionError("down")
            return function(*args, **kwargs)

        self.patch.setattr(owner, name, failing)


class InMemory(Destination):
    sink_class = sinks.Memory

    def arguments(self):
        return ()

    def weak_spot(self):
        return memory, "add_row", 0

    def curves(self):
        return self.sink.history

    def texts(self):
        return [content.text for _, content in self.sink.media["note"]]


class InConsole(Destination):
    sink_class = sinks.Console
    keeps_every_point = False  # only each name's newest

    def make(self, sink_class, **options):
        self.stream = io.StringIO()
        return sink_class(3600, stream=self.stream, **options)

    def weak_spot(self):
        return self.stream, "write", 0

    def curves(self):
        rows = re.findall(r"step (\d+): ([^|\n]*)", self.stream.getvalue())
        pairs = [(step, *pair.split("=")) for step, row in rows for pair in row.split()]
        return as_curves((name, int(step), float(x)) for step, name, x in pairs if name != "note")

    def texts(self):
        return re.findall("note=(.*)", self.stream.getvalue())


class InJsonl(Destination):
    sink_class = sinks.Jsonl

    def arguments(self):
        return ("run.jsonl",)

    def weak_spot(self):
        return files, "append", 0

    def rows(self):
        return list(map(json.loads, Path("run.jsonl").read_text().splitlines()))

    def curves(self):
        return as_curves((k, r["step"], x) for r in self.rows() for k, x in r["values"].items())

    def texts(self):
        return [row["text"]["note"] for row in self.rows() if "text" in row]


class InDirectory(Destination):
    sink_class = sinks.TensorBoard

    def arguments(self):
        return ("run",)

    def weak_spot(self):
        return files, "append", 0

    def curves(self):
        return tensorboard.scalars("run")

    def texts(self):
        events = tensorboard.accumulate("run").Tensors("note")
        return [re.sub("<.*?>", "", e.tensor_proto.string_val[0].decode()) for e in events]


class InWriter(InDirectory):
    writer_class = SummaryWriter

    def __init__(self, request):
        super().__init__(request)
        self.writer = self.writer_class("run")
        request.addfinalizer(self.writer.close)

    def arguments(self):
        return (self.writer,)


class InOverridingWriter(InWriter):
    class writer_class(SummaryWriter):
        def add_scalar(self, *args, **kwargs):
            super().add_scalar(*args, **kwargs)

    def weak_spot(self):
        return self.writer, "add_scalar", 3


class InTracker(InDirectory):
    sink_class = sinks.Tracker

    def __init__(self, request):
        super().__init__(request)
        loggers = pytest.importorskip("lightning.pytorch.loggers")
        self.tracker = loggers.TensorBoardLogger("run", name="", version="")
        request.addfinalizer(self.tracker.experiment.close)

    def arguments(self):
        return (self.tracker,)

    def weak_spot(self):
        return self.tracker, "log_metrics", 3


class InWandb(Destination):
    sink_class = sinks.Wandb

    def __init__(self, request):
        super().__init__(request)
        self.run = request.getfixturevalue("run")

    def arguments(self):
        return (self.run,)

    def weak_spot(self):
        return self.run, "log", 3

    def rows(self):
        self.run.finish()
        return wandb.rows(".")

    def curves(self):
        ours = re.compile("_|global_step|note")
        points = [(k, row["global_step"], x) for row in self.rows() for k, x in row.items()]
        return as_curves(point for point in points if not ours.match(point[0]))

    def texts(self):
        pages = [Path(self.run.dir, row["note.path"]) for row in self.rows() if "note.path" in row]
        return [re.search("<pre>(.*)</pre>", page.read_text())[1] for page in pages]


class InMLflow(Destination):
    sink_class = sinks.MLflow

    def __init__(self, request):
        super().__init__(request)
        self.store = request.getfixturevalue("store")
        experiment = self.store.get_experiment_by_name("tests").experiment_id
        self.run_id = self.store.create_run(experiment).info.run_id
        self.sent = []  # the store itself hides a point that is sent twice
        self.patch.setattr(open_run, "_METRICS_PER_REQUEST", 4)
        log_batch = type(self.store).log_batch

        def noting(client, run_id, metrics=(), **others):
            log_batch(client, run_id, metrics, **others)
            self.sent += metrics

        self.patch.setattr(type(self.store), "log_batch", noting)

    def arguments(self):
        return (self.run_id,)

    def weak_spot(self):
        return type(self.store), "log_batch", 1

    def curves(self):
        run = self.store.get_run(self.run_id)
        stored = [self.store.get_metric_history(run.info.run_id, key) for key in run.data.metrics]
        assert sum(map(len, stored)) == len(self.sent)
        return as_curves(sorted((p.key, p.step, p.value) for points in stored for p in points))

    def texts(self):
        folder = Path(self.store.download_artifacts(self.run_id, "note"))
        return [path.read_text() for path in folder.iterdir()]


DESTINATIONS = [
    InMemory,
    InConsole,
    InJsonl,
    InDirectory,
    InWriter,
    InOverridingWriter,
    InTracker,
    InWandb,
    InMLflow,
]
