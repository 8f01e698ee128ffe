"""Lightning and Trainer keep the logger's state in their own checkpoints."""

import json
import math
import threading
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback

from asynclog import AsyncLogger, AsyncLogWarning, NonFiniteError, read_jsonl, read_table
from integrations.test_lightning import QUIET, pl
from integrations.test_transformers import arguments, make
from support.ranks import torchrun

from asynclog.integrations.lightning import AsyncLogCallback  # isort: skip


class Module(pl.LightningModule):
    """Its loss is the job's number."""

    def __init__(self, job, nan_at=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.job, self.nan_at = job, nan_at

    def training_step(self, batch):
        if self.loggers and isinstance(logger := self.loggers[-1].experiment, AsyncLogger):
            logger.count("tokens", 10)
        self.log("loss", math.nan if self.global_step == self.nan_at else self.job, on_epoch=True)
        return self.weight * batch

    def test_step(self, batch):
        self.log("test", 1.0)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


REPEATS_A_STEP = pl.__version__ < "2.5"  # after a checkpoint that was saved as a batch ended
DATA = DataLoader(torch.ones(4), batch_size=None)


def lightning(*callbacks, every=None, logger=False, **options):
    saving = pl.callbacks.ModelCheckpoint(
        "saved", "{step}", every_n_train_steps=every, save_top_k=-1
    )
    options = QUIET | {"accelerator": "cpu", "enable_checkpointing": True} | options
    return pl.Trainer(callbacks=[*callbacks, saving], logger=logger, **options)


def jobs(step, of_all):
    return [(at, 1 if at < step else 2) for at in range(of_all)]


def totals(steps, first=0):
    return [(first + at, 10 * at + 10) for at in range(steps)]


@pytest.mark.parametrize(("every", "step"), [(None, 4), (2, 2), (2, 4)])
@pytest.mark.parametrize("same_logger", [False, True])
def test_lightning_resumes(every, step, same_logger):
    if every and REPEATS_A_STEP:
        pytest.skip("this Lightning gives a step's number again after such a checkpoint")
    logger = AsyncLogger("run.jsonl")
    lightning(AsyncLogCallback(logger), every=every, max_epochs=3).fit(Module(1), DATA)
    if not same_logger:
        logger.close()
        logger = AsyncLogger("run.jsonl")
    with logger:
        trainer = lightning(AsyncLogCallback(), AsyncLogCallback(logger), max_steps=8)
        trainer.fit(Module(2), DATA, ckpt_path=f"saved/step={step}.ckpt")
    history = read_jsonl("run.jsonl")
    assert history["loss_step"] == jobs(step, 8) and history["tokens"] == totals(8)
    assert every or history["loss_epoch"][0] == (3, 1)  # which was logged after the state


def test_lightning_discards_nothing_to_test_an_older_checkpoint(logger, history):
    trainer = lightning(AsyncLogCallback(logger), max_epochs=2)
    trainer.fit(Module(1), DATA)
    trainer.test(Module(1), DATA, ckpt_path="saved/step=4.ckpt", verbose=False)
    assert history()["loss_step"] == jobs(8, 8)


def test_lightning_loads_a_checkpoint_without_the_state_and_stock_lightning_ours(logger, history):
    lightning(max_epochs=1).fit(Module(1), DATA)
    with pytest.warns(AsyncLogWarning, match="'tokens' starts from 0 again"):
        trainer = lightning(AsyncLogCallback(logger), max_epochs=2)
        trainer.fit(Module(2), DATA, ckpt_path="saved/step=4.ckpt")
    assert history()["loss_step"] == jobs(4, 8)[4:]
    trainer = lightning(max_epochs=3)
    trainer.fit(Module(3), DATA, ckpt_path="saved/step=8.ckpt")
    assert trainer.global_step == 12


def test_lightning_saves_nothing_after_a_nan_in_the_very_step():
    with pytest.raises(NonFiniteError), AsyncLogger(None, on_nonfinite="raise") as logger:
        lightning(AsyncLogCallback(logger), every=2, max_epochs=2).fit(Module(1, nan_at=3), DATA)
    assert [path.name for path in Path("saved").iterdir()] == ["step=2.ckpt"]


def test_given_a_path_the_callback_makes_the_logger_and_closes_it():
    before = set(threading.enumerate())
    trainer = lightning(AsyncLogCallback(Path("run.jsonl")), max_epochs=2)
    trainer.fit(Module(1), DATA)
    assert not [x for x in set(threading.enumerate()) - before if x.name.startswith("asynclog")]
    trainer.test(Module(1), DATA, verbose=False)
    trainer.save_checkpoint("last.ckpt")
    assert read_jsonl("run.jsonl")["test"] == [(8, 1)]
    trainer = lightning(AsyncLogCallback("run.jsonl"), max_epochs=3)
    trainer.fit(Module(2), DATA, ckpt_path="last.ckpt")
    history = read_jsonl("run.jsonl")
    assert history["loss_step"] == jobs(8, 12) and history["tokens"] == totals(12)
    assert history["test"] == [(8, 1)]


def test_the_logger_for_a_path_is_closed_after_an_exception_and_its_state_saved():
    class Failing(Module):
        def on_train_epoch_end(self):
            raise KeyError

    saving = pl.callbacks.OnExceptionCheckpoint("failed")
    trainer = lightning(AsyncLogCallback("run.jsonl"), saving, max_epochs=2)
    trainer.test(Module(1), DATA, verbose=False)
    with pytest.raises(KeyError):
        trainer.fit(Failing(1), DATA)
    assert read_jsonl("run.jsonl")["loss_step"] == jobs(4, 4)
    [state] = torch.load(saving.ckpt_path)["asynclog"]
    assert (state["resume_step"], state["totals"]) == (4, [["tokens", 40]])


def test_lightning_has_resumed_before_its_loader_starts(logger):
    class Loading(Module):
        def train_dataloader(self):
            seen.append(logger.total("tokens"))  # its workers may count from here on
            return DATA

    seen = []
    with AsyncLogger(None) as first:
        lightning(AsyncLogCallback(first), max_epochs=1).fit(Module(1), DATA)
    lightning(AsyncLogCallback(logger), max_epochs=2).fit(Loading(2), ckpt_path="saved/step=4.ckpt")
    assert seen == [40]


def test_lightnings_command_line_takes_the_path_from_yaml(monkeypatch):
    from lightning.pytorch.cli import LightningCLI

    Path("fit.yaml").write_text(
        """
        trainer:
          callbacks:
            class_path: asynclog.integrations.lightning.AsyncLogCallback
            init_args: {logger: run.jsonl}
        """
    )
    monkeypatch.setattr("sys.argv", ["train.py"])
    defaults = QUIET | {"accelerator": "cpu", "max_epochs": 1, "logger": False}
    options = {"trainer_defaults": defaults, "run": False, "save_config_callback": None}
    cli = LightningCLI(Module, args=["--config=fit.yaml", "--model.job=1"], **options)
    cli.trainer.fit(cli.model, DATA)
    assert read_jsonl("run.jsonl")["loss_step"] == jobs(4, 4)


@pytest.mark.parametrize("saves", [False, True])
def test_a_logger_in_the_place_of_lightnings_own_gets_the_line_to_write(logger, saves):
    from lightning.fabric import Fabric

    with pytest.raises(AttributeError, match=r"callbacks=\[AsyncLogCallback\(logger\)\]"):
        options = QUIET | {"accelerator": "cpu", "enable_checkpointing": saves}
        pl.Trainer(logger=logger, max_steps=1, **options).fit(Module(1), DATA)
    with pytest.raises(AttributeError, match=r"logger.log\(values, step\)"):
        Fabric(accelerator="cpu", loggers=logger).log_dict({"loss": 1.0})


class Counting(TrainerCallback):
    def __init__(self, logger, job):
        self.logger, self.job = logger, job

    def on_step_end(self, args, state, *_, **__):
        self.logger.count("tokens", 10)
        self.logger.log({"job": self.job}, state.global_step)


def train(logger, job, steps, resume=None, **settings):
    saving = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    args = arguments(max_steps=steps, **saving, **settings)
    return make(args=args, async_logger=logger, callbacks=[Counting(logger, job)]).train(resume)


@pytest.mark.parametrize("same_logger", [False, True])
def test_trainer_resumes_against_its_axis(same_logger):
    logger = AsyncLogger("run", "run.jsonl", axis="tokens")
    train(logger, 1, 6)
    if not same_logger:
        logger.close()
        logger = AsyncLogger("run", "run.jsonl", axis="tokens")
    with logger:
        train(logger, 2, 4, "output/checkpoint-2", restore_callback_states_from_checkpoint=True)
    history, table = read_jsonl("run.jsonl"), read_table("run")
    assert history["tokens"] == totals(4, first=1)
    assert [step for step, _ in history["eval/loss"]] == [2, 4]
    is_job = table["name"] == "job"
    assert table["step"][is_job].tolist() == [10, 20, 30, 40]
    assert table["value"][is_job].tolist() == [1, 1, 2, 2]


@pytest.mark.parametrize("framework", ["lightning", "trainer"])
def test_a_second_training_in_one_run_goes_on_along_the_axis(framework):
    with AsyncLogger("run", axis="tokens") as logger:
        for job in (1, 2):
            if framework == "trainer":
                train(logger, job, 4)
            else:
                lightning(AsyncLogCallback(logger), max_epochs=1).fit(Module(job), DATA)
    table = read_table("run")
    is_job = table["name"] == ("job" if framework == "trainer" else "loss_step")
    assert table["step"][is_job].tolist() == list(range(10, 90, 10))
    assert table["value"][is_job].tolist() == [1] * 4 + [2] * 4


def test_trainer_loads_a_checkpoint_without_the_state_and_stock_trainer_ours(logger, history):
    make(Trainer, arguments(max_steps=2, save_strategy="steps", save_steps=2)).train()
    with pytest.warns(AsyncLogWarning, match="'tokens' starts from 0 again"):
        train(logger, 2, 4, "output/checkpoint-2")
    assert history()["job"] == [(3, 2), (4, 2)]
    assert make(Trainer, arguments(max_steps=5)).train("output/checkpoint-4").global_step == 5


def test_trainer_begins_no_checkpoint_after_a_nan():
    class Spoiling(TrainerCallback):
        def on_step_end(self, args, state, *_, model, **__):
            if state.global_step == 3:
                next(model.parameters()).data.fill_(math.nan)

    with pytest.raises(NonFiniteError), AsyncLogger(None, on_nonfinite="raise") as logger:
        args = arguments(max_steps=6, save_strategy="steps", save_steps=2, save_total_limit=1)
        make(args=args, async_logger=logger, callbacks=[Spoiling()]).train()
    assert [path.name for path in Path("output").glob("checkpoint-*")] == ["checkpoint-2"]


def test_both_resume_on_two_ranks():
    reports = torchrun(
        2,
        """
        from torch.distributed.tensor import DTensor, Partial, init_device_mesh
        from integrations.test_resuming import *

        for job, steps, resume in [(1, 6, None), (2, 4, "saved/step=2.ckpt")]:
            callback = AsyncLogCallback("lightning.jsonl")
            trainer = lightning(callback, max_epochs=steps // 2, strategy="ddp", devices=2)
            trainer.fit(Module(job), DATA, ckpt_path=resume)
        for job, steps, resume in [(1, 6, None), (2, 4, "output/checkpoint-2")]:
            with AsyncLogger("trainer.jsonl", distributed=True) as logger:
                settings = {"ddp_backend": "gloo", "save_only_model": True, "logging_steps": 100}
                output = train(logger, job, steps, resume, **settings)
            dist.barrier()

        # What FSDP2 gives for the gradients' norm, up to torch 2.9.
        mesh = init_device_mesh("cpu", (2,))
        norm = DTensor.from_local(torch.tensor(1.0 + rank), mesh, [Partial()])
        with AsyncLogger(None if rank else "norm.jsonl") as logger:
            make(async_logger=logger)._reporter.add_grad_norm(norm)
        report(loss=output.training_loss)
        """,
    )
    assert reports == {rank: {"warned": [], "loss": reports[0]["loss"]} for rank in range(2)}
    assert read_jsonl("lightning.jsonl")["loss_step"] == jobs(2, 4)
    assert read_jsonl("lightning.jsonl")["tokens"] == [(at, 20 * at + 20) for at in range(4)]
    assert read_jsonl("trainer.jsonl")["tokens"] == [(at, 20 * at) for at in range(1, 5)]
    state = json.loads(Path("output/checkpoint-4/trainer_state.json").read_text())
    assert state["stateful_callbacks"]["asynclog"]["totals"] == [["tokens", 80]]
    assert read_jsonl("norm.jsonl") == {"train/grad_norm": [(0, 3)]}
