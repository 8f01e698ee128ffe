"""The sums of any tensor, by the kernel and by torch ops, against Python's own arithmetic."""

import ctypes
import hashlib
import math
import struct
from array import array
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import asynclog
from asynclog.capture import extension
from asynclog.capture.validation import LOWEST_USUAL_ADDRESS
from asynclog.device import driver
from asynclog.watch import kernel, outputs, sums, torch_ops
from asynclog.watch.pieces import to_piece
from asynclog.watch.totals import Download, Totals, take_totals
from support.device import FakeDevice
from support.waits import no_syncs
from support.watching import (
    Block,
    Reference,
    assert_curves,
    batches,
    elements,
    largest,
    make,
    norm,
    plain_training,
    train,
)

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def totals_of(tensors, device, allows_kernel):
    tables = sums.Tables(allows_kernel, ["grad_max", "grad_zeros"])
    tables.gpu = torch.device("cuda", 0) if allows_kernel else None  # as after a first step
    taken = sums.Sums(tables, "grad", in_capture=False)
    with no_syncs(device):
        others = taken.add_usual(array("q", range(len(tensors))), tuple(tensors))
        taken.add([to_piece(tensors[at], at) for at in others])
        download = Download([taken])
    torch.get_device_module(device).synchronize()
    found = take_totals([download])["grad"]
    return Totals(*(column[found.layer.argsort()] for column in found))


@pytest.fixture
def measure(real_device, request):
    allows_kernel = request.node.callspec.params["real_device"] == "kernel"
    return partial(totals_of, device=real_device, allows_kernel=allows_kernel)


def check(totals, tensors):
    assert totals.size.tolist() == [x.numel() for x in tensors]
    assert totals.norm == pytest.approx([norm(x) for x in tensors], rel=1e-6, abs=0, nan_ok=True)
    np.testing.assert_array_equal(totals.largest, [largest(x) for x in tensors])
    dense = list(map(elements, tensors))
    assert (totals.nonzero + totals.nonfinite).tolist() == [int((x != 0).sum()) for x in dense]
    if totals.nonfinite.any():
        assert totals.nonfinite.tolist() == [int((~x.isfinite()).sum()) for x in dense]
    assert totals.is_finite == all(x.isfinite().all() for x in dense)


@pytest.mark.parametrize("is_finite", [False, True])
@pytest.mark.parametrize("dtype", FLOATS)
def test_any_length_at_any_offset(real_device, measure, dtype, is_finite):
    torch.manual_seed(0)
    values = torch.randn(70_000).relu()
    for spoiler in (math.nan, math.inf, -math.inf):
        values[torch.randint(len(values), (40,))] = spoiler
    values[:12] = torch.tensor([1, -2, math.nan, 0, 3, math.inf, 4, -5, 0, 6, 7, -8])
    values = (values.nan_to_num(1, 2, -3) if is_finite else values).to(real_device, dtype)
    lengths = [0, 1, 2, 7, 8, 9, 255, 1024, 4099, 32_767, 32_768, 32_769, 65_543]
    tensors = [values[start : start + length] for start in (0, 1, 3, 7) for length in lengths]
    check(measure(tensors), tensors)


@pytest.mark.parametrize("dtype", FLOATS)
def test_no_norm_overflows_and_none_of_float32_underflows(real_device, measure, dtype):
    info = torch.finfo(dtype)
    tiny = 1e-150 if dtype is torch.float64 else info.smallest_normal
    top = info.max / 1e3 if dtype is torch.float64 else info.max
    sizes = [top, top / 1e3, top**0.5, top**0.5 / 3, tiny, tiny / 4, tiny**0.5]
    tensors = [torch.full((5_000,), -size, dtype=dtype).to(real_device) for size in sizes]
    tensors.append(torch.cat(tensors))
    check(measure(tensors), tensors)


