"""Of a long watch, TensorBoard gets the total and only the peaks of the layers."""

import math
import pickle
import random
from itertools import groupby

import pytest
import torch
from torch import nn

from asynclog import AsyncLogger, read_jsonl, read_table, replay
from asynclog.points import downsampling
from asynclog.sinks import Jsonl, Memory, TensorBoard
from support import tensorboard
from support.waiting import eventually


@pytest.fixture
def early(monkeypatch):
    """Only a watch's first 5 steps pass whole."""
    monkeypatch.setattr(downsampling, "_UNFILTERED_STEPS", 5)


class Trainer:
    """Has the layers "a" and "b". Their gradients are whole numbers, which float32 holds."""

    def __init__(self, logger):
        self.logger = logger
        self.model = nn.ParameterDict({"a": torch.ones(()), "b": torch.ones(())})
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0)
        logger.watch(self.model, self.optimizer, stats="grad_norm")

    def train(self, steps, planted=None):
        """`planted` has gradients of "a" by step."""
        for step in steps:
            self.logger.step = step
            a, b = random.Random(step).sample(range(100, 200), 2)
            self.model["a"].grad = torch.tensor(float((planted or {}).get(step, a)))
            self.model["b"].grad = torch.tensor(float(b))
            self.optimizer.step()


def run(*sinks, steps, planted=None, **options):
    """Gives all the watch's curves."""
    with AsyncLogger(memory := Memory(), *sinks, on_nonfinite="ignore", **options) as logger:
        Trainer(logger).train(steps, planted)
    return memory.history


