"""Calls that are written as for another library get an error that shows the right call."""

import re

import pytest
import torch
import torchmetrics

RIGHT_CALL = re.escape("write logger.log(value, step, name='val/loss')")


@pytest.mark.parametrize("number", [0.25, 2.0, 2, -1.0])
def test_the_name_before_a_number_or_a_tensor(device, logger, history, number):
    for value in number, torch.tensor(number, device=device), {"a": number}, None:
        with pytest.raises(TypeError, match=RIGHT_CALL):
            logger.log("val/loss", value)
    assert history() == {}


def test_the_name_first_in_compiled_code(logger):
    with pytest.raises(TypeError, match=RIGHT_CALL):
        torch.compile(lambda x: logger.log("val/loss", x), backend="eager")(torch.tensor(0.5))


def test_the_name_first_in_an_epoch(logger):
    with logger.epoch(0) as epoch:
        with pytest.raises(TypeError, match=re.escape("write epoch.add(value, name='acc')")):
            epoch.add("acc", torch.tensor(0.5))
        with pytest.raises(TypeError, match=re.escape("epoch.add(value, name=..., weight=...)")):
            epoch.add(0.5, "acc")
    assert epoch.summary() == {}


def test_text_with_a_name_is_still_sent_to_text(logger):
    with pytest.raises(TypeError, match=r"'note' is of type str.*use logger\.text"):
        logger.log("hello", 3, name="note")


@pytest.mark.parametrize(
    "hold",
    [
        lambda metric: metric,
        lambda metric: metric + 1,
        lambda metric: {"loss": 1, "val": {"error": metric}},
        lambda metric: {"errors": [metric, metric]},
        lambda metric: torchmetrics.MetricCollection([metric], prefix="val/"),
        lambda metric: {"val": torchmetrics.MetricCollection([metric])},
        lambda metric: torchmetrics.MultitaskWrapper({"a": metric}),
    ],
)
def test_a_metric_object(logger, history, hold):
    value = hold(torchmetrics.MeanSquaredError())
    with logger.epoch(0) as epoch:
        for call in logger.log, epoch.add:
            with pytest.raises(TypeError, match=r"log the result of \.compute\(\)"):
                call(value)
    assert history() == {}


def test_the_advice_works_for_a_collection(logger, history):
    metrics = torchmetrics.MetricCollection({"error": torchmetrics.MeanSquaredError()})
    metrics.update(torch.tensor([3.0]), torch.tensor([1.0]))
    logger.log(metrics.compute(), 7, name="val")
    assert history() == {"val/error": [(7, 4)]}