def test_tensors_of_every_layout_and_many_to_a_call(real_device, measure):
    torch.manual_seed(0)
    x = torch.randn(4, 6, 5, 3, device=real_device)
    places = torch.tensor([[3, 1, 3, 0, 1], [2, 0, 2, 2, 1]], device=real_device)
    values = torch.tensor([1.0, 2, -1, 4, 5], device=real_device)
    tensors = [
        x.contiguous(memory_format=torch.channels_last),
        x.transpose(0, 2),
        x[:, ::2],
        x[0, 0, 0, 0],
        x[:1].expand(3, -1, -1, -1),
        torch.complex(x, x).conj().imag,
        torch.nn.Parameter(x.half()),
        torch.sparse_coo_tensor(places, values, (5, 3), check_invariants=False),
        torch.sparse_coo_tensor(places[:1], x[0, :5, 0], (9, 3), check_invariants=False),
        torch.sparse_coo_tensor(places[:, :0], values[:0], (5, 3), check_invariants=False),
        *(x.flatten()[: size + 1].to(FLOATS[size % 2]) for size in range(350)),
    ]
    check(measure(tensors), tensors)


def test_float8_and_complex_tensors(real_device, measure):
    x = torch.tensor([3.0, -4.0], device=real_device)
    totals = measure([x.to(torch.float8_e4m3fn), torch.complex(x, x.flip(0))])
    assert totals.norm == pytest.approx([5, 5 * 2**0.5])
    assert totals.largest.tolist() == [4, 5]


def test_counts_are_exact_past_what_float32_can_count(real_device, measure):
    size = 2**32 + 5 if real_device == "cuda" else 2**24 + 5
    ones = torch.ones(size, dtype=torch.bfloat16, device=real_device)
    ones[-1], ones[-2], ones[0] = 0, 3, 0
    totals = measure([ones])
    assert (totals.nonzero, totals.largest) == (size - 2, 3)
    assert totals.norm == pytest.approx(math.sqrt(size - 3 + 9), rel=1e-12)


@pytest.mark.parametrize("spoiler", [1, math.inf, math.nan])
def test_torch_ops_take_large_and_many_tensors_a_part_at_a_time(monkeypatch, spoiler):
    monkeypatch.setattr(torch_ops, "_MOST_ON_THE_HOST", 100)
    torch.manual_seed(0)
    tensors = [torch.randn(size).relu() for size in (60, 60, 30, 100, 101, 350, 1)]
    tensors.append(torch.randn(2, 5, 6, 7).contiguous(memory_format=torch.channels_last))
    tensors[1][7] = tensors[5][220:222] = spoiler
    check(totals_of(tensors, "cpu", False), tensors)


@pytest.mark.parametrize("spoiler", [1, math.inf, math.nan])
def test_a_device_without_float64(monkeypatch, spoiler):
    monkeypatch.setattr("asynclog.device.devices.widest_float", lambda _: torch.float32)
    tensors = [torch.tensor([3.0, spoiler, 0, -4]) * factor for factor in (1, 1e30)]
    check(totals_of(tensors, "cpu", False), tensors)


def test_a_tensor_that_is_none_has_no_row(real_device, measure):
    tensors = [None, *torch.ones(3, 4, device=real_device), *[None] * 400]
    tensors[300] = torch.full((70_000,), 2.0, device=real_device)
    totals = measure(tensors)
    assert totals.layer.tolist() == [1, 2, 3, 300]
    check(totals, [x for x in tensors if x is not None])


@pytest.mark.cuda
@pytest.mark.parametrize("uses_extension", ["1", "0"])
def test_the_kernel_does_the_work(monkeypatch, uses_extension):
    launches, launch = [], driver.Launcher.launch
    monkeypatch.setenv("ASYNCLOG_EXTENSION", uses_extension)
    monkeypatch.setattr(torch_ops, "rows_of", lambda *_: pytest.fail("it fell back"))
    monkeypatch.setattr(driver.Launcher, "launch", lambda *x: launches.append(launch(*x)))
    tensors = [torch.ones(9, device="cuda", dtype=FLOATS[at % 3]) for at in range(500)]
    assert totals_of(tensors, "cuda", True).norm.tolist() == [3] * 500
    assert len(launches) == (0 if extension.is_in_use() else 3)


