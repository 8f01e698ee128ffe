"""What only a real GPU can show. Other files run their device tests on it too."""

import threading
import time

import pytest
import torch

from asynclog import AsyncLogError, AsyncLogger, AsyncLogWarning, SummaryWriter
from asynclog.device import kernel, transfers
from support import tensorboard
from support.gpu import slow_kernel
from support.waiting import eventually, run_script
from support.waits import no_syncs

pytestmark = pytest.mark.cuda


@pytest.fixture(params=["kernel", "events"])
def path(request, monkeypatch):
    monkeypatch.setenv("ASYNCLOG_KERNEL", str(int(request.param == "kernel")))
    torch.zeros(1, device="cuda")
    return request.param


@pytest.fixture
def logger(path, memory):
    with AsyncLogger(memory) as logger:
        yield logger


def test_the_kernel_has_not_silently_fallen_back(memory, monkeypatch):
    monkeypatch.delenv("ASYNCLOG_KERNEL", raising=False)
    monkeypatch.setattr(transfers.EventTransfer, "prepare", lambda *_: pytest.fail("it fell back"))
    value = torch.ones((), device="cuda")
    with AsyncLogger(memory) as logger:
        logger.log(value, 0)
        for step in (1, 2):
            thread = threading.Thread(
                target=logger.log, args=(value, step)
            )  # it has no CUDA context yet
            thread.start()
            thread.join()
    assert memory.history["loss"] == [(0, 1), (1, 1), (2, 1)]


def test_an_unusable_kernel_falls_back_with_a_warning(memory, monkeypatch):
    monkeypatch.setattr(kernel, "source", lambda: "not PTX")
    monkeypatch.setattr(kernel, "load", kernel.Kernel)
    with pytest.warns(AsyncLogWarning, match="not usable"), AsyncLogger(memory) as logger:
        logger.log(torch.ones((), device="cuda"), 0)
    assert memory.history["loss"] == [(0, 1)]


def test_200_calls_return_before_a_slow_kernel_ends(path, logger, history):
    values = torch.arange(200.0, device="cuda").unbind()
    if path == "events":  # torch's own kernels wait for the device when first loaded
        logger.log(values[0], 0, name="warm-up")
    busy = slow_kernel(1)
    for step, value in enumerate(values):
        logger.log(value, step)
    assert not busy.query()
    assert history()["loss"] == [(step, step) for step in range(200)]


def test_the_worker_sleeps_behind_a_long_kernel_and_then_delivers(logger, memory):
    value = torch.zeros((), device="cuda").add_(1)
    logger.log(value, 0)
    logger.flush()
    busy = slow_kernel(2)
    logger.log(value.add_(1), 1)
    logger.log(value.add_(1), 2)
    while not busy.query():
        assert logger.latest["loss"] == 1 or busy.query()
        time.sleep(0.05)
    eventually(lambda: memory.history["loss"] == [(0, 1), (1, 2), (2, 3)])


