"""Histograms, images, text and configs, as they reach a sink."""

import math

import numpy as np
import pytest
import torch

from asynclog import AsyncLogger
from asynclog.capture import media


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int32, torch.bool], ids=str)
def test_a_histogram_agrees_with_numpy(device, logger, content, dtype, monkeypatch):
    monkeypatch.setattr(media, "_CHUNK", 300)
    values = (torch.randn(40, 25, generator=torch.Generator().manual_seed(0)) * 9).to(dtype)
    given = values.to(device, copy=True).t()
    logger.histogram("weights", given, bins=16)
    given.zero_()
    flat = values.double().numpy().ravel()
    counts, edges = np.histogram(flat, 16)
    histogram = content("weights")
    assert histogram.counts.tolist() == counts.tolist()
    assert histogram.edges == pytest.approx(edges)
    moments = histogram.min, histogram.max, histogram.sum, histogram.sum_squares
    assert moments == pytest.approx((flat.min(), flat.max(), flat.sum(), flat @ flat))


@pytest.mark.parametrize(
    ("values", "counts", "edges"),
    [
        ([1, math.nan, math.inf, -math.inf, 3], [1, 1], [1, 2, 3]),
        ([math.nan], [0, 0], [-0.5, 0, 0.5]),
        ([5, 5], [0, 2], [4.5, 5, 5.5]),
        ([-1e308, 1e308], [1, 1], [-1e308, 0, 1e308]),
    ],
)
def test_awkward_histograms(device, memory, values, counts, edges):
    with AsyncLogger(memory, on_nonfinite="ignore") as logger:
        logger.histogram("h", torch.tensor(values, dtype=torch.float64, device=device), bins=2)
    [(_, histogram)] = memory.media["h"]
    assert (histogram.counts.tolist(), histogram.edges.tolist()) == (counts, edges)
    assert histogram.finite == sum(counts)


def test_histograms_in_deterministic_mode(device, logger, content):
    torch.use_deterministic_algorithms(True)
    try:
        logger.histogram("weights", torch.arange(4.0, device=device), bins=2)
    finally:
        torch.use_deterministic_algorithms(False)
    assert content("weights").counts.tolist() == [2, 2]


def test_media_take_the_current_step_and_do_not_move_it(logger, memory, content):
    logger.log(1, 7)
    logger.text("note", "first")
    logger.text("note", "second", 100)
    assert content("note").text == "second" and logger.step == 7
    assert [step for step, _ in memory.media["note"]] == [7, 100]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda log: log.histogram("h", torch.ones(0)), "'h' has no elements"),
        (lambda log: log.histogram("h", "text"), "'h' is of type str"),
        (lambda log: log.histogram("h", [1], bins=513), "limit is 512"),
        (lambda log: log.histogram("loss", [1]), "'loss' is already logged as scalar"),
        (lambda log: log.log(1, name="note"), "'note' is already logged as text"),
        (lambda log: log.image("i", torch.ones(5)), "'i' has shape"),
        (lambda log: log.image("i", torch.ones(5, 5, 5)), "'i' has 5 channels"),
        (lambda log: log.image("i", torch.ones(5, 5), value_range=(1, 1)), "value_range of 'i'"),
        (lambda log: log.image("i", []), "'i' has no elements"),
        (lambda log: log.image("i", [[1], [2, 3]]), "'i' is a list that NumPy cannot read"),
        (lambda log: log.image("i", [torch.ones(2, 2), None]), "'i' is of type NoneType"),
        (lambda log: log.text("t", 3), "'t' is of type int"),
        (lambda log: log.text("t", "", -1), "step of 't'"),
    ],
)
def test_mistakes(logger, memory, history, mistake, message):
    logger.log(1, 0)
    logger.text("note", "")
    with pytest.raises((TypeError, ValueError), match=message):
        mistake(logger)
    assert history().keys() == {"loss"} and memory.media.keys() == {"note"}
