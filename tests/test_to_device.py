"""`to_device` and `track(device=...)`. On the CPU, the meta device shows which tensors move."""

import dataclasses
import random
from collections import OrderedDict, UserList, defaultdict, deque, namedtuple
from collections.abc import Mapping
from contextlib import nullcontext
from types import MappingProxyType

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

from asynclog import AsyncLogError, to_device, to_host
from asynclog.device import uploads
from support.gpu import slow_kernel
from support.waiting import run_script
from support.waits import no_syncs

Pair = namedtuple("Pair", "x y")
SMALL, LARGE = 64, 2**20  # elements


@dataclasses.dataclass(frozen=True, slots=True)
class Sample:
    x: torch.Tensor
    name: str = "a"
    derived: torch.Tensor = dataclasses.field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "derived", self.x + 1)


class Wrapping(Mapping):
    def __init__(self, parts):
        self._parts = parts

    def __getitem__(self, key):
        return self._parts[key]

    def __iter__(self):
        return iter(self._parts)

    def __len__(self):
        return len(self._parts)


class Attributes(dict):
    def __init__(self, **parts):
        super().__init__(parts)
        self.__dict__ = self


class Image(torch.Tensor):
    pass


CONTAINERS = {
    "list": (lambda x: [1, x], lambda batch: batch[1]),
    "tuple": (lambda x: (x,), lambda batch: batch[0]),
    "nested": (lambda x: {"a": [{"b": (x,)}]}, lambda batch: batch["a"][0]["b"][0]),
    "named tuple": (lambda x: Pair(None, x), lambda batch: batch.y),
    "torch's named tuple": (lambda x: x.max(0), lambda batch: batch.values),
    "dataclass": (Sample, lambda batch: batch.derived),
    "OrderedDict": (lambda x: OrderedDict(a=x), lambda batch: batch["a"]),
    "defaultdict": (lambda x: defaultdict(list, a=x), lambda batch: batch["a"]),
    "read-only mapping": (lambda x: MappingProxyType({"a": x}), lambda batch: batch["a"]),
    "own mapping": (lambda x: Wrapping({"a": x}), lambda batch: batch["a"]),
    "attribute dict": (lambda x: Attributes(a=x), lambda batch: batch.a),
    "deque": (lambda x: deque([x], 3), lambda batch: batch[0]),
    "UserList": (lambda x: UserList([x]), lambda batch: batch[0]),
    "packed sequence": (lambda x: pack_sequence([x]), lambda batch: batch.data),
}


