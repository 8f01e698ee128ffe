"""The histogram kernels against NumPy."""

import math
import threading

import numpy as np
import pytest
import torch

from asynclog import AsyncLogger
from asynclog.capture import media
from asynclog.device import histogram
from support.waits import no_syncs

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def no_torch_ops(monkeypatch):
    monkeypatch.delenv("ASYNCLOG_KERNEL", raising=False)
    monkeypatch.setattr(media, "histogram", lambda *_: pytest.fail("it fell back"))
    histogram.load(0)


def check(found, tensor, bins):
    values = tensor.detach().double().cpu().numpy().ravel()
    values = values[np.isfinite(values)]
    expected = np.histogram_bin_edges(values if len(values) else [0], bins)
    assert found.edges == pytest.approx(expected, abs=1e-12 * abs(expected).max())
    assert found.counts.tolist() == np.histogram(values, found.edges)[0].tolist()
    ends = (values.min(), values.max()) if len(values) else (0, 0)
    assert (found.min, found.max, found.finite) == (*ends, len(values))
    assert [found.sum, found.sum_squares] == pytest.approx([values.sum(), (values**2).sum()])


@pytest.mark.parametrize("dtype", list(histogram.TYPES), ids=str)
@pytest.mark.parametrize("bins", [1, 7, 64, 512])
def test_every_dtype_size_and_layout(logger, memory, dtype, bins):
    torch.manual_seed(0)
    x = (30 * torch.randn(3_000_001, device="cuda")).clamp(-99 * dtype.is_signed, 99).to(dtype)
    tensors = [x, x[1:2], x[3:516], x[:4096], x[:600].view(20, 30).T, x[:999:3], x[:50] * 0 + 5]
    with no_syncs():
        for step, tensor in enumerate(tensors):
            logger.histogram("x", tensor, step, bins=bins)
    logger.flush()
    for (_, found), tensor in zip(memory.media["x"], tensors, strict=True):
        check(found, tensor, bins)


@pytest.mark.parametrize(
    ("spoilers", "reported"),
    [
        ([-math.inf], "-inf"),
        ([-math.inf, math.inf], "inf"),
        ([math.inf, math.nan, math.inf], "nan"),
    ],
)
def test_what_is_not_finite_is_left_out_and_reported(memory, spoilers, reported):
    x, cases = torch.randn(100_000), []
    x[:: len(x) // len(spoilers) + 1] = torch.tensor(spoilers)
    tensors = {"some": x.cuda(), "all": torch.tensor(spoilers).cuda()}
    with AsyncLogger(memory, on_nonfinite=lambda *case: cases.append(str(case[2]))) as logger:
        for name, tensor in tensors.items():
            logger.histogram(name, tensor, 0)
    assert cases == [reported] * 2
    for name, tensor in tensors.items():
        check(memory.media[name][0][1], tensor, 64)


def test_many_in_flight_from_threads_and_streams(logger, memory):
    def log(name, stream):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)
            x = torch.arange(50_000.0, device="cuda")
            for step in range(150):
                logger.histogram(name, x, step, bins=10)
                x.add_(1)

    side = torch.cuda.Stream()
    streams = {"a": None, "b": None, "c": side, "d": side}
    threads = [threading.Thread(target=log, args=each) for each in streams.items()]
    for method in ("start", "join"):
        for thread in threads:
            getattr(thread, method)()
    logger.flush()
    for name in streams:
        found = [(step, x.min, x.counts.tolist()) for step, x in memory.media[name]]
        assert found == [(step, step, [5_000] * 10) for step in range(150)]
