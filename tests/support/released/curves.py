"""Runs a program, and reads back what each sink got. It works with release 0.2 and with today's.

A result is `{(sink, name): points}`, with the points as text: `step=value step=value`.
"""

import io
import json
import random
import re
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from asynclog import AsyncLogger, AsyncLogWarning, sinks
from support import tensorboard
from support.released.programs import PROGRAMS

RECORD = Path(__file__).parents[2] / "data" / "curves-0.2.txt"
LOCAL = "memory", "jsonl", "board", "callback", "final"
TRACKERS = "wandb", "mlflow"

_RATE = re.compile("_per_second")  # left out
_STEPS_ONLY = re.compile("time/|_ms$|data_wait|heatmap/")  # times, and pictures with fonts


class FinalOnly:
    """A sink of the user's that cannot replace a point."""

    takes_corrections = False

    def __init__(self):
        self.points = []

    def write(self, batch):
        self.points += [(k, row.step, x) for row in batch.rows() for k, x in row.values.items()]


def run_locally(name):
    """Writes into the working directory."""
    memories, called, final = [], [], FinalOnly()

    def callback(step, values):
        called.extend((name, step, value) for name, value in values.items())

    def targets(options):
        memories[:] = memories or [sinks.Memory(**options)]
        files = sinks.Jsonl("run.jsonl", **options), sinks.TensorBoard("board", **options)
        return *memories, *files, callback, final

    _run(name, targets)
    if not memories:  # the drop-in, in which a repeated step is no correction
        return _as_text(board=_in_board())
    return _as_text(
        memory=_in_memory(*memories),
        jsonl=_corrected(_in_jsonl()),
        board=_corrected(_in_board()),
        callback=_corrected(called),
        final=final.points,
    )


def run_with_trackers(name, client, experiment_id):
    """A watch is not downsampled here, as that goes by the clock."""
    import wandb

    run_id = client.create_run(experiment_id).info.run_id
    with wandb.init(dir=str(Path.cwd())) as run:
        _run(name, lambda _: (sinks.Wandb(run, layers="all"), sinks.MLflow(run_id, layers="all")))
    return _as_text(wandb=_in_wandb(), mlflow=_in_mlflow(client, run_id))


def to_lines(result):
    """Sinks that got the same curve share a line."""
    shared = defaultdict(list)
    for (sink, name), points in sorted(result.items()):
        shared[name, points].append(sink)
    return [" | ".join([*curve, " ".join(got)]) for curve, got in sorted(shared.items())]


def from_lines(lines):
    rows = (line.strip().split(" | ") for line in lines)
    return {(sink, name): points for name, points, got in rows for sink in got.split()}


def recorded():
    """Each program's result under release 0.2."""
    blocks = (block.splitlines() for block in RECORD.read_text().split("\n\n")[1:])
    return {name: from_lines(lines) for name, *lines in blocks}


def _run(name, targets):
    generator = random.Random(name)

    def new_logger(sinks=None, **options):
        return AsyncLogger(*targets(sinks or {}), **options)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", AsyncLogWarning)
        PROGRAMS[name](new_logger, lambda: torch.tensor(int(generator.random() * 32) / 8))


def _as_text(**points_by_sink):
    curves = defaultdict(list)
    for sink, points in points_by_sink.items():
        for name, step, value in points:
            if not _RATE.search(name):
                point = f"{step}" if _STEPS_ONLY.search(name) else f"{step}={_show(value)}"
                curves[sink, name].append(point)
    return {key: " ".join(points) for key, points in curves.items()}


def _show(value):
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _corrected(points):
    """A number at the step of its name's previous point replaces that point."""
    curves = defaultdict(list)
    for name, step, value in points:
        if curves[name] and curves[name][-1][1] == step and not isinstance(value, str):
            curves[name].pop()
        curves[name].append((name, step, value))
    return [point for curve in curves.values() for point in curve]


def _histogram(counts, low, high):
    return f"histogram({','.join(f'{n:g}' for n in counts if n)};{low:g}..{high:g})"


def _image(pixels):
    return f"image({pixels.shape[0]}x{pixels.shape[1]};mean:{pixels.mean():g})"


def _config(values):
    return "(config)", 0, json.dumps(values, sort_keys=True, separators=",:")


def _in_memory(memory):
    for name, points in memory.history.items():
        yield from ((name, *point) for point in points)
    for name, points in memory.media.items():
        for step, content in points:
            if isinstance(content, sinks.Histogram):
                yield name, step, _histogram(content.counts, content.min, content.max)
            elif isinstance(content, sinks.Image):
                yield name, step, _image(content.pixels)
            else:
                yield name, step, repr(content.text)
    if memory.config:
        yield _config(memory.config)


def _in_jsonl():
    """Follows the documented format, and so does not depend on the package's reader."""
    points, config = [], {}
    for row in map(json.loads, Path("run.jsonl").read_text().splitlines()):
        step = row["step"]
        if row.get("resume"):
            points = [point for point in points if point[1] < step]
        config |= row.get("config", {})
        for name, value in row["values"].items():
            points.append((name, step, float(value) if isinstance(value, str) else value))
        points += [(name, step, repr(text)) for name, text in row.get("text", {}).items()]
        for name, bins in row.get("histogram", {}).items():
            points.append((name, step, _histogram(bins["counts"], bins["min"], bins["max"])))
    return points + [_config(config)] * bool(config)


def _in_board():
    for run in sorted({file.parent for file in Path("board").rglob("*tfevents*")}):
        events, prefix = tensorboard.accumulate(run), "" if run.name == "board" else f"{run.name}:"
        tags = events.Tags()
        for tag in tags["scalars"]:
            yield from ((prefix + tag, event.step, event.value) for event in events.Scalars(tag))
        for tag in tags["histograms"]:
            for event in events.Histograms(tag):
                bins = event.histogram_value
                yield tag, event.step, _histogram(bins.bucket, bins.min, bins.max)
        for tag in tags["images"]:
            for event in events.Images(tag):
                pixels = np.asarray(Image.open(io.BytesIO(event.encoded_image_string)))
                yield tag, event.step, _image(pixels)
        for tag in tags["tensors"]:
            for event in events.Tensors(tag):
                text = event.tensor_proto.string_val[0].decode()
                yield tag, event.step, repr(" ".join(re.sub("</?pre>", "", text).split()))


def _in_wandb():
    """Each point is at the x value of its own chart. A counter that is an axis is in every row."""
    from support import wandb

    axes, totals = wandb.axes("."), set()
    for row in wandb.rows("."):
        for key, value in row.items():
            name = key.removesuffix("._type")
            is_part_of_media = f"{key.partition('.')[0]}._type" in row and name == key
            if key.startswith("_") or key == "global_step" or is_part_of_media:
                continue
            point = name, row[axes.get(name) or axes["*"]], value
            if name in axes.values():
                totals.add(point)
            else:
                yield point
    yield from sorted(totals)
    if config := {key: x for key, x in wandb.config(".").items() if not key.startswith("_")}:
        yield _config(config)


def _in_mlflow(client, run_id):
    data = client.get_run(run_id).data
    for key in data.metrics:
        yield from sorted((key, p.step, p.value) for p in client.get_metric_history(run_id, key))
    folder = Path(client.get_run(run_id).info.artifact_uri.removeprefix("file://"))
    for file in sorted(folder.rglob("*.*")):
        yield file.parent.relative_to(folder).as_posix(), int(file.stem), file.suffix
    if data.params:
        yield _config(data.params)