def peaks(points, width):
    windows = groupby(points, lambda point: point[0] // width)
    return [max(window, key=lambda point: point[1]) for _, window in windows]


def steps_of(points):
    return [step for step, _ in points]


def test_after_1000_steps_a_window_has_the_steps_with_the_same_three_digits():
    first, tens, hundreds = range(1000), range(1000, 1055), range(9_990, 10_230)
    curves = run("board", TensorBoard("whole", layers="all"), steps=[*first, *tens, *hundreds])
    board, whole = tensorboard.scalars("board"), tensorboard.scalars("whole")
    for name in ("grad_norm/a", "grad_norm/b"):
        points = whole[name]
        assert points == curves[name]
        assert board[name] == (
            points[:1000] + peaks(points[1000:1065], 10) + peaks(points[1065:], 100)
        )
    assert board["grad_norm/total"] == whole["grad_norm/total"]


def test_a_short_watch_keeps_every_point_at_any_steps():
    curves = run("board", steps=range(50_000, 50_030))
    assert tensorboard.scalars("board")["grad_norm/a"] == curves["grad_norm/a"]


def test_json_lines_keep_everything_unless_asked(early):
    curves = run("all.jsonl", Jsonl("peaks.jsonl", layers="peaks"), steps=range(995, 1030))
    assert read_jsonl("all.jsonl") == curves
    points = curves["grad_norm/a"]
    assert read_jsonl("peaks.jsonl")["grad_norm/a"] == points[:5] + peaks(points[5:], 10)


def test_a_spike_the_first_inf_and_the_first_nan_of_one_window_keep_their_steps(early):
    planted = {1002: 1e6, 1004: math.inf, 1005: math.inf}
    planted |= dict.fromkeys(range(1007, 1020), math.nan)
    run("board", steps=range(995, 1020), planted=planted)
    assert str(tensorboard.scalars("board")["grad_norm/a"][5:]) == str(
        [(1002, 1e6), (1004, math.inf), (1007, math.nan), (1010, math.nan)]
    )


def test_the_workers_ticks_do_not_move_the_windows(early, monkeypatch):
    monkeypatch.setattr("asynclog.engine.worker.TICK_S", 0.001)
    with AsyncLogger("board", memory := Memory()) as logger:
        trainer = Trainer(logger)
        trainer.train([995])
        for step in range(996, 1025):
            trainer.train([step])
            eventually(lambda step=step: step - 1 in dict(memory.history.get("grad_norm/a", ())))
    points = memory.history["grad_norm/a"]
    assert tensorboard.scalars("board")["grad_norm/a"] == points[:5] + peaks(points[5:], 10)


def test_a_corrected_value_is_no_peak(early, monkeypatch):
    monkeypatch.setattr("asynclog.watch.observer.HOLD_S", 0.001)
    monkeypatch.setattr("asynclog.engine.worker.TICK_S", 0.001)
    with AsyncLogger("board", memory := Memory()) as logger:
        trainer = Trainer(logger)
        trainer.train(range(995, 1003), {1001: 900, 1002: 1000})
        eventually(lambda: (1002, 1000) in memory.history.get("grad_norm/a", ()))
        trainer.train([1002, 1003], {1002: 0})  # the root mean square is 707
    assert tensorboard.scalars("board")["grad_norm/a"][5:] == [(1001, 900)]


def test_a_flush_writes_the_peaks_so_far_and_moves_no_later_window(early):
    with AsyncLogger("board", memory := Memory()) as logger:
        trainer = Trainer(logger)
        trainer.train(range(995, 1004))
        logger.flush()
        flushed = tensorboard.scalars("board")["grad_norm/a"]
        trainer.train(range(1004, 1020))
    points = memory.history["grad_norm/a"]
    assert flushed == points[:5] + peaks(points[5:9], 10)
    assert tensorboard.scalars("board")["grad_norm/a"] == flushed + peaks(points[9:], 10)


@pytest.mark.parametrize("options", [{"layers": "peaks"}, {"every": 100}])
def test_a_loop_that_stalls_gets_its_open_window_written(early, monkeypatch, options):
    monkeypatch.setattr("asynclog.points.assembler.QUIET_S", 0.05)
    monkeypatch.setattr("asynclog.watch.observer.HOLD_S", 0.001)
    monkeypatch.setattr("asynclog.engine.worker.TICK_S", 0.001)
    with AsyncLogger(Jsonl("log.jsonl", **options)) as logger:
        Trainer(logger).train(range(995, 1004), {1003: 1e6})
        eventually(lambda: (1003, 1e6) in read_jsonl("log.jsonl").get("grad_norm/a", ()))


def test_every_and_only_apply_too(early):
    curves = run(TensorBoard("board", only="*/a"), steps=range(990, 1030), every=2)
    points = curves["grad_norm/a"]
    assert tensorboard.scalars("board") == {"grad_norm/a": points[:5] + peaks(points[5:], 10)}


def test_with_an_axis_a_peak_has_the_total_of_its_step(early):
    with AsyncLogger("board", axis="tokens") as logger:
        trainer = Trainer(logger)
        for logger.step in range(995, 1010):
            logger.count("tokens", 100)
            trainer.train([logger.step], {1002: 1e6})
    assert tensorboard.scalars("board")["grad_norm/a"][5:] == [(800, 1e6)]


def test_a_resumed_run_keeps_the_peaks_from_before_its_step(early):
    run("board", steps=range(9_995, 10_150), planted={10_020: 1e6, 10_120: 1e7})
    points = run("board", steps=range(10_050, 10_150), resume_step=10_050)["grad_norm/a"]
    table = read_table("board")
    is_layer = table["name"] == "grad_norm/a"
    found = list(zip(table["step"][is_layer], table["value"][is_layer], strict=True))
    assert found[5:] == [(10_020, 1e6), *points[:5], *peaks(points[5:], 100)]
    assert tensorboard.scalars("board")["grad_norm/a"] == found


def test_a_replay_sends_what_its_file_has(early):
    curves = run("board", "all.jsonl", Jsonl("peaks.jsonl", layers="peaks"), steps=range(995, 1030))
    board = tensorboard.scalars("board")
    replay("all.jsonl", "whole", progress=False)
    assert tensorboard.scalars("whole")["grad_norm/a"] == curves["grad_norm/a"]
    replay("peaks.jsonl", "same", progress=False)
    assert tensorboard.scalars("same") == board
    replay("peaks.jsonl", "board", progress=False)
    with pytest.raises(ValueError, match="Send them to a new directory"):
        replay("all.jsonl", "board", progress=False)
    assert tensorboard.scalars("board") == board


class Whole(TensorBoard):
    layers = "all"


def test_a_subclass_a_pickle_and_a_wrapper_keep_their_layers(early):
    class Wrapper:
        def __init__(self, *sinks):
            self.sinks = sinks

        def open(self, context):
            for sink in self.sinks:
                sink.open(context)

        def write(self, batch):
            for sink in self.sinks:
                sink.write(batch)

    pickled = pickle.loads(pickle.dumps(TensorBoard("pickled", layers="all")))
    wrappers = Wrapper(TensorBoard("alone")), Wrapper(TensorBoard("beside"), Jsonl("log.jsonl"))
    points = run(Whole("subclass"), pickled, *wrappers, steps=range(995, 1020))["grad_norm/a"]
    for directory in ("subclass", "pickled", "beside"):
        assert tensorboard.scalars(directory)["grad_norm/a"] == points
    assert tensorboard.scalars("alone")["grad_norm/a"] == points[:5] + peaks(points[5:], 10)


@pytest.mark.slow
@pytest.mark.parametrize("fast", [True, False])
def test_the_server_shows_peaks_that_are_written_after_later_steps(early, fast):
    points = run("board", steps=range(995, 1030))["grad_norm/a"]
    with tensorboard.serve("board", fast) as server:
        assert server.shows({"grad_norm/a": points[:5] + peaks(points[5:], 10)})
        assert steps_of(server.scalars()["grad_norm/total"]) == steps_of(points)
