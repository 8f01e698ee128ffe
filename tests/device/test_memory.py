"""The memory that media take: pinned buffers, and the temporaries for large tensors."""

import gc
import sys
import threading
import weakref
from collections import defaultdict, deque

import psutil
import pytest
import torch

from asynclog import AsyncLogger, AsyncLogWarning
from asynclog.device import pinned
from support.waiting import run_script

MiB = 2**20


@pytest.fixture
def pinned_bytes(monkeypatch):
    """Gives the size of the buffers that were allocated in the test, and are not yet freed."""
    allocate, alive = pinned._allocate, weakref.WeakKeyDictionary()

    def noting(size, device):
        buffer = allocate(size, device)
        alive[buffer.untyped_storage()] = size
        return buffer

    monkeypatch.setattr(pinned, "_allocate", noting)
    monkeypatch.setattr(pinned, "_free", defaultdict(deque))
    monkeypatch.setattr(pinned, "_writers", set())
    return lambda: sum(alive.values())


def log_images(logger, count, device="cpu"):
    """Of 3 MiB each."""
    for step in range(count):
        image = torch.full((3, 1024, 1024), step, dtype=torch.uint8, device=device)
        logger.image("sample", image, step)


def shades(memory):
    return [(image.pixels.min(), image.pixels.max()) for _, image in memory.media["sample"]]


def test_close_frees_only_what_no_device_can_write_to(fake_device, pinned_bytes, memory):
    logger, other = AsyncLogger(None), AsyncLogger(memory)
    log_images(logger, 20)
    finished = list(fake_device.events)
    log_images(other, 2)
    assert pinned_bytes() == 66 * MiB
    for event in finished:
        event.finish()
    assert logger.close() and pinned_bytes() == 6 * MiB
    fake_device.resume()
    assert other.close() and pinned_bytes() == 0
    assert shades(memory) == [(0, 0), (1, 1)]


def test_images_of_any_size_share_their_buffers(fake_device, pinned_bytes, logger, memory):
    fake_device.resume()
    generator = torch.Generator().manual_seed(0)
    for rows in (3000, 5000, 9001, 17_000):
        image = torch.randint(256, (rows, 1024), dtype=torch.uint8, generator=generator)
        logger.image("sample", image)
        assert logger.flush()
        assert (memory.media["sample"][-1][1].pixels[:, :, 0] == image.numpy()).all()
    assert pinned_bytes() <= 20 * MiB


def test_nothing_is_freed_after_the_device_has_failed(fake_device, pinned_bytes):
    logger = AsyncLogger(None)
    log_images(logger, 3)
    fake_device.finish()
    assert logger.flush()
    log_images(logger, 1)
    with pytest.warns(AsyncLogWarning, match="device has failed"):
        fake_device.fail()
        assert not logger.close()
    assert pinned_bytes() == 9 * MiB


@pytest.mark.parametrize("fake_transfer", ["kernel"])
def test_a_ring_is_never_freed(fake_device, pinned_bytes):
    with AsyncLogger(None) as logger:
        logger.log(torch.ones(()), 0)
        log_images(logger, 3)
        fake_device.resume()
    assert pinned_bytes() == 4 * MiB


def test_a_closed_logger_leaves_the_collector_no_page_to_free(fake_device, pinned_bytes):
    with AsyncLogger(None) as logger:
        logger.log(torch.ones(()), 0)
        log_images(logger, 3)
        fake_device.resume()
    fake_device.events.clear()
    gc.collect()  # a fake slot refers to itself
    assert pinned_bytes() == 4 * MiB


def queue_images_on_the_gpu(logger):
    log_images(logger, 1, "cuda")  # the first launch of each kernel waits
    torch.cuda._sleep(2 * 10**9)
    log_images(logger, 20, "cuda")
    assert logger.flush()


@pytest.mark.cuda
def test_close_gives_pinned_memory_back_to_the_system(pinned_bytes):
    logger = AsyncLogger(None)
    queue_images_on_the_gpu(logger)
    before, held = psutil.Process().memory_info().rss, pinned_bytes()
    assert logger.close()
    assert held >= 60 * MiB and pinned_bytes() <= 5 * MiB
    assert before - psutil.Process().memory_info().rss >= 50 * MiB


@pytest.mark.cuda
@pytest.mark.parametrize("busy_with", ["a kernel", "a capture", "another thread's capture"])
def test_close_frees_nothing_while_the_gpu_is_busy(pinned_bytes, memory, busy_with):
    logger, graph, total = AsyncLogger(memory), torch.cuda.CUDAGraph(), torch.zeros(1).cuda()
    queue_images_on_the_gpu(logger)
    held = pinned_bytes()
    if busy_with == "a kernel":
        torch.cuda._sleep(4 * 10**9)
        assert logger.close() and not torch.cuda.current_stream().query()
    else:
        with torch.cuda.graph(graph):
            total += 1
            if busy_with == "a capture":
                logger.close()
            else:
                closer = threading.Thread(target=logger.close)
                closer.start()
                closer.join()
        graph.replay()
        assert total.item() == 1
    assert pinned_bytes() == held
    assert shades(memory)[1:] == [(step, step) for step in range(20)]


@pytest.mark.cuda
@pytest.mark.parametrize("method", ["image", "histogram"])
def test_temporaries_on_the_gpu_are_in_proportion(method):
    values = torch.rand(3, 2930, 2930, device="cuda").transpose(1, 2)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with AsyncLogger(None) as logger:
        getattr(logger, method)("large", values)
    assert torch.cuda.max_memory_allocated() - before < 1.5 * values.nbytes


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_temporaries_on_the_host_are_in_proportion():
    script = """
        import re, torch
        from pathlib import Path
        from asynclog import AsyncLogger, SummaryWriter

        def kilobytes(field):
            return int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

        values = torch.ones(3, 3000, 3000, dtype=torch.uint8)
        logger, writer = AsyncLogger(None), SummaryWriter("run")
        for method in (logger.image, logger.histogram, writer.add_image, writer.add_histogram):
            method(method.__name__, values[:, :9, :9])
            method.__self__.flush()
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            before = kilobytes("VmRSS")
            method(method.__name__, values)
            method.__self__.flush()
            print((kilobytes("VmHWM") - before) * 1024 / values.nbytes)
    """
    out, _ = run_script(script, MALLOC_MMAP_THRESHOLD_="1000000")  # so that nothing freed is reused
    image, histogram, add_image, add_histogram = map(float, out.split())
    assert max(image, histogram, add_histogram) < 1.5
    assert add_image < 4  # with Pillow's copy, and the canvas that torch lays it on