@pytest.mark.filterwarnings("ignore:.*leaves out the output")
def test_rows_run_out_in_any_step_and_inside_a_transform(real_device, logger, history, monkeypatch):
    monkeypatch.setattr(sums.Tables.__init__, "__defaults__", (1,))
    (model, optimizer), data = make(real_device), batches(3, real_device)
    logger.watch(model, optimizer, outputs=Block)
    for step, x in enumerate(data):
        train(logger, model, optimizer, [x], step)
        torch.func.grad(model)(x)
    assert_curves(history(), plain_training(data).curves())


class FakeDriver:
    """It notes each launch's blocks, threads, first row and tensors, and runs nothing."""

    def __init__(self, monkeypatch):
        self.launches, self.state = [], FakeDevice(monkeypatch, "kernel").kernel
        self._handle = ctypes.c_void_p(self.state.context)
        launch = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)(self._launch)
        self.state.library.cuLaunchKernelEx = launch

    def kernel(self, index=-1, stream=0):
        module = SimpleNamespace(
            index=index,
            context=self._handle,
            functions={"add_tensors": self._handle},
            call=driver.call,
        )
        return kernel.Kernel(module, stream)

    def _launch(self, config, function, arguments, extra):
        start = ctypes.c_void_p.from_address(arguments).value
        rows, count = struct.unpack("2Q", ctypes.string_at(start, 16))
        tensors = list(struct.iter_unpack("QqII", ctypes.string_at(start + 16, 24 * count)))
        config = driver.LaunchConfig.from_address(config)
        self.launches.append((config.grid[0], config.block[0], rows, tensors))
        return self.state.status


@pytest.fixture(params=["Python", "extension"])
def fake_driver(request, monkeypatch):
    if request.param == "Python":
        monkeypatch.setenv("ASYNCLOG_EXTENSION", "0")
    elif extension.is_in_use():
        monkeypatch.setattr(kernel.Kernel, "_launch", lambda *_: pytest.fail("it fell back"))
    else:
        pytest.skip("needs the extension")
    return FakeDriver(monkeypatch)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_what_the_kernel_is_told(fake_driver, device):
    x = torch.ones(2, 3, 4, 5, device=device)
    tensors = (
        None,
        torch.nn.Parameter(torch.ones(32_769, device=device)),
        x.bfloat16().contiguous(memory_format=torch.channels_last),
        x.double(),
        x.half()[1, 2, 3, 4],
    )
    sizes, others = fake_driver.kernel(x.get_device()).add(4800, tensors, 1)
    assert (array("q", sizes).tolist(), others) == ([-1, 32_769, 120, -1, 1], [3])
    described = [
        (0, -1, 0, 0),
        (tensors[1].data_ptr(), 32_769, 0, 0),
        (tensors[2].data_ptr(), 120, 2, 2),
        (0, -1, 3, 0),
        (tensors[4].data_ptr(), 1, 3, 1),
    ]
    assert fake_driver.launches == [(4, 256, 4800, described)]


def test_a_gpu_that_is_not_the_current_one_gets_the_same_launch(fake_driver):
    state, contexts = fake_driver.state, []

    def push(context):
        contexts.append(state.context)
        state.context = context.value

    state.library.cuCtxPushCurrent_v2 = push
    state.library.cuCtxPopCurrent_v2 = lambda _: setattr(state, "context", contexts.pop())
    state.context = other = state.context + 1
    fake_driver.kernel().add(4800, (x := torch.ones(9),), 1)
    assert fake_driver.launches == [(1, 256, 4800, [(x.data_ptr(), 9, 0, 0)])]
    assert state.context == other


def test_many_tensors_take_few_launches(fake_driver):
    tensors = [torch.ones(at + 1) for at in range(400)]
    tensors[200] = tensors[200].double()
    sizes, others = fake_driver.kernel().add(4800, tuple(tensors), 1)
    assert (array("q", sizes).tolist(), others) == ([*range(1, 201), -1, *range(202, 401)], [200])
    found = [(blocks, rows, described[0][1]) for blocks, _, rows, described in fake_driver.launches]
    assert found == [(168, 4800, 1), (167, 4800 + 168 * 48, 169), (64, 4800 + 336 * 48, 337)]


