"""The drop-in SummaryWriter puts the same data in TensorBoard as torch's."""

import copy
import errno
import gc
import inspect
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch.utils.tensorboard import FileWriter
from torch.utils.tensorboard import SummaryWriter as Stock

from asynclog import AsyncLogger, AsyncLogWarning, SummaryWriter
from asynclog.capture import media
from asynclog.outbox.backlog import Backlog
from asynclog.sinks import files
from asynclog.summary_writer import drafts
from support import wandb
from support.tensorboard import accumulate, scalars
from support.waiting import eventually, run_script


def contents(directory):
    """By run and tag: each step with its value, whatever its kind."""
    found = {}
    for path in sorted(Path(directory).rglob("*tfevents*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                if value.HasField("histo"):
                    value.histo.sum = round(value.histo.sum, 6)
                    value.histo.sum_squares = round(value.histo.sum_squares, 6)
                    value.histo.bucket_limit[:] = np.round(value.histo.bucket_limit, 12)
                when = event.wall_time if event.wall_time < 1e6 else None
                run = str(path.parent.relative_to(directory))
                found.setdefault((run, value.tag), []).append((event.step, when, value))
    return found


def use(writer, device):
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.rand(shape, generator=generator).to(device)

    for step in (0, 1, 1, None, np.int64(5), 6.7):
        value = random()
        writer.add_scalar("loss", value, step)
        writer.add_scalars("pair/x", {"a": value, "b": 2}, step)
        value.zero_()
    writer.add_scalar("timed", np.array([[3]]), 2, walltime=12.5)
    writer.add_scalar("negative", 1, -1)
    writer.add_scalar("long" * 300, True, 1)
    writer.add_scalar("new", random(1), 1, new_style=True, double_precision=True)
    for bins in ("tensorflow", "auto", 7, [0, 0.1, 0.5, 0.8]):
        for max_bins in (None, 3):
            writer.add_histogram("weights", random(50, 9) - 0.2, 1, bins, 3.0, max_bins)
    writer.add_histogram("array", np.arange(5), 1)
    writer.add_image("image", random(3, 4, 5), 1)
    writer.add_image("image", (random(4, 5) * 255).byte(), 2, dataformats="HW")
    writer.add_images("images", random(10, 1, 4, 5).half(), 3)
    writer.add_text("text", "hello", 1)
    writer.add_pr_curve("curve", np.array([0, 1]), np.array([0.2, 0.7]), 1)
    writer.add_hparams({"lr": 0.1}, {"accuracy": 0.5}, run_name="trial")


def test_the_same_data(device):
    with Stock("stock") as stock, SummaryWriter("ours") as ours:
        use(stock, device)
        use(ours, device)
        ours.flush()
        stock.flush()
        assert contents("ours") == contents("stock")
    assert len(contents("ours")) > 12


def test_the_same_data_from_tensors_that_are_taken_in_chunks(device, monkeypatch):
    monkeypatch.setattr(media, "_CHUNK", 16)
    monkeypatch.setattr(drafts, "_LARGE", 16)
    with Stock("stock") as stock, SummaryWriter("ours") as ours:
        for writer in (stock, ours):
            use(writer, device)
            wild = torch.linspace(-1, 2, 60, dtype=torch.float64, device=device).view(5, 6, 2)
            for step, image in enumerate((wild, wild > 0, wild.long(), wild.cpu().numpy())):
                writer.add_image("wild", image, step, dataformats="WHC")
    assert contents("ours") == contents("stock")


def test_a_large_histogram_on_the_host_is_refused_at_the_call(monkeypatch):
    monkeypatch.setattr(drafts, "_LARGE", 1)
    with SummaryWriter("run") as writer, pytest.raises(ValueError, match="empty"):
        writer.add_histogram("weights", torch.full((2,), torch.nan))


def test_the_same_signatures():
    def parameters(method):
        return [(p.name, p.default) for p in inspect.signature(method).parameters.values()]

    for name, method in inspect.getmembers(Stock, inspect.isfunction):
        assert parameters(getattr(SummaryWriter, name)) == parameters(method), name


def test_no_method_waits_for_the_device(fake_device):
    writer = SummaryWriter("run")
    use(writer, "cpu")
    assert (".", "loss") not in contents("run")
    fake_device.resume()
    writer.close()
    assert len(contents("run")[".", "loss"]) == 6


def test_writing_after_close_opens_it_again():
    writer = SummaryWriter("run")
    for step in range(2):
        writer.add_scalar("loss", step, step)
        writer.close()
    writer.close()
    assert sorted(scalars("run")["loss"]) == [(0, 0), (1, 1)]


def test_mistakes_raise_at_the_call():
    with SummaryWriter("run") as writer:
        with pytest.raises(ValueError, match="'loss' has 2 elements"):
            writer.add_scalar("loss", torch.ones(2))
        with pytest.raises(TypeError, match="'loss' is of type dict"):
            writer.add_scalar("loss", {"a": 1})
        with pytest.raises(ValueError, match="'image' has shape"):
            writer.add_image("image", torch.ones(2, 2))


def test_as_a_loggers_target():
    with SummaryWriter("run") as writer, AsyncLogger(writer) as logger:
        logger.log(1, 0)
        logger.flush()
        assert scalars("run") == {"loss": [(0, 1)]}


def test_each_of_torchs_file_writers_flushes_everything():
    with SummaryWriter("run") as writer:
        writer.add_scalar("loss", 1, 0)
        writer.file_writer.flush()
        assert scalars("run") == {"loss": [(0, 1)]}
        writer.add_scalars("pair", {"a": torch.ones(())}, 0)
        writer.all_writers["run/pair_a"].flush()
        assert scalars("run/pair_a") == {"pair": [(0, 1)]}


def test_arguments_count_as_they_were_at_the_call(device):
    def use(writer):
        pixels, edges, step = np.zeros((1, 2, 2)), [0, 1, 2], torch.tensor(1)
        values = {"a": torch.ones((), device=device), "b": np.ones(1)}
        writer.add_image("image", pixels, step)
        writer.add_scalars("pair", values, step)
        writer.add_histogram("histogram", values["a"], step, edges)
        for each in (pixels, step, *values.values()):
            each += 1
        edges[2] = 5

    with Stock("stock") as stock, SummaryWriter("ours") as ours:
        use(stock)
        use(ours)
    assert contents("ours") == contents("stock")


def test_bfloat16_keeps_its_range(device):
    value = torch.tensor([2.0**20], dtype=torch.bfloat16, device=device)
    with SummaryWriter("run") as writer:
        writer.add_scalar("scalar", value, 0)
        writer.add_histogram("histogram", value, 0)
    assert scalars("run") == {"scalar": [(0, 2**20)]}
    assert contents("run")[".", "histogram"][0][2].histo.max == 2**20


@pytest.mark.parametrize("bins", ["tensorflow", "auto", 4])
def test_what_only_the_values_would_make_torch_refuse_is_a_warning(fake_device, bins):
    fake_device.resume()
    with pytest.warns(AsyncLogWarning) as caught, SummaryWriter("run") as writer:
        writer.add_histogram("weights", torch.full((2,), torch.nan), 3, bins)
        writer.add_scalar("loss", 1, 3)
    assert "SummaryWriter failed with Rejected: 'weights' at step 3" in str(caught[0].message)
    assert list(contents("run")) == [(".", "loss")]


@pytest.mark.cuda
def test_a_step_on_the_gpu_works_and_warns():
    with pytest.warns(AsyncLogWarning, match="waits"), SummaryWriter("run") as writer:
        writer.add_scalar("loss", 1, torch.tensor(3, device="cuda"))
    assert scalars("run") == {"loss": [(3, 1)]}


def test_copies_write_to_the_same_run():
    with SummaryWriter("run") as writer:
        assert copy.deepcopy(writer) is writer
        copy.copy(writer).add_scalar("copied", 1, 0)
        gc.collect()
        writer.add_scalar("own", 2, 0)
        with pickle.loads(pickle.dumps(writer)) as loaded:
            loaded.add_scalar("loaded", 3, 0)
    with copy.deepcopy(writer) as closed:
        closed.add_scalar("closed", 4, 0)
    assert writer.file_writer is None
    assert list(scalars("run")) == ["copied", "own", "loaded", "closed"]


def test_a_writer_that_is_dropped_writes_what_it_has():
    SummaryWriter("run").add_scalar("loss", 1, 0)
    assert eventually(lambda: scalars("run") == {"loss": [(0, 1)]})


def test_several_threads():
    def work(tag):
        for step in range(50):
            writer.add_scalar(tag, step, step, new_style=step % 2)
            writer.add_scalars(tag, {"a": step}, step)
        writer.flush()

    with SummaryWriter("run") as writer, ThreadPoolExecutor() as pool:
        list(pool.map(work, "abc"))
    steps = [[step for step, *_ in points] for points in contents("run").values()]
    assert steps == [list(range(50))] * 6


def test_a_full_disk_loses_nothing(monkeypatch):
    def full_once(path, data):
        monkeypatch.setattr(files, "append", append)
        raise OSError(errno.ENOSPC, "No space left on device")

    append = files.append
    monkeypatch.setattr(files, "append", full_once)
    with pytest.warns(AsyncLogWarning, match="SummaryWriter failed with OSError"):
        writer = SummaryWriter("run")
        writer.add_text("note", "hello", 0)
        writer.add_scalar("loss", 1, 0)
        writer.flush()
    assert writer.stats()["SummaryWriter"]["written"] == 2
    writer.close()
    assert [len(points) for points in contents("run").values()] == [1, 1]


def test_a_removed_directory_comes_back():
    with SummaryWriter("run") as writer:
        shutil.rmtree("run")
        writer.add_scalar("loss", 1, 0)
    assert scalars("run") == {"loss": [(0, 1)]}


def test_a_change_of_directory(tmp_path):
    with SummaryWriter("run") as writer:
        writer.add_scalar("loss", 1, 0)
        os.chdir("run")
    assert scalars(tmp_path / "run") == {"loss": [(0, 1)]}


def test_a_remote_directory(tmp_path):
    directory = f"memory://{tmp_path.name}"
    with SummaryWriter(directory) as writer:
        writer.add_scalar("loss", 1, 0)
        writer.add_scalar("loss", "2", 1)
    assert scalars(directory) == {"loss": [(0, 1), (1, 2)]}


def test_a_tracker_that_patches_torchs_writer_sees_every_value(monkeypatch):
    def add_summary(file_writer, summary, *args):
        seen.append(summary.value[0].tag)
        stock(file_writer, summary, *args)

    seen, stock = [], FileWriter.add_summary
    monkeypatch.setattr(FileWriter, "add_summary", add_summary)
    with pytest.warns(AsyncLogWarning, match="patched") as caught, SummaryWriter("run") as writer:
        writer.add_scalar("loss", torch.ones(()), 0)
        writer.add_scalars("pair", {"a": torch.ones(())}, 0)
        writer.add_image("image", torch.ones(1, 2, 2), 0)
        assert seen == ["loss", "pair", "image"]
    assert len(caught) == 1 and len(contents("run")) == 3


@pytest.mark.slow
def test_in_compiled_code():
    @torch.compile(backend="eager")
    def train(x, step):
        writer.add_scalar("loss", x.sum(), step)
        writer.add_histogram("x", x, step)
        writer.add_text("note", "hello", step)
        return x + 1

    with SummaryWriter("run") as writer:
        for step in range(3):
            train(torch.full((2,), float(step)), step)
    assert scalars("run") == {"loss": [(0, 0), (1, 2), (2, 4)]}
    assert [len(points) for points in contents("run").values()] == [3, 3, 3]


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_worker_sends_its_scalars_and_never_hangs():
    _, errors = run_script("""
        import torch
        from asynclog import SummaryWriter

        def collate(batch):
            for step in range(20):
                writer.add_scalar("child", 1, step)
                writer.add_text("child", "more than torch's queue holds", step)
            writer.file_writer.flush()
            writer.close()

        with SummaryWriter("run") as writer:
            writer.add_scalar("loss", 1, 0)
            options = {"num_workers": 1, "multiprocessing_context": "fork"}
            list(torch.utils.data.DataLoader([0], collate_fn=collate, **options))
            writer.add_scalar("loss", 2, 1)
    """)
    assert errors.count("belongs to another process") == 1
    assert scalars("run") == {"loss": [(0, 1), (1, 2)], "child": [(x, 1) for x in range(20)]}


@pytest.mark.slow
def test_never_closed():
    run_script("""
        import atexit, torch

        atexit.register(lambda: writer.add_scalar("late", 3, 0))  # it runs after our own handler
        from asynclog import SummaryWriter

        writer = SummaryWriter("run")
        writer.add_scalar("loss", torch.ones(()), 0)
        writer.add_scalars("pair", {"a": 2}, 0)
    """)
    assert scalars("run") == {"loss": [(0, 1)], "late": [(0, 3)]}
    assert scalars("run/pair_a") == {"pair": [(0, 2)]}


@pytest.mark.slow
@pytest.mark.parametrize("imported_first", [True, False])
def test_under_sync_tensorboard_each_value_arrives_once(tmp_path, imported_first):
    run_script(f"""
        import torch, wandb, asynclog

        {"asynclog.SummaryWriter" if imported_first else ""}
        wandb.init(sync_tensorboard=True)
        for name in ("train", "val"):  # given only one, wandb waits 10 s for a second directory
            with asynclog.SummaryWriter(f"runs/{{name}}") as writer:
                for step in range(20):
                    writer.add_scalar("loss", torch.tensor(float(step)), step)
        wandb.finish()
    """)
    rows = wandb.rows(tmp_path)
    for name in ("train", "val"):
        own_axis = f"{name}/global_step"  # older releases of wandb give each directory one
        axis = own_axis if any(own_axis in row for row in rows) else "global_step"
        curve = wandb.curve(rows, f"{name}/loss", axis)
        assert curve == [(step, step) for step in range(20)]


def test_a_loop_that_outruns_the_disk_waits_and_loses_nothing(monkeypatch):
    monkeypatch.setattr(Backlog, "full", property(lambda backlog: backlog.nbytes > 5_000))
    with SummaryWriter("run") as writer:
        for step in range(50):
            writer.add_image("sample", torch.rand(3, 16, 16), step)
            writer.add_scalar("loss", torch.tensor(0.5), step)
    assert [each.step for each in accumulate("run").Images("sample")] == list(range(50))
    assert scalars("run") == {"loss": [(step, 0.5) for step in range(50)]}
