"""The frameworks' batches: which go through our upload, and that training stays the same."""

import dataclasses
from collections import deque
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from asynclog import AsyncLogger, find_syncs
from asynclog.integrations import options
from asynclog.syncs.hooks import DebugMode
from support.gpu import slow_kernel
from support.waits import Waits

accelerate = pytest.importorskip("accelerate")
hf = pytest.importorskip("transformers")
pl = pytest.importorskip("lightning.pytorch")

from asynclog.integrations.accelerate import AsyncLogTracker, log_in_background, set_uploads  # noqa: E402
from asynclog.integrations.lightning import AsyncLogCallback  # noqa: E402
from asynclog.integrations.transformers import AsyncLogTrainer, AsyncLogTrainerMixin  # noqa: E402

STEPS, ROWS, WIDTH = 8, 32, 2**13 + 1  # a batch is just large enough for a side stream


@pytest.fixture(autouse=True)
def fresh_state():
    accelerate.state.GradientState._reset_state()
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    set_uploads(False)  # other tests may not have ended their training
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert accelerate.data_loader.send_to_device is accelerate.utils.send_to_device


@pytest.fixture
def uploaded(monkeypatch):
    """Takes the CPU for a GPU, and lists the tensors that are uploaded, each once."""
    tensors = []

    def note(tensor):
        if not any(tensor is each for each in tensors):
            tensors.append(tensor := tensor.detach())
        return tensor

    monkeypatch.setattr(options, "check_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(options, "upload", lambda batch, _, map_tensors: map_tensors(batch, note))
    return tensors


class Refilling:
    """A loader that gives each batch in the same buffer, which is pinned if it can be."""

    def __init__(self, device):
        self.buffer = torch.empty(ROWS, WIDTH, pin_memory=device == "cuda")

    def __len__(self):
        return STEPS

    def __iter__(self):
        return ({"x": self.buffer.normal_()} for _ in range(STEPS))


class Stream(IterableDataset):
    def __iter__(self):
        return ({"x": torch.randn(WIDTH)} for _ in range(STEPS * ROWS))


def rows():
    return [{"x": x} for x in torch.randn(STEPS * ROWS, WIDTH)]


def collate(rows):
    return hf.BatchEncoding({"x": torch.stack([row["x"] for row in rows])})


class Net(nn.Module):
    """On a GPU it falls behind the host, and counts the waits of the steps in the middle."""

    def __init__(self, waits=None):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(WIDTH, 8), nn.Dropout(), nn.Linear(8, 1))
        self.waits, self.calls = waits, 0

    def forward(self, x):
        self.calls += 1
        if x.is_cuda:
            slow_kernel(0.02)
            self.waits.start() if 3 <= self.calls < STEPS - 1 else self.waits.stop()
        return {"loss": self.layers(x).square().mean()}


def with_trainer(net, device, source, logger, kind=AsyncLogTrainer, resume=None, **options):
    class Custom(kind if logger else hf.Trainer):
        def get_train_dataloader(self):
            return Refilling(device) if source == "refilled" else super().get_train_dataloader()

    args = hf.TrainingArguments(
        "output",
        use_cpu=device == "cpu",
        max_steps=STEPS,
        per_device_train_batch_size=ROWS,
        per_device_eval_batch_size=ROWS,
        save_steps=STEPS // 2,
        save_strategy="no" if device == "cuda" else "steps",
        report_to="none",
        disable_tqdm=True,
    )
    data = Stream() if source == "dispatched" else rows()
    options |= {"async_logger": logger} if logger else {}
    trainer = Custom(net, args, train_dataset=data, data_collator=collate, **options)
    trainer.train(resume)
    return trainer


def with_accelerate(net, device, source, logger, **options):
    by_tracker = source == "dispatched" and logger
    tracker = AsyncLogTracker(logger, **options) if by_tracker else None
    accelerator = accelerate.Accelerator(cpu=device == "cpu", log_with=tracker)
    accelerator.init_trackers("project")
    if source == "refilled":
        buffer = Refilling(device).buffer
        loader = DataLoader(range(STEPS), collate_fn=lambda _: {"x": buffer.normal_()})
    else:
        loader = DataLoader(Stream() if source == "dispatched" else rows(), ROWS)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    net, optimizer, loader = accelerator.prepare(net, optimizer, loader)
    if logger and not by_tracker:
        log_in_background(accelerator, **options)
    for batch in loader:
        optimizer.zero_grad()
        accelerator.backward(net(**batch)["loss"])
        optimizer.step()
    accelerator.end_training()


