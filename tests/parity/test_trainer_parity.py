"""Trainer and TRL report all that they did when they get the mixin, and the logger has it too."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import wandb

from asynclog import AsyncLogger
from asynclog.sinks import Memory
from support.comparing import assert_same, everything, with_and_without
from support.wandb import online

pytest.importorskip("accelerate")
hf = pytest.importorskip("transformers")

from asynclog.integrations.transformers import AsyncLogTrainerMixin  # noqa: E402
from integrations.test_transformers import SETTINGS, TIMINGS, arguments, make, reported  # noqa: E402

pytestmark = pytest.mark.slow

EVERY_STEP = ("train/loss", "train/grad_norm", "train/learning_rate", "train/epoch")


class Listener(hf.TrainerCallback):
    def __init__(self):
        self.heard = []

    def on_log(self, args, state, control, logs, **_):
        self.heard.append((state.global_step, dict(logs), args.logging_nan_inf_filter))


def compare(kind, build, **logger_options):
    """Trains `build(kind, **options)` both ways. Gives the logger's curves, and the stock ones."""
    memory = Memory()

    def script(ours):
        listener = Listener()
        with online() as backend, AsyncLogger(memory if ours else None, **logger_options) as logger:
            mixed = type("Mixed", (AsyncLogTrainerMixin, kind), {})
            trainer = build(mixed, async_logger=logger) if ours else build(kind)
            trainer.add_callback(listener)
            trainer.train()
            wandb.finish()
        shown = backend.shown()
        shown["config"].pop("logging_dir", None)  # it has the time
        states = sorted(Path("output").rglob("trainer_state.json"))
        return {
            "tensorboard": reported(),
            "wandb": shown,
            "on_log": listener.heard,
            "log_history": trainer.state.log_history,
            "saved": [json.loads(path.read_text())["log_history"] for path in states],
            "files": [path for path in everything("output") if "events" not in path],
            "weights": [weight.tolist() for weight in trainer.model.parameters()],
        }

    ours, stock = with_and_without(script)
    assert_same(ours, stock, loose=TIMINGS)
    assert ours["saved"] and ours["wandb"]["charts"]["train/loss"]
    for name, points in stock["tensorboard"].items():
        steps = [step for step, _ in memory.history[name]]
        if name in EVERY_STEP:
            assert steps == list(range(1, steps[-1] + 1))
        else:
            assert_same(memory.history[name], points, rel=1e-6, loose=TIMINGS, path=name)
    return memory.history, stock["tensorboard"]


REPORTING = {
    "report_to": ["tensorboard", "wandb"],
    "logging_steps": 2,
    "eval_strategy": "epoch",
    "save_strategy": "epoch",
}


class WithOwnMetrics(hf.Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        self.largest = inputs["input_ids"].max()
        return super().compute_loss(model, inputs, *args, **kwargs)

    def log(self, logs, *args, **kwargs):
        if "loss" in logs:
            logs["largest"] = self.largest.item()
        super().log(logs, *args, **kwargs)


def metrics(result):
    return {"top": float(result.predictions.max()), "by_class": {"cat": 0.25, "dog": 0.5}}


def test_a_subclass_with_metrics_of_its_own():
    settings = REPORTING | {"gradient_accumulation_steps": 2, "load_best_model_at_end": True}

    def build(kind, **options):
        return make(kind, arguments(**settings), compute_metrics=metrics, **options)

    ours, stock = compare(WithOwnMetrics, build)
    assert len(stock["train/largest"]) == 4
    assert ours["eval/by_class/dog"] == [(4, 0.5), (8, 0.5)]


@pytest.mark.parametrize("accumulation", [1, 2])
def test_nan_losses_are_filtered_for_trainer_and_shown_by_the_logger(accumulation):
    class Unstable(hf.Trainer):
        def compute_loss(self, *args, **kwargs):
            loss = super().compute_loss(*args, **kwargs)
            return loss + float("nan") if self.state.global_step in (1, 3, 5) else loss

    def build(kind, **options):
        settings = {"logging_steps": 3, "eval_strategy": "no"}
        args = arguments(**REPORTING | settings, gradient_accumulation_steps=accumulation)
        return make(kind, args, **options)

    ours, stock = compare(Unstable, build, on_nonfinite="ignore")
    assert [step for step, loss in ours["train/loss"] if np.isnan(loss)] == [2, 4, 6]
    assert np.isfinite(stock["train/loss"]).all()


def test_an_array_from_compute_metrics(logger, history):
    make(async_logger=logger, compute_metrics=lambda _: {"f1": np.array(0.5)}).evaluate()
    assert history()["eval/f1"] == [(0, 0.5)]


WORDS = ["<pad>", "<eos>", *"abcdefgh"]


def texts(seed):
    rows = np.random.default_rng(seed).choice(WORDS[2:], (6, 4))
    return [" " + " ".join(row) for row in rows]


def language_model():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"
    )
    torch.manual_seed(0)
    size = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = hf.LlamaConfig(**size, vocab_size=len(WORDS), num_attention_heads=1, eos_token_id=1)
    hf.LlamaForCausalLM(config).save_pretrained("model")
    return {"model": "model", "processing_class": tokenizer}


@pytest.mark.parametrize(
    ("method", "columns", "curve"),
    [
        ("SFT", ["text"], "mean_token_accuracy"),
        ("DPO", ["prompt", "chosen", "rejected"], "rewards/margins"),
    ],
)
def test_trl(method, columns, curve):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

    def build(kind, **options):
        data = datasets.Dataset.from_dict({name: texts(i) for i, name in enumerate(columns)})
        args = getattr(trl, f"{method}Config")(**SETTINGS | REPORTING, bf16=False)
        return kind(**language_model(), args=args, train_dataset=data, eval_dataset=data, **options)

    ours, _ = compare(getattr(trl, f"{method}Trainer"), build)
    assert [step for step, _ in ours[f"train/{curve}"]] == [2, 4, 6]
    assert [step for step, _ in ours[f"eval/{curve}"]] == [3, 6]
