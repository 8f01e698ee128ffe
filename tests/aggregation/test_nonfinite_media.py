"""`on_nonfinite` for the tensors behind histograms and images."""

import math

import pytest
import torch

from asynclog import AsyncLogger, AsyncLogWarning, NonFiniteError
from asynclog.capture import media


@pytest.mark.parametrize("method", ["histogram", "image"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float8_e5m2], ids=str)
def test_a_callable_gets_each_names_first(device, memory, method, dtype, monkeypatch):
    monkeypatch.setattr(media, "_CHUNK", 30)
    found = []
    with AsyncLogger(memory, on_nonfinite=lambda *case: found.append(case)) as logger:
        for step in range(3):
            for bad in (math.nan, math.inf, -math.inf):
                values = torch.zeros(10, 10)
                values[5, 5] = bad if step else 1
                getattr(logger, method)(f"with {bad}", values.to(device, dtype), step)
    assert str(found) == "[('with nan', 1, nan), ('with inf', 1, inf), ('with -inf', 1, -inf)]"
    assert list(map(len, memory.media.values())) == [3, 3, 3]


def test_huge_numbers_are_finite(device, logger):
    values = torch.tensor([[1e300, -1e300]], dtype=torch.float64, device=device)
    logger.histogram("histogram", values)
    logger.image("image", values, value_range=(0, 1))
    assert logger.flush()


def test_many_names_share_a_warning_and_nothing_waits(fake_device, logger, monkeypatch):
    with monkeypatch.context() as patch:
        for method in ("item", "tolist", "numpy", "__bool__", "__float__", "__int__"):
            patch.setattr(torch.Tensor, method, None)
        for name in "ab":
            logger.histogram(name, torch.tensor([1, math.nan]), 7)
    with pytest.warns(AsyncLogWarning, match="'a' contains nan at step 7, 'b' contains nan"):
        for event in reversed(fake_device.events):
            event.finish()
        logger.flush()


def test_raise_comes_at_a_later_call_and_the_histogram_is_written(memory):
    with AsyncLogger(memory, on_nonfinite="raise") as logger:
        with pytest.raises(NonFiniteError, match="'gradients' contains inf at step 3"):
            logger.histogram("gradients", [1, math.inf], 3)
            logger.flush()
        logger.histogram("gradients", [1, math.inf], 4)
    assert [(step, each.finite) for step, each in memory.media["gradients"]] == [(3, 1), (4, 1)]