def test_a_side_stream_and_memory_that_is_freed_meanwhile(logger, history):
    side = torch.cuda.Stream()
    logger.log(torch.full((), 0.0, device="cuda"), 0)
    value = torch.full((), 1.0, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        busy = slow_kernel(0.5)
        logger.log(value, 1)
    del value
    reused = [torch.full((), 2.0, device="cuda") for _ in range(50)]
    logger.log(reused[0], 2)
    assert not busy.query()
    assert history()["loss"] == [(0, 0), (1, 1), (2, 2)]


def test_a_graphs_output_after_each_replay(logger, history):
    counter = torch.zeros((), device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = counter.add_(1) * 2
    for step in range(100):
        graph.replay()
        logger.log(output, step)
    assert history()["loss"] == [(step, 2 * step + 2) for step in range(100)]


def test_a_reduce_overhead_output_after_each_replay(logger, history):
    double = torch.compile(lambda x: (x * 2).sum(), mode="reduce-overhead")
    for step in range(100):
        logger.log(double(torch.full((4,), float(step), device="cuda")), step)
    assert history()["loss"] == [(step, 8 * step) for step in range(100)]


def test_capturing_while_values_are_pending(logger, memory, history):
    value = torch.ones((), device="cuda")
    value.add(1)
    for step in range(2):  # once to load the kernels, once behind a slow one
        busy = slow_kernel(step)
        with logger.timer("block"):
            logger.log(value, step)
        logger.histogram("spread", value, step)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert not busy.query()
        graph.capture_begin()
        output = value + 1
        eventually(lambda: len(memory.media.get("spread", ())) == 2)  # the worker is at work
        graph.capture_end()
    graph.replay()
    assert output.item() == 2
    assert history()["loss"] == [(0, 1), (1, 1)]


def test_logging_during_a_capture_is_refused_and_the_capture_survives(logger, history):
    value = torch.ones((), device="cuda")
    logger.log(value, 0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = value + 1
        for attempt in (
            lambda: logger.log(output, 1),
            lambda: logger.histogram("spread", output),
            logger.timer("block").__enter__,
        ):
            with pytest.raises(AsyncLogError, match=r"after each replay\(\)"):
                attempt()
    graph.replay()
    logger.log(output, 1)
    assert history() == {"loss": [(0, 1), (1, 2)]}


def test_everything_runs_under_sync_debug_mode(path, memory):
    data = torch.rand(8, 3, 16, 16, device="cuda")
    with no_syncs(), AsyncLogger(memory, "run") as logger, SummaryWriter("drop-in") as writer:
        with logger.epoch(0) as epoch:
            for step, batch in enumerate(epoch.track(data)):
                with logger.timer("block"):
                    loss = batch.mean()
                logger.log({"loss": loss, "count": batch.gt(0).sum()}, step, weight=batch.sum())
                logger.log({"by": {"channel": batch.mean((1, 2))}, "row": batch[0, :, 0]}, step)
                logger.histogram("pixels", batch)
                logger.image("sample", batch)
                logger.image("list", [batch * 2 - 1, batch.bfloat16()])
                writer.add_scalar("loss", loss, step)
                writer.add_scalars("pair", {"a": loss, "b": 1}, step)
                writer.add_histogram("pixels", batch, step)
                writer.add_image("sample", batch, step)
                writer.add_images("samples", data, step)
        logger.config({"scale": loss})
        assert 0.4 < epoch["loss"] < 0.6
    assert len(memory.history["time/block"]) == len(memory.media["sample"]) == 8
    assert tensorboard.scalars("drop-in")["loss"] == memory.history["loss"]


def test_a_step_on_the_gpu_is_refused(logger):
    with pytest.raises(ValueError, match=r"step of 'loss' is on cuda:0.*would wait"):
        logger.log(1, torch.ones((), dtype=torch.long, device="cuda"))


def test_a_huge_histogram_neither_waits_nor_comes_to_the_host(logger, memory, history):
    values = torch.randn(100_000_000, device="cuda")
    values[:3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    with pytest.warns(AsyncLogWarning, match="'weights' contains nan at step 0"):
        logger.histogram("weights", values, 0)
        history()
    busy = slow_kernel(1)
    logger.histogram("weights", values, 1)
    assert not busy.query()
    assert logger._recorder.queue.media_bytes < 2**15  # for two, of 400 MB each
    history()
    histogram = memory.media["weights"][1][1]
    assert histogram.counts.sum() == histogram.finite == len(values) - 3
    assert histogram.max == values[3:].max().item()


@pytest.mark.parametrize("size", [4096, 8192])
def test_timers_agree_with_synchronised_timing(logger, history, size):
    matrix = torch.randn(size, size, device="cuda")
    timed = []
    for step in range(11):
        torch.cuda.synchronize()
        began = time.perf_counter()
        with logger.timer("product", step):
            matrix @ matrix
        torch.cuda.synchronize()
        timed.append((time.perf_counter() - began) * 1e3)
    ratios = [ms / timed[step] for step, ms in history()["time/product"]]
    print(f"{sorted(timed)[5]:.2f} ms block: timer / synchronised = {sorted(ratios)[5]:.4f}")
    assert sorted(ratios)[5] == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(("gpu_s", "advised"), [(0.03, False), (0.001, True)])
def test_track_advises_only_when_the_gpu_sat_idle(logger, capsys, gpu_s, advised):
    def loader():
        for _ in range(20):
            time.sleep(0.01)
            yield

    slow_kernel(0).synchronize()
    with logger.epoch(0) as epoch:
        for _ in epoch.track(loader()):
            slow_kernel(gpu_s)
    logger.flush()
    assert ("num_workers" in capsys.readouterr().err) == advised


def test_a_cpu_run_never_starts_cuda():
    run_script("""
        import torch
        from asynclog import AsyncLogger

        with AsyncLogger("run") as logger, logger.epoch(0) as epoch:
            for batch in epoch.track(torch.rand(3, 4, 4)):
                with logger.timer("block"):
                    logger.log(batch.sum())
                logger.histogram("pixels", batch)
                logger.image("sample", batch)
        assert not torch.cuda.is_initialized()
    """)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_training_on_the_second_gpu_leaves_the_first_alone(path):
    run_script("""
        import torch
        from asynclog import AsyncLogger

        value = torch.ones((), device="cuda:1")
        with AsyncLogger("run") as logger, logger.timer("block"):
            logger.log(value, 0)
            logger.histogram("spread", value)
        assert logger.latest["loss"] == 1
        assert not torch._C._cuda_hasPrimaryContext(0)
    """)


def test_a_device_side_assert_loses_no_finished_step_and_invents_none(path):
    _, err = run_script(
        """
        import torch
        from asynclog import AsyncLogger

        table = torch.arange(500.0, device="cuda")
        indices = torch.arange(600, device="cuda")
        logger = AsyncLogger("run")
        for step in range(600):
            with logger.timer("block"):
                logger.log(table[indices[step : step + 1]], step)
            if step % 100 == 99:
                logger.image("sample", table.view(20, 25))
        torch.cuda.synchronize()
        """,
        status=1,
    )
    assert "AcceleratorError: CUDA error: device-side assert" in err, err
    assert tensorboard.scalars("run")["loss"] == [(step, step) for step in range(500)]
