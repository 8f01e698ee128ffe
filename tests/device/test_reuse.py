"""A tensor may be freed right after the call, whichever stream made it."""

import gc
import weakref
from functools import partial

import pytest
import torch

from asynclog import AsyncLogger, SummaryWriter
from asynclog.device import reuse
from asynclog.device.ring import RELEASE_EVERY
from support import tensorboard
from support.interrupts import each_point
from support.waiting import run_script

LARGE = reuse.MAX_HELD_BYTES  # elements


@pytest.fixture(params=["kernel", "events"])
def fake_transfer(request):
    return request.param


def log_and_free(logger, step, size=1):
    """Gives a weak reference to the storage."""
    whole = torch.full((size,), float(step))
    logger.log(whole[0], step)
    return weakref.ref(whole.untyped_storage())


def test_a_storage_is_held_until_its_value_has_arrived(fake_device, memory):
    with AsyncLogger(memory) as logger:
        storages = [log_and_free(logger, step) for step in range(4)]
        fake_device.finish(copies=2)
        with pytest.warns(match="2 calls wait"):
            logger.flush(timeout=0.2)
        assert [each() is not None for each in storages] == [False, False, True, True]
        storages += [log_and_free(logger, step) for step in range(4, 40)]
        assert [each() is not None for each in storages] == [False] * 2 + [True] * 38
        fake_device.resume()
    assert not any(each() is not None for each in storages)
    assert memory.history["loss"] == [(step, step) for step in range(40)]


@pytest.mark.parametrize("fake_transfer", ["kernel"])
def test_few_are_held_once_the_device_keeps_up(fake_device, logger):
    storages = [log_and_free(logger, step) for step in range(50)]
    fake_device.resume()
    storages += [log_and_free(logger, step) for step in range(50, 100)]
    assert sum(each() is not None for each in storages) < 16


@pytest.mark.parametrize("fake_transfer", ["kernel"])
def test_python_holds_nothing_that_the_device_has_read_already(fake_device, memory, monkeypatch):
    monkeypatch.setenv("ASYNCLOG_EXTENSION", "0")
    monkeypatch.setattr(reuse, "protect", None)
    fake_device.resume()
    with AsyncLogger(memory) as logger:
        assert all(log_and_free(logger, step, [1, LARGE][step % 2])() is None for step in range(4))
    assert memory.history["loss"] == [(step, step) for step in range(4)]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_call_that_ctrl_c_leaves_queued_keeps_its_memory(fake_device, logger, history):
    log_and_free(logger, 0)
    is_held, storages = {}, []
    for step, point in enumerate(each_point(), 1):
        value = torch.tensor(float(step))
        storages.append(storage := weakref.ref(value.untyped_storage()))
        point.run(partial(logger.log, value, step))
        del value
        is_held[step] = storage() is not None
    fake_device.resume()
    queued = [step for step, _ in history()["loss"][1:]]
    assert queued and all(is_held[step] for step in queued)
    assert not any(each() is not None for each in storages)


def test_a_signal_handler_protects_only_what_it_logs(fake_device, logger, monkeypatch):
    """The handler may be on another stream."""
    protected = []
    monkeypatch.setattr(reuse, "protect", protected.append)

    def handler():
        before = len(protected)
        logger.log(0.5, 0, name="handler")
        assert len(protected) == before

    log_and_free(logger, 0, LARGE)
    for point in each_point(handler):
        protected.clear()
        point.run(partial(logger.log, torch.ones(LARGE)[0], 1))
        assert len(protected) == 1
    fake_device.resume()


@pytest.mark.parametrize("fake_transfer", ["kernel"])
def test_letting_go_in_the_middle_of_letting_go(fake_device, logger):
    """As a signal handler does, or a `flush` on another thread."""
    release_storages, unread = logger._pipeline._ring.release_storages, []

    def handler():
        release_storages()
        unread.append(log_and_free(logger, 1))

    for point in each_point(handler):
        unread.clear()
        for _ in range(3):
            log_and_free(logger, 0)
        fake_device.finish()
        point.run(release_storages)
        assert all(each() is not None for each in unread)
    fake_device.resume()


def test_a_large_storage_is_not_held(fake_device, logger, monkeypatch):
    protected = []
    monkeypatch.setattr(reuse, "protect", lambda tensor: protected.append(tensor.item()))
    assert all(log_and_free(logger, step, LARGE)() is None for step in range(3))
    assert protected == [0, 1, 2]
    fake_device.resume()


def test_no_graph_is_kept_alive(fake_device, logger):
    class Saved:
        pass

    for step in range(3):
        loss = torch.ones((), requires_grad=True) * 2
        loss.grad_fn.metadata["saved"] = saved = Saved()
        alive = weakref.ref(saved)
        logger.log(loss, step)
        logger.log({"view": loss.view(1), "other": loss}, step, weight=loss)
        logger.log({"a": loss, "b": 1}, step)
        with pytest.raises(TypeError):
            logger.log({"a": loss, "b": 1j}, step)
        del loss, saved
        gc.collect()
        assert alive() is None
    fake_device.resume()


