"""AsyncLogTrainer against Trainer's own TensorBoard reporting, on the same seed."""

import os
from functools import partial
from pathlib import Path

import pytest
import torch

from asynclog import AsyncLogger, AsyncLogWarning, read_jsonl
from support import comparing
from support.tensorboard import distinct, scalars
from support.waiting import ROOT, eventually, run_python, run_script
from support.waits import Waits, assert_adds_none

pytest.importorskip("accelerate")
hf = pytest.importorskip("transformers")

from asynclog.integrations.transformers import AsyncLogTrainer, AsyncLogTrainerMixin  # noqa: E402

TIMINGS = ("runtime", "per_second")
SETTINGS = {
    "output_dir": "output",
    "use_cpu": True,
    "num_train_epochs": 2,
    "per_device_train_batch_size": 2,
    "learning_rate": 0.01,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


def examples(count):
    """With unequal numbers of labels, so that a mean of the micro-batches' means would be wrong."""
    tokens = torch.randint(32, (count, 8), generator=torch.Generator().manual_seed(count))
    labels = tokens.masked_fill(torch.arange(8) < torch.arange(count)[:, None] % 5, -100)
    return [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]


def arguments(**settings):
    return hf.TrainingArguments(**SETTINGS | settings)


def make(kind=AsyncLogTrainer, args=None, **options):
    torch.manual_seed(0)
    size = {"vocab_size": 32, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
    model = hf.GPT2LMHeadModel(hf.GPT2Config(**size, bos_token_id=0, eos_token_id=0))
    data = {"train_dataset": examples(14), "eval_dataset": examples(5)}
    return kind(model=model, args=args or arguments(), **data | options)


def reported(output_dir="output"):
    """Trainer writes `train/epoch` with every report, so several times at some steps."""
    (folder,) = {path.parent for path in Path(output_dir).rglob("*tfevents*")}
    return distinct(scalars(folder))


def stock_curves(settings, resume=None, **options):
    make(hf.Trainer, arguments(**settings, report_to="tensorboard"), **options).train(resume)
    return reported()


def our_curves(settings, resume=None, **options):
    with AsyncLogger("ours") as logger:
        make(args=arguments(**settings), async_logger=logger, **options).train(resume)
    return scalars("ours")


ROUNDING = 6e-5 if hf.__version__ < "5" else 0  # before 5, Trainer rounds the loss to four places
assert_same = partial(comparing.assert_same, rel=1e-6, abs=ROUNDING, loose=TIMINGS)


@pytest.fixture(autouse=True)
def no_warnings_from_the_worker(capsys):
    yield
    assert "asynclog:" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"gradient_accumulation_steps": 3},
        {"eval_strategy": "steps", "eval_steps": 3, "eval_on_start": True},
        {"eval_strategy": "epoch", "gradient_accumulation_steps": 2},
        {"max_grad_norm": 0, "warmup_steps": 3, "lr_scheduler_type": "cosine"},
        {"eval_strategy": "epoch", "lr_scheduler_type": "reduce_lr_on_plateau"},
        {"bf16": True, "gradient_accumulation_steps": 2},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_the_curves_are_trainers_own(settings):
    ours = our_curves(settings)
    assert {"train/loss", "train/learning_rate", "train/train_loss"} < set(ours)
    assert "train/grad_norm" in ours or "max_grad_norm" in settings
    assert_same(ours, stock_curves(settings))


def test_several_evaluation_sets_and_their_metrics_have_the_same_curves():
    settings = {"eval_strategy": "epoch"}
    options = {
        "eval_dataset": {"short": examples(2), "long": examples(6)},
        "compute_metrics": lambda result: {"top_logit": result.predictions.max()},
    }
    ours = our_curves(settings, **options)
    assert {"eval/short_loss", "eval/long_top_logit"} < set(ours)
    assert_same(ours, stock_curves(settings, **options))


def test_a_resumed_run_has_the_same_curves():
    settings = {"gradient_accumulation_steps": 2}
    make(hf.Trainer, arguments(**settings, save_strategy="steps", save_steps=3)).train()
    ours = our_curves(settings, "output/checkpoint-3")
    assert [step for step, _ in ours["train/loss"]] == [4, 5, 6, 7, 8]
    assert_same(ours, stock_curves(settings, "output/checkpoint-3"))


def test_counted_tokens_are_logged(logger, history):
    make(args=arguments(include_num_input_tokens_seen="all"), async_logger=logger).train()
    assert history()["train/num_input_tokens_seen"] == [(n, 16 * n) for n in range(1, 15)]


@pytest.mark.parametrize(("rule", "shown"), [("mean", 0), ("last", 1)])
def test_two_evaluations_at_one_step_are_not_averaged(rule, shown, memory, caplog):
    with AsyncLogger(memory, reduce={"eval/*": rule}) as logger:
        trainer = make(async_logger=logger)
        losses = [trainer.evaluate(examples(count))["eval_loss"] for count in (2, 3)]
    assert losses[0] != losses[1]
    assert memory.history["eval/loss"] == [(0, losses[shown])]
    assert ("'eval/loss' was reported twice at step 0" in caplog.text) == (rule == "mean")


def test_windows_leave_evaluations_alone(memory):
    with AsyncLogger(memory, every=50) as logger:
        trainer = make(args=arguments(eval_strategy="steps", eval_steps=4), async_logger=logger)
        trainer.train()
    results = [(x["step"], x["eval_loss"]) for x in trainer.state.log_history if "eval_loss" in x]
    assert len(results) >= 3 and memory.history["eval/loss"] == results
    assert len(memory.history["train/loss"]) == 1
    assert memory.history["train/epoch"] == [(14, 2)]


def test_the_mixin_serves_a_subclass_and_early_stopping_works(logger, history):
    class Mixed(AsyncLogTrainerMixin, hf.Seq2SeqTrainer):
        pass

    settings = arguments(num_train_epochs=9, eval_strategy="epoch", metric_for_best_model="loss")
    args = hf.Seq2SeqTrainingArguments("output")
    vars(args).update(vars(settings))
    stop = hf.EarlyStoppingCallback(early_stopping_threshold=100)
    make(Mixed, args, async_logger=logger, callbacks=[stop]).train()
    assert len(history()["train/loss"]) == 14
    assert len(history()["eval/loss"]) == 2


def test_it_logs_the_settings_and_what_is_given_to_log(logger, memory, history):
    trainer = make(async_logger=logger)
    trainer.train()
    trainer.log({"extra": 3, "note": "done", "table": [1, 2]})
    assert history()["train/extra"] == [(14, 3)]
    assert history()["train/table/1"] == [(14, 2)]
    assert list(memory.media) == ["train/note"]
    assert memory.config["learning_rate"] == 0.01


def test_a_value_that_it_cannot_take_warns_and_the_rest_is_logged(logger, history):
    with pytest.warns(AsyncLogWarning, match="'train/odd' is left out"):
        make(async_logger=logger).log({"odd": object(), "fine": 1})
        assert history()["train/fine"] == [(0, 1)]


def test_training_needs_no_value_to_arrive_and_the_bar_shows_those_that_do(fake_device, logger):
    class Watch(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 13:
                assert not logger.latest
                fake_device.resume()
                eventually(lambda: logger.latest)
            if state.global_step == 14:
                assert bar.training_bar.postfix.startswith("loss=3.")

    trainer = make(args=arguments(disable_tqdm=False), async_logger=logger)
    (bar,) = (c for c in trainer.callback_handler.callbacks if isinstance(c, hf.ProgressCallback))
    trainer.add_callback(Watch())
    try:
        trainer.train()
    finally:
        fake_device.resume()


def test_without_the_private_name_it_warns_and_logs_the_rest(logger, history, monkeypatch):
    stock = hf.Trainer._maybe_log_save_evaluate
    monkeypatch.delattr(hf.Trainer, "_maybe_log_save_evaluate")
    with pytest.warns(AsyncLogWarning, match="grad_norm is logged only at logging_steps"):
        trainer = make(args=arguments(logging_steps=5), async_logger=logger)
    trainer._maybe_log_save_evaluate = partial(stock, trainer)  # as if it had been renamed
    trainer.train()
    assert len(history()["train/loss"]) == 14
    assert [step for step, _ in history()["train/grad_norm"]] == [5, 10]


@pytest.mark.slow
def test_two_ranks_have_the_same_curves():
    script = Path("ranks.py")
    script.write_text(
        """
from asynclog import AsyncLogger
from integrations.test_transformers import arguments, hf, make

settings = {"gradient_accumulation_steps": 2, "eval_strategy": "epoch", "ddp_backend": "gloo"}
make(hf.Trainer, arguments(**settings, report_to="tensorboard")).train()
for path, distributed in [("all.jsonl", True), ("first.jsonl", False)]:
    with AsyncLogger(path, distributed=distributed) as logger:
        make(args=arguments(**settings), async_logger=logger).train()
"""
    )
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launch += ["--local-addr=127.0.0.1", script]
    _, err = run_python("-m", "torch.distributed.run", *launch, CUDA_VISIBLE_DEVICES="")
    assert "AsyncLogWarning" not in err
    stock = reported()
    assert_same(read_jsonl("all.jsonl"), stock)

    first = read_jsonl("first.jsonl")
    assert first.pop("train/loss") != stock.pop("train/loss")  # the first rank's own
    assert_same(first, stock)


@pytest.mark.slow
def test_a_missing_transformers_is_named():
    source = """
        import sys
        sys.modules["transformers"] = None
        import asynclog.integrations.transformers
    """
    assert "pip install transformers" in run_script(source, status=1)[1]


@pytest.mark.slow
@pytest.mark.skipif(bool(os.environ.get("HF_HUB_OFFLINE")), reason="it downloads distilgpt2")
def test_the_example_runs():
    run_python(ROOT / "examples/with_transformers.py", RES_OPTIONS="")  # it needs the name server
    curves = scalars("runs/transformers")
    assert [step for step, _ in curves["train/loss"]] == list(range(1, 9))
    assert [step for step, _ in curves["eval/loss"]] == [4, 8]


def waits(kind, settings, **options):
    """From the third step to the last."""

    class Counting(hf.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            counter.start() if 2 <= state.global_step < state.max_steps - 1 else counter.stop()

    args = arguments(use_cpu=False, accelerator_config={"non_blocking": True}, **settings)
    assert args.device.type == "cuda"
    with Waits() as counter:
        make(kind, args, callbacks=[Counting()], **options).train()
    return counter.places


@pytest.mark.cuda
@pytest.mark.parametrize("accumulation", [1, 2])
def test_on_a_gpu_it_adds_no_wait_between_logging_steps(accumulation, logger, history):
    settings = {"gradient_accumulation_steps": accumulation, "disable_tqdm": False}
    none = waits(hf.Trainer, settings | {"logging_strategy": "no", "logging_nan_inf_filter": False})
    stock = waits(hf.Trainer, settings | {"report_to": "tensorboard"})
    ours = waits(AsyncLogTrainer, settings | {"logging_steps": 500}, async_logger=logger)
    assert_adds_none(ours, stock=stock, none=none)
    for name in ("train/loss", "train/grad_norm", "train/learning_rate"):
        assert_same(history()[name], reported()[name], rel=1e-2)
