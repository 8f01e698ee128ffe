"""`to_host` and its `Pending`."""

import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from asynclog import to_host
from asynclog.device import downloads
from support.device import FakeDevice
from support.gpu import slow_kernel
from support.interrupts import each_point
from support.waits import no_syncs


@pytest.fixture(params=["cpu", "fake", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    if request.param == "fake":
        FakeDevice(monkeypatch)
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (0.1, torch.float64),
        (0.1, torch.float32),
        (1e30, torch.bfloat16),
        (-math.inf, torch.float16),
        (0.5, torch.float8_e4m3fn),
        (2**63 - 1, torch.int64),
        (True, torch.bool),
        (1 + 2j, torch.complex128),
    ],
)
def test_item_is_the_tensors_own_at_the_call(device, value, dtype, shape):
    tensor = torch.tensor(value, dtype=dtype).reshape(shape).to(device)
    expected, pending = tensor.item(), to_host(tensor)
    tensor.copy_(torch.zeros(shape, dtype=dtype))
    assert pending.item() == pending.result() == expected and pending.done()
    assert type(pending.item()) is type(expected)


def test_a_structure_as_it_is_at_the_call(device):
    weight = torch.arange(6.0, device=device).view(2, 3).requires_grad_()
    large = torch.arange(2**20, device=device)
    value = {"loss": weight.sum(), "parts": [weight.t(), large, large[:0]], "names": ["a"]}
    with no_syncs(device):
        pending = to_host(value)
        weight.detach().zero_(), large.zero_(), value["names"].clear()
        result = pending.result()
    transposed, counted, empty = result.pop("parts")
    assert result == {"loss": 15.0, "names": ["a"]}
    assert transposed.tolist() == [[0, 3], [1, 4], [2, 5]] and not transposed.requires_grad
    assert torch.equal(counted, torch.arange(2**20)) and empty.shape == (0,)


def test_numbers_lazy_views_and_inference_mode(device):
    assert to_host(0.5).item() == 0.5
    assert to_host(torch.tensor(1 + 2j, device=device).conj().imag).item() == -2
    with torch.inference_mode():
        inside = to_host([torch.ones((), device=device), torch.ones(2, device=device)])
    assert inside.result()[0] == 1 and inside.result()[1].tolist() == [1, 1]
    assert to_host(torch.full((), 2.0, device=device)).item() == 2


def test_a_copy_or_a_pickle_has_the_value(device):
    pending = to_host(torch.tensor(3, device=device))
    assert copy.deepcopy(pending).item() == pickle.loads(pickle.dumps(pending)).item() == 3


def test_mistakes_are_named():
    for wrong in (None, "loss", iter([]), torch.nn.Linear(1, 1)):
        with pytest.raises(TypeError, match="to_host takes a tensor"):
            to_host(wrong)
    with pytest.raises(ValueError, match="meta device"):
        to_host(torch.ones(1, device="meta"))
    with pytest.raises(TypeError, match="sparse"):
        to_host(torch.ones(1).to_sparse())
    with pytest.raises(ValueError, match=r"shape \(2,\): use result"):
        to_host(torch.ones(2)).item()
    with pytest.raises(TypeError, match="test its item"):
        bool(to_host(torch.tensor(False)))
    with pytest.raises(ValueError, match="a dict: use result"):
        to_host({"loss": torch.ones(())}).item()


def test_it_waits_for_its_own_copy_and_no_later_one(fake_device):
    first, second = to_host(torch.tensor(1.0)), to_host(torch.tensor(2.0))
    assert not first.done()
    assert first.item() == 1 and not second.done()
    fake_device.finish()
    assert second.done() and second.item() == 2


def test_kept_or_dropped_unread_they_hold_no_memory_once_they_have_arrived(fake_device):
    kept = []
    for step in range(50):
        kept.append(to_host(torch.tensor(step)))
        to_host(torch.tensor(-1))
        if step % 5 == 4:
            fake_device.finish()
    assert [pending.item() for pending in kept] == list(range(50))
    assert len(downloads._in_flight) + sum(map(len, downloads._spare_slots.values())) <= 20


def test_threads_may_share_them(device):
    def read(step):
        own = to_host(torch.full((), step, device=device))
        return own.item(), shared[step // 4].item()

    shared = [to_host(torch.full((), step, device=device)) for step in range(50)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read, range(200))) == [(step, step // 4) for step in range(200)]


def test_ctrl_c_anywhere_leaves_every_value_right(fake_device):
    def value(n):
        return [torch.tensor(n), torch.full((2,), n)]

    for n, point in enumerate(each_point()):
        earlier = to_host(value(n))
        fake_device.finish()
        point.run(lambda: to_host(value(-1)).result())
        later = to_host(value(n + 1))
        found = [(x, y.tolist()) for x, y in (earlier.result(), later.result())]
        assert found == [(n, [n, n]), (n + 1, [n + 1, n + 1])], point.where


@pytest.mark.cuda
@pytest.mark.parametrize("size", [1, 1000])
def test_on_a_gpu_it_waits_for_earlier_work_only(size):
    for _ in range(2):  # the first allocations may wait
        with torch.cuda.stream(torch.cuda.Stream()), no_syncs():
            x = torch.ones(size, device="cuda")
            earlier = slow_kernel(0.3)
            pending = to_host(x.add_(1))
            seen = [pending.done()]
            x.add_(1)
            later = slow_kernel(0.6)
            value = pending.result()
            seen += [earlier.query(), later.query()]
        torch.cuda.synchronize()
    assert seen == [False, True, False]
    assert torch.as_tensor(value).unique().tolist() == [2]


@pytest.mark.cuda
@pytest.mark.parametrize("size", [1, 10_000])
def test_a_tensor_of_another_stream_may_be_freed_at_once(size):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        x = torch.ones(size, device="cuda")
    torch.cuda.current_stream().wait_stream(side)
    slow_kernel(0.3)
    pending = to_host(x)
    del x
    with torch.cuda.stream(side):
        others = [torch.zeros(size, device="cuda") for _ in range(20)]
    assert torch.as_tensor(pending.result()).all() and not any(map(torch.any, others))