@pytest.fixture(params=["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def target(request):
    return request.param


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("name", CONTAINERS)
def test_a_container_keeps_its_type_and_its_source_is_left_alone(name, size, target):
    make, find = CONTAINERS[name]
    source = make(torch.ones(2, size))
    moved = to_device(source, target)
    assert type(moved) is type(source)
    assert find(moved).device.type == target and find(source).is_cpu
    assert find(moved).shape == find(source).shape


def test_containers_keep_what_else_they_have(target):
    x = torch.ones(2)
    assert to_device(defaultdict(list, a=x), target).default_factory is list
    assert to_device(deque([x], 3), target).maxlen == 3
    assert to_device(Sample(x, "b"), target).name == "b"
    assert to_device(pack_sequence([x]), target).batch_sizes.is_cpu


def test_a_tokenizers_batch(target):
    hf = pytest.importorskip("transformers")
    source = hf.BatchEncoding({"input_ids": torch.ones(2), "ids": ["a"]}, n_sequences=2)
    moved = to_device(source, target)
    assert type(moved) is hf.BatchEncoding and moved.n_sequences == 2 and moved.ids == ["a"]
    assert moved.input_ids.device.type == target and source.input_ids.is_cpu


def test_other_things_pass_through(target):
    others = [None, 1, "text", b"bytes", range(10**12), np.ones(2), torch.Size([1]), Sample]
    others += [nn.Linear(1, 1), Wrapping({"a": 1})]
    assert all(new is old for new, old in zip(to_device(others, target), others, strict=True))


def test_a_tensor_that_is_there_already_is_not_copied():
    x = torch.ones(2)
    assert to_device({"x": x}, "cpu")["x"] is x


@pytest.mark.parametrize(
    ("device", "error", "message"),
    [
        ("cdua", ValueError, "'cdua' is no device"),
        ("cuda:99", ValueError, "there is no device 'cuda:99'"),
        (torch.float16, TypeError, "not torch.float16"),
        (True, TypeError, "not True"),
        ([torch.ones(1)], TypeError, "device must be"),
    ],
)
def test_a_wrong_device_is_named_at_the_call(device, error, message, logger):
    with pytest.raises(error, match=message):
        to_device([], device)
    with logger.epoch(0) as epoch, pytest.raises(error, match=message):
        epoch.track([], device=device)


def test_what_is_no_batch_is_named_at_the_call():
    for loader in (DataLoader([1]), iter([])):
        with pytest.raises(TypeError, match="takes one batch"):
            to_device(loader, "cpu")
    with pytest.raises(TypeError, match=r"in a Linear: use its own \.to"):
        to_device(nn.Linear(1, 1), "cpu")


def test_track_moves_each_batch_and_fetches_none_early(logger, target):
    fetched = []

    def batches():
        for index in range(3):
            fetched.append(index)
            yield {"x": torch.ones(2), "index": index}

    with logger.epoch(0) as epoch:
        for batch in epoch.track(batches(), device=target):
            assert batch["x"].device.type == target and batch["index"] == fetched[-1]
    assert fetched == [0, 1, 2]


def test_compiled_code_may_call_both():
    @torch.compile(backend="eager")
    def step(batch):
        return to_host(2 * to_device(batch, "cpu")["x"].sum()).item()

    assert [step({"x": torch.full((2,), value)}) for value in (1.0, 2.0)] == [4, 8]


class Refilling:
    """Random batches, always in the same buffers."""

    def __init__(self, rows, pinned):
        self.buffers = [torch.empty(rows, n, pin_memory=pinned) for n in (256, 1)]

    def __iter__(self):
        for _ in range(12):
            yield [buffer.normal_() for buffer in self.buffers]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("source", ["shuffled", "pageable", "pinned", "small pinned"])
def test_training_is_the_same_bit_for_bit(logger, device, source, deterministic):
    def train(epoch=None):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(256, 64), nn.Dropout(), nn.Linear(64, 1)).to(device)
        optimizer, losses = torch.optim.Adam(model.parameters()), []
        loader = Refilling(
            8 if "small" in source else 4096, "pinned" in source and device == "cuda"
        )
        if source == "shuffled":
            rows = list(zip(torch.randn(1024, 256), torch.randn(1024, 1), strict=True))
            loader = DataLoader(rows, 128, shuffle=True)
        for x, y in epoch.track(loader, device=device) if epoch else loader:
            if device == "cuda":
                slow_kernel(0.02)
            loss = (model(x.to(device)) + torch.rand(()).item() - y.to(device)).square().mean()
            losses.append(to_host(loss) if epoch else loss.item())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        losses = [loss.item() for loss in losses] if epoch else losses
        return losses, [each.tolist() for each in model.parameters()], torch.rand(3).tolist()

    stock = train()
    with logger.epoch(0) as epoch:
        assert train(epoch) == stock


@pytest.mark.cuda
class TestOnAGpu:
    @pytest.fixture(params=["default stream", "side stream"], autouse=True)
    def stream(self, request):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()) if "side" in request.param else nullcontext():
            yield
        torch.cuda.synchronize()

    @pytest.mark.parametrize("pinned", [False, True])
    @pytest.mark.parametrize("size", [1, LARGE // 4, LARGE])
    def test_a_refilled_source_and_a_gpu_that_is_many_steps_behind(self, size, pinned):
        source = torch.empty(size, pin_memory=pinned)

        def run():
            busy = slow_kernel(1)
            with no_syncs():
                moved = [to_device(source.fill_(step), "cuda") for step in range(20)]
            source.fill_(-1)
            has_waited = busy.query()
            assert [x.unique().tolist() for x in moved] == [[step] for step in range(20)]
            return has_waited

        run()  # the first allocations may wait
        assert not run()

    @pytest.mark.parametrize("pinned", [False, True])
    @pytest.mark.parametrize("size", [1, 4 * LARGE, 8 * LARGE])
    def test_a_refilled_source_and_an_idle_gpu(self, size, pinned):
        source = torch.zeros(size, pin_memory=pinned)
        for step in range(5):
            source[-1] = step
            torch.cuda.synchronize()
            with no_syncs():
                moved = to_device(source, "cuda")
            source[-1] = -1
            assert moved[-1].item() == step

    @pytest.mark.parametrize("is_behind", [False, True])
    def test_values_and_strides_are_those_of_to(self, is_behind):
        choose = random.Random(0).choice
        views = [
            lambda x: x,
            lambda x: x.permute(0, 2, 3, 1),
            lambda x: x.contiguous(memory_format=torch.channels_last),
            lambda x: x.permute(3, 1, 2, 0)[::2, 1:],
            lambda x: x[:1].expand(5, -1, -1, -1),
            lambda x: x[:0],
            lambda x: x[0, 0, 0, 0],
            lambda x: x.conj(),
            lambda x: x[1:],
        ]
        dtypes = [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64]
        sources = []
        for _ in range(120):
            x = torch.randint(3, (4, 3, *choose([(2, 5), (64, 64), (384, 512)]))).to(choose(dtypes))
            sources.append(choose(views)(choose([x, x.pin_memory()])))
        slow_kernel(0.3 * is_behind)
        for source, moved in zip(sources, [to_device(x, "cuda") for x in sources], strict=True):
            expected = source.to("cuda")
            assert (moved.dtype, moved.stride()) == (expected.dtype, expected.stride())
            assert torch.equal(moved, expected)

    @pytest.mark.parametrize("size", [SMALL, LARGE])
    def test_subclasses_sparse_tensors_and_gradients(self, size):
        x, leaf = torch.ones(size, pin_memory=True), torch.ones(size, requires_grad=True)
        others = []
        slow_kernel(0.2)
        for _ in range(4):
            moved = to_device(leaf, 0)
            others.append(to_device([x.fill_(1).as_subclass(Image), x.to_sparse()], "cuda"))
            x.zero_()
            (2 * moved).sum().backward()
        for image, sparse in others:
            assert type(image) is Image and image.sum() == sparse.to_dense().sum() == size
        assert leaf.grad.unique().tolist() == [8]
        assert to_device(moved, "cuda") is moved and to_device(moved, "cpu").sum() == size

    @pytest.mark.parametrize("pinned", [False, True])
    @pytest.mark.parametrize("most_staged", [0, 2**25, 2**28])
    def test_a_host_that_runs_ahead_piles_nothing_up(self, most_staged, pinned, monkeypatch):
        monkeypatch.setattr(uploads, "_MAX_STAGED_BYTES", most_staged)
        source = torch.empty(4 * LARGE, pin_memory=pinned)
        firsts = torch.zeros(30, device="cuda")

        def peak(move):
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            for step in range(30):
                x = move(source.fill_(step), "cuda")
                slow_kernel(0.02)
                firsts[step] = x[-1]
            assert firsts.tolist() == list(range(30))
            return torch.cuda.max_memory_reserved()

        assert peak(to_device) - peak(torch.Tensor.to) <= 3 * source.nbytes

    @pytest.mark.parametrize("size", [SMALL, LARGE])
    def test_a_batch_that_is_used_on_another_stream(self, size):
        source, other, sums = torch.empty(size, pin_memory=True), torch.cuda.Stream(), []
        for step in range(12):
            x = to_device(source.fill_(step), "cuda")
            other.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(other):
                slow_kernel(0.02)
                sums.append(x.sum())
            x.record_stream(other)
        other.synchronize()
        assert [each.item() for each in sums] == [step * size for step in range(12)]

    def test_a_whole_dataset_takes_its_memory_only_once(self, monkeypatch):
        monkeypatch.setattr(uploads, "_HUGE_BYTES", 2**24)
        source = [torch.ones(8 * LARGE), torch.ones(8 * LARGE)]
        torch.cuda.reset_peak_memory_stats()
        before, moved = torch.cuda.memory_allocated(), to_device(source, "cuda")
        assert torch.cuda.max_memory_allocated() - before < 3 * source[0].nbytes
        assert all(x.is_cuda and x.all() for x in moved)

    def test_a_graph_capture_is_refused(self):
        x = torch.ones(1, device="cuda")
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            x += 1
            with pytest.raises(AsyncLogError, match="before each replay"):
                to_device(torch.ones(1), "cuda")
            with pytest.raises(AsyncLogError, match="after each replay"):
                to_host(x)


@pytest.mark.cuda
@pytest.mark.slow
def test_forked_workers_may_collect_batches_and_pendings_as_garbage():
    source = """
        import gc, torch
        from asynclog import AsyncLogger, to_device, to_host

        class Collecting(torch.utils.data.Dataset):
            def __len__(self):
                return 2

            def __getitem__(self, index):
                gc.collect()
                return to_host(torch.tensor(index)).item()

        def leave_garbage():
            torch.cuda._sleep(10**9)
            for size in (1, 2**20) * 4:
                batch = to_device(torch.ones(size), "cuda")
                garbage = [batch, to_host(batch), to_host(batch.sum())]
                garbage.append(garbage)

        gc.disable()
        assert to_device(torch.ones(1), "cuda").is_cuda  # it starts CUDA
        leave_garbage()
        loader = torch.utils.data.DataLoader(Collecting(), num_workers=1,
                                             multiprocessing_context="fork")
        with AsyncLogger(None) as logger:
            for index in range(3):
                with logger.epoch(index) as epoch:
                    print([x.item() for x in epoch.track(loader, device="cuda", quiet=True)])
                leave_garbage()
    """
    assert run_script(source)[0] == "[0, 1]\n" * 3