@pytest.mark.filterwarnings("ignore:.*(prototype|beta)")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_kernel_is_told_of_no_memory_that_is_unsafe_to_read(fake_driver, device):
    x, freed = torch.ones(4, 4, device=device), torch.ones(4, 4, device=device)
    view = freed[2:]
    freed.untyped_storage().resize_(0)
    with FakeTensorMode():
        fake = torch.ones(4, device=device)
    tensors = (
        freed,
        view,
        fake,
        x[:0],
        x[:, ::2],
        x[:, :2],
        x[0].expand(4, 4),
        x.as_strided((2, 2), (1, 1)),
        x.to_sparse(),
        x.to_sparse_csr(),
        x.to("meta"),
        x.int(),
        x.cfloat(),
        x.to(torch.float8_e4m3fn),
        x.as_subclass(type("Subclass", (torch.Tensor,), {})),
        torch.nested.nested_tensor([x[0], x[1, :2]]),
        torch._efficientzerotensor((4,), device=device),
        torch.nn.UninitializedParameter(device=device),
        *[x.cpu()] * x.is_cuda,
    )

    def unsafe(tensors, index=x.get_device()):  # noqa: B008
        _, others = fake_driver.kernel(index).add(0, tensors, LOWEST_USUAL_ADDRESS)
        return not fake_driver.launches and others == list(range(len(tensors)))

    def inside_a_transform(row):
        assert unsafe((row,))
        return row

    assert unsafe(tensors)
    assert unsafe((x,), index=x.get_device() + 1)
    torch.vmap(inside_a_transform)(x)


def test_the_extension_launches_only_on_its_own_stream_and_context(monkeypatch):
    if not extension.is_in_use():
        pytest.skip("needs the extension")
    fake, call = FakeDriver(monkeypatch), (4800, (torch.ones(9),), 1)
    assert fake.kernel(stream=7).try_launch(*call) is None
    fake.state.context += 1
    assert fake.kernel().try_launch(*call) is None
    assert not fake.launches
    fake.state.context -= 1
    assert fake.kernel().try_launch(*call) == (struct.pack("q", 9), [])
    fake.state.status = 1
    assert fake.kernel().try_launch(*call) is None


@pytest.mark.cuda
@pytest.mark.parametrize("rows", [5, 1000])
@pytest.mark.parametrize("odd", [None, "stream", "strides"])
def test_outputs_that_continue_a_pass_take_one_call(logger, history, monkeypatch, odd, rows):
    def run(block, x):
        if odd != "stream" or block is not model.blocks[2]:
            return block(x)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x = block(x)
        torch.cuda.current_stream().wait_stream(side)
        return x

    monkeypatch.setattr(sums.Tables.__init__, "__defaults__", (rows,))
    slow, see, side = [], outputs.Outputs.see, torch.cuda.Stream()
    monkeypatch.setattr(outputs.Outputs, "see", lambda *x: slow.append(x[1]) or see(*x))
    model, optimizer = make("cuda", depth=6, run=run)
    if odd == "strides":
        model.blocks[2].register_forward_hook(lambda *x: x[2].repeat_interleave(2, 1)[:, ::2])
    reference = Reference(model, Block)
    logger.watch(model, optimizer, outputs=Block)
    for logger.step, batch in enumerate(batches(3, "cuda")):
        optimizer.zero_grad()
        for x in batch.chunk(2):
            model(x).backward()
        reference.before(logger.step)
        optimizer.step()
        reference.after(logger.step)
    assert_curves(history(), reference.curves())
    if extension.is_in_use() and (odd, rows) == (None, 1000):
        assert slow == [0] * 6


@pytest.mark.parametrize("source", sorted(Path(asynclog.__file__).parent.rglob("*.cu")), ids=str)
def test_the_ptx_is_built_from_todays_source(source):
    digest = hashlib.sha256(source.read_bytes()).hexdigest()
    assert digest in source.with_suffix(".ptx").read_text()[:200], "run scripts/build-kernels"