def race_with_a_side_stream(log, size, steps=4):
    """Each tensor is made on a side stream, which takes its memory again before it can be read."""
    side = torch.cuda.Stream()
    for step in range(steps):
        with torch.cuda.stream(side):
            made = torch.full((size,), float(step), device="cuda")
        torch.cuda.current_stream().wait_stream(side)
        torch.cuda._sleep(50_000_000)
        log(made, step)
        del made
        with torch.cuda.stream(side):
            others = [torch.full((size,), -1.0, device="cuda") for _ in range(4)]
        torch.cuda.synchronize()
        del others


CALLS = {
    "scalar": lambda x: {"a/0": x[0]},
    "several": lambda x: {"a": dict(zip("01234", x[:5], strict=True))},
    "vector": lambda x: {"a": x[:2]},
    "strided": lambda x: {"a": x[:4:2]},
    "negated twice": lambda x: {"a/0": torch._neg_view(x.neg_()[0])},
    "beside text": lambda x: {"a/0": x[0], "note": "text"},
}


@pytest.mark.cuda
@pytest.mark.parametrize("transfer", ["kernel", "events"])
@pytest.mark.parametrize("size", [8, LARGE])
@pytest.mark.parametrize("call", CALLS)
def test_a_side_streams_tensor_that_is_freed_at_once(memory, transfer, size, call):
    with AsyncLogger(memory, transfer=transfer) as logger:
        race_with_a_side_stream(lambda x, step: logger.log(CALLS[call](x), step), size)
    assert memory.history["a/0"] == [(step, step) for step in range(4)]


@pytest.mark.cuda
def test_a_negated_view_is_protected_through_a_plain_one(logger, history, monkeypatch):
    recorded, record_stream = [], torch.Tensor.record_stream

    def spy(tensor, stream):
        recorded.append((tensor.is_neg(), tensor.untyped_storage().data_ptr()))
        record_stream(tensor, stream)

    monkeypatch.setattr(torch.Tensor, "record_stream", spy)
    whole = torch.tensor(2j, device="cuda")
    storage = weakref.ref(whole.untyped_storage())
    logger.log(whole.conj().imag, 0)
    assert recorded == [(False, whole.data_ptr())]
    del whole
    assert history() == {"loss": [(0, -2)]} and storage() is None


@pytest.mark.cuda
def test_the_same_for_media_and_the_drop_in(logger, memory):
    race_with_a_side_stream(lambda x, step: logger.histogram("a", x, step), 64)
    assert logger.flush()
    assert [(each.min, each.max) for _, each in memory.media["a"]] == [(s, s) for s in range(4)]
    with SummaryWriter("run") as writer:
        race_with_a_side_stream(lambda x, step: writer.add_scalar("a", x, step), 1)
    assert tensorboard.scalars("run")["a"] == [(step, step) for step in range(4)]


@pytest.mark.cuda
def test_the_asynchronous_allocator_gives_right_values_and_no_warning():
    _, err = run_script(
        """
        import warnings
        import torch
        from asynclog import AsyncLogger
        from asynclog.sinks import Memory
        from device.test_reuse import LARGE, race_with_a_side_stream

        warnings.simplefilter("error", UserWarning)
        assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
        for transfer in ("kernel", "events"):
            for size in (1, LARGE):
                with AsyncLogger(memory := Memory(), transfer=transfer) as logger:
                    race_with_a_side_stream(lambda x, step: logger.log(x[0], step), size)
                    for step, stream in enumerate([None, torch.cuda.Stream()], 4):
                        with torch.cuda.stream(stream):
                            x = torch.full((size,), float(step), device="cuda")
                            logger.log(x[0], step)
                            logger.histogram("spread", x, step)
                assert memory.history["loss"] == [(step, step) for step in range(6)]
        """,
        PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync",
    )
    assert "record_stream" not in err


@pytest.mark.cuda
def test_device_memory_stays_flat(logger, history):
    allocated = []
    for _ in range(200):
        logger.log({"a": torch.ones((), device="cuda"), "b": torch.ones(LARGE, device="cuda")[0]})
        torch.cuda.synchronize()
        allocated.append(torch.cuda.memory_allocated())
    smallest_block = 512  # of torch's allocator
    assert max(allocated) - allocated[0] < RELEASE_EVERY * smallest_block
    assert len(history()["a"]) == 200


@pytest.mark.cuda
@pytest.mark.parametrize("transfer", ["kernel", "events"])
def test_held_outputs_do_not_disturb_the_compilers_cuda_graphs(memory, transfer):
    from torch._inductor.cudagraph_trees import get_manager

    def train(logger):
        torch.compiler.reset()
        weight = torch.ones(8, device="cuda", requires_grad=True)
        forward = torch.compile(lambda x: ((weight * x).sum(), x * 2), mode="reduce-overhead")
        for step in range(30):
            loss, doubled = forward(torch.full((8,), float(step), device="cuda"))
            if logger:
                torch.cuda._sleep(step % 3 * 10**7)
                logger.log({"loss": loss, "doubled": doubled[0]}, step)
                logger.histogram("spread", doubled, step)
            del doubled
            loss.backward()
            weight.grad = None
        return get_manager(0, create_if_none_exists=False).new_graph_id().id

    with AsyncLogger(memory, transfer=transfer) as logger:
        assert train(logger) == train(None) > 0  # how many graphs were recorded
    assert memory.history["loss"] == [(step, 8 * step) for step in range(30)]
    assert memory.history["doubled"] == [(step, 2 * step) for step in range(30)]