class Module(pl.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch):
        return self.net(**batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def with_lightning(net, device, source, logger, kind=Module, datamodule=None, **options):
    trainer = pl.Trainer(
        accelerator=device,
        devices=1,
        max_steps=STEPS,
        logger=False,
        callbacks=[AsyncLogCallback(logger, **options)] if logger else [],
        enable_progress_bar=False,
        enable_checkpointing=False,
    )
    loader = DataLoader(Stream() if source == "dispatched" else rows(), ROWS)
    if source == "refilled":  # Lightning's own copy from a pinned buffer would race with the refill
        loader = Refilling(device if logger else "cpu")
    trainer.fit(kind(net), datamodule or loader)
    assert "batch_to_device" not in vars(trainer.strategy)


each_framework = pytest.mark.parametrize("train", [with_trainer, with_accelerate, with_lightning])
each_source = pytest.mark.parametrize("source", ["loaded", "dispatched", "refilled"])


def outcome(train, device, source, logger, **options):
    with Waits() if device == "cuda" else nullcontext() as waits:
        train(net := Net(waits), device, source, logger, **options)
    return ([each.tolist() for each in net.parameters()], torch.rand(3).tolist()), waits


@each_framework
@each_source
def test_each_batch_is_uploaded_by_default_and_training_is_the_same(
    train, source, logger, uploaded
):
    stock = outcome(train, "cpu", source, None)
    assert outcome(train, "cpu", source, logger, uploads=False) == stock and not uploaded
    with AsyncLogger(None) as another:
        assert outcome(train, "cpu", source, another) == stock
    assert [each.shape for each in uploaded if each.ndim == 2][:STEPS] == [(ROWS, WIDTH)] * STEPS


@pytest.mark.cuda
@each_framework
@each_source
def test_on_a_gpu_no_batch_waits_and_the_weights_are_the_same(train, source, logger, deterministic):
    stock, _ = outcome(train, "cuda", source, None)
    ours, waits = outcome(train, "cuda", source, logger)
    assert ours == stock and not waits.places


@pytest.mark.parametrize("train", [with_trainer, with_accelerate])
def test_the_finder_predicts_no_wait_for_a_batch_that_is_uploaded(train, logger, monkeypatch):
    monkeypatch.setattr(DebugMode, "has_gpu", lambda _: False)
    counts = []
    for each in (None, logger):
        with find_syncs() as report:
            train(Net(), "cpu", "loaded", each)
        counts.append(sum("blocking copy" in wait.cure for wait in report.over(STEPS - 1)))
    assert counts[0] and not counts[1], report


@pytest.mark.parametrize("by_tracker", [False, True])
def test_accelerate_uploads_again_in_a_second_training(by_tracker, logger, uploaded):
    if by_tracker and not hasattr(accelerate.tracking.GeneralTracker, "start"):
        pytest.skip("this Accelerate does not start its trackers")
    tracker = AsyncLogTracker(logger) if by_tracker else None
    accelerator = accelerate.Accelerator(cpu=True, log_with=tracker)
    if not by_tracker:
        log_in_background(accelerator)
    for _ in range(2):
        accelerator.init_trackers("fold")
        list(accelerator.prepare(DataLoader(torch.ones(3))))
        accelerator.end_training()
    assert len(uploaded) == 6


def test_a_resumed_trainer_and_its_evaluation_upload_too(logger, uploaded, monkeypatch):
    monkeypatch.setattr(AsyncLogTrainerMixin, "_prepare_input", hf.Trainer._prepare_input)
    with_trainer(Net(), "cpu", "loaded", None)
    trainer = with_trainer(Net(), "cpu", "loaded", logger, resume="output/checkpoint-4")
    assert len(uploaded) == STEPS - 4
    trainer.evaluate(rows()[:ROWS])
    assert len(uploaded) == STEPS - 4 + 1


def test_a_trainers_own_way_to_move_inputs_gets_them_on_the_host(logger, uploaded):
    class Own(hf.Trainer):
        def _prepare_input(self, data):
            return super()._prepare_input(data)

    class Mixed(AsyncLogTrainerMixin, Own):
        pass

    with_trainer(Net(), "cpu", "refilled", logger, kind=Mixed)
    assert not uploaded


@pytest.mark.parametrize("owner", ["module", "datamodule"])
def test_lightnings_transfer_hooks_get_the_batch_on_the_host(owner, logger, uploaded):
    calls = []

    class Hook:
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            calls.append(device)
            return batch

    class OwnModule(Hook, Module):
        pass

    class OwnData(Hook, pl.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(rows(), ROWS)

    options = {"kind": OwnModule} if owner == "module" else {"datamodule": OwnData()}
    with_lightning(Net(), "cpu", "loaded", logger, **options)
    assert len(calls) == STEPS and not uploaded


def test_only_what_the_framework_would_move_is_uploaded(uploaded):
    @dataclasses.dataclass
    class Plain:
        x: torch.Tensor

    class MovesItself(dict):
        def to(self, device):
            return self

    @dataclasses.dataclass
    class Derived:
        lengths: torch.Tensor = dataclasses.field(init=False, default=torch.tensor(6))

    class Attributes(dict):
        __getattr__ = dict.__getitem__

    encoding = hf.BatchEncoding({"x": torch.tensor(1), "listed": [torch.tensor(2)]})
    batch = [encoding, Plain(torch.tensor(3)), MovesItself(x=torch.tensor(4)), (torch.tensor(5),)]
    batch += [Derived(), Attributes(x=torch.tensor(7)), deque([torch.tensor(8)])]
    options.upload_first(batch, "cuda")
    options.upload_first(batch, "cuda", enters_dataclasses=True)
    assert [each.item() for each in uploaded] == [1, 5, 1, 3, 5]


@each_framework
def test_the_option_takes_only_a_bool(train, logger):
    with pytest.raises(TypeError, match="uploads takes True or False"):
        train(Net(), "cpu", "loaded", logger, uploads="cuda")
