"""The sums of any tensor, by the kernel and by torch ops, against Python's own arithmetic."""

import hashlib
import math
from pathlib import Path

import numpy as np
import pytest
import torch

import asynclog
from asynclog.watch import kernel, sums
from asynclog.watch.sums import to_piece
from support.waits import no_syncs
from support.watching import elements, largest, norm

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


@pytest.fixture
def measure(real_device, request):
    def totals(tensors):
        taken = sums.Sums(allows_kernel=request.node.callspec.params["real_device"] == "kernel")
        with no_syncs(real_device):
            taken.add([to_piece(tensor, layer) for layer, tensor in enumerate(tensors)])
        found = sums.to_totals([each._replace(sums=each.sums.cpu()) for each in taken.tables])
        return sums.Totals(*(column[found.layer.argsort()] for column in found))

    return totals


def check(totals, tensors):
    assert totals.size.tolist() == [x.numel() for x in tensors]
    assert totals.norm == pytest.approx([norm(x) for x in tensors], rel=1e-6, abs=0, nan_ok=True)
    np.testing.assert_array_equal(totals.largest, [largest(x) for x in tensors])
    dense = list(map(elements, tensors))
    assert totals.nonzero.tolist() == [int(x[x.isfinite()].count_nonzero()) for x in dense]
    assert totals.nans.tolist() == [int(x.isnan().sum()) for x in dense]
    assert totals.infinities.tolist() == [int(x.isinf().sum()) for x in dense]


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


@pytest.mark.cuda
def test_the_kernel_does_the_work_in_few_launches(monkeypatch):
    launches, launch = [], kernel.launch
    monkeypatch.setattr(sums, "_sum_by_torch", lambda *_: pytest.fail("it fell back"))
    monkeypatch.setattr(kernel, "launch", lambda *x: launches.append(launch(*x)))
    taken = sums.Sums(allows_kernel=True)
    taken.add([to_piece(x, 0) for x in torch.ones(500, 9, device="cuda")])
    assert len(launches) == 3
    assert np.all(taken.tables[0].sums[:, sums.SQUARES].cpu().numpy() == 9)


@pytest.mark.parametrize("source", sorted(Path(asynclog.__file__).parent.rglob("*.cu")), ids=str)
def test_the_ptx_is_built_from_todays_source(source):
    digest = hashlib.sha256(source.read_bytes()).hexdigest()
    assert digest in source.with_suffix(".ptx").read_text()[:200], "run scripts/build-kernels"
