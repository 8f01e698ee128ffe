"""The JSON Lines files of release 0.2 open whole: logs, and what was saved, refused or spilled."""

import math
from pathlib import Path

import numpy as np
import pytest

from asynclog import read_config, read_jsonl, read_table, replay
from asynclog.sinks import Memory, Text
from support import tensorboard

SAVED = Path(__file__).with_name("data") / "saved-0.2"
CONFIG = {"lr": 0.1, "model": {"name": "é"}}
PIXELS = np.arange(18).reshape(2, 3, 3)
FOLDERS = sorted(path.name for path in SAVED.iterdir() if path.is_dir())


def files_in(folder):
    return sorted((SAVED / folder).iterdir())


def steps_in(folder):
    """Of scalars, and of media. The first item of each kind was never spilled."""
    return ([1, 2, 3], [3]) if folder.startswith("spilled") else ([0, 1, 2, 3], [2, 3])


def curves_at(steps):
    return {
        "loss": [(step, step / 4) for step in steps],
        "big": [(step, 2**60 + step) for step in steps],
        "tokens": [(step, 10 * step + 10) for step in steps],
    }


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_replay_delivers_every_value(folder):
    report = replay(files_in(folder), memory := Memory(), progress=False)
    steps, media_steps = steps_in(folder)
    history = dict(memory.history)
    assert [step for step, _ in history.pop("tokens_per_second")] == [1, 2, 3]
    [(step, nan)] = history.pop("nan")
    assert step == 3 and math.isnan(nan)
    assert history == curves_at(steps) | {"inf": [(3, math.inf)]}
    assert memory.config == ({} if folder.startswith("spilled") else CONFIG)
    assert memory.media["note"] == [(step, Text("two\nlines, é")) for step in media_steps]
    assert [(step, x.pixels.tolist()) for step, x in memory.media["sample"]] == [
        (step, PIXELS.tolist()) for step in media_steps
    ]
    assert [(step, x.counts.tolist(), x.sum_squares) for step, x in memory.media["weights"]] == [
        (step, [2, 1], 17) for step in media_steps
    ]
    assert report.sent == 3 * len(steps) + 5 + 3 * len(media_steps) + bool(memory.config)


@pytest.mark.parametrize("folder", FOLDERS)
def test_values_keep_their_place_on_the_axis(folder):
    replay(files_in(folder), "run", progress=False)
    place = (lambda step: 10 * step + 10) if folder.endswith("axis") else int
    (steps, media_steps), events = steps_in(folder), tensorboard.accumulate("run")
    assert tensorboard.scalars("run")["loss"] == [(place(step), step / 4) for step in steps]
    for found in (events.Images("sample"), events.Histograms("weights"), events.Tensors("note")):
        assert [event.step for event in found] == list(map(place, media_steps))


def test_a_log_with_a_restart_and_a_correction():
    path, expected = SAVED / "run.jsonl", curves_at(range(3))
    expected["loss"].append((3, 0.75))
    replay(path, memory := Memory(), progress=False)
    for curves in (read_jsonl(path), memory.history):
        assert {name: x for name, x in curves.items() if name != "tokens_per_second"} == expected
    assert read_config(path) == memory.config == CONFIG | {"resumed": True}
    assert {name: [step for step, _ in x] for name, x in memory.media.items()} == {
        "weights": [2],
        "note": [2],
    }
    assert len(read_table(path)["step"]) == sum(map(len, memory.history.values()))
