"""Scripts on Trainer, Lightning and Accelerate, where asynclog is one line."""

import io
import itertools
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

import accelerate
import lightning.pytorch as pl
import torch
import transformers as hf
from torch.nn import functional as F
from torch.utils.data import DataLoader

from asynclog import AsyncLogger
from asynclog.integrations.accelerate import AsyncLogTracker
from asynclog.integrations.lightning import AsyncLogCallback
from asynclog.integrations.transformers import AsyncLogTrainer
from benchmarks.scripts.base import Clock, Script

TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


def repeated(examples: list, count: int) -> list:
    return list(itertools.islice(itertools.cycle(examples), count))


def texts(config: hf.PretrainedConfig, count: int, length: int) -> list[dict]:
    rows = torch.randint(config.vocab_size, (count, length))
    return [{"input_ids": row, "labels": row} for row in rows]


class _TrainerClock(hf.TrainerCallback):
    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._clock.end_step()


class TrainerScript(Script):
    """Trainer's defaults, in bfloat16. The subclasses set `model` and one batch's `examples`."""

    library = "transformers"
    steps, seconds = 10, 45

    def train(self, clock: Clock, logger: AsyncLogger | None = None, **settings: Any) -> None:
        with tempfile.TemporaryDirectory() as directory, redirect_stdout(io.StringIO()):
            args = hf.TrainingArguments(
                directory,
                per_device_train_batch_size=len(self.examples),
                max_steps=clock.steps,
                use_cpu=self.device == "cpu",
                bf16=self.device == "cuda",
                save_strategy="no",
                report_to="none",
                **settings,
            )
            data = repeated(self.examples, (clock.steps + 1) * len(self.examples))
            given = {"args": args, "train_dataset": data, "callbacks": [_TrainerClock(clock)]}
            if logger is None:
                trainer = hf.Trainer(self.model, **given)
            else:
                trainer = AsyncLogTrainer(self.model, **given, async_logger=logger)
            with redirect_stderr(io.StringIO()):  # the bar is drawn, but not shown
                trainer.train()
        # So that the next Trainer prepares the model afresh, and wraps it in autocast once.
        trainer.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
        vars(self.model).pop("_is_accelerate_prepared", None)

    def stock(self, clock: Clock) -> None:
        self.train(clock)

    def ours(self, clock: Clock, logger: AsyncLogger) -> None:
        self.train(clock, logger)

    def by_hand(self, clock: Clock) -> None:
        self.train(clock, logging_nan_inf_filter=False, accelerator_config={"non_blocking": True})


class Gpt2(TrainerScript):
    name = "Trainer, GPT-2 124M, 8 x 1,024"

    def set_up(self) -> None:
        config = hf.GPT2Config(**TINY) if self.small else hf.GPT2Config()
        self.model = hf.GPT2LMHeadModel(config).to(self.device)
        self.examples = texts(config, *((2, 8) if self.small else (8, 1024)))


class Vit(TrainerScript):
    name = "Trainer, ViT-B, 128 images"

    def set_up(self) -> None:
        size = {**TINY, "image_size": 32} if self.small else {}
        config = hf.ViTConfig(num_labels=1000, **size)
        self.model = hf.ViTForImageClassification(config).to(self.device)
        images, labels = self.images(128, 224)[0]
        pairs = zip(images, labels.tolist(), strict=True)
        self.examples = [{"pixel_values": image, "labels": label} for image, label in pairs]


class _Module(pl.LightningModule):
    def __init__(self, model: torch.nn.Module, clock: Clock, logs: bool) -> None:
        super().__init__()
        self.model, self.clock, self.logs = model, clock, logs

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = F.cross_entropy(self.model(batch[0]), batch[1])
        if self.logs:
            self.log("train/loss", loss, prog_bar=True)
        return loss

    def on_train_batch_end(self, *_: Any) -> None:
        self.clock.end_step()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)


class LightningResNet(Script):
    name = "Lightning, ResNet-50, 128 pinned images, prog_bar"
    library = "torchvision"

    def set_up(self) -> None:
        from torchvision.models import resnet50

        self.model = resnet50()
        self.batches = self.pinned(self.images(128, 224))

    def fit(self, clock: Clock, logs: bool, **options: Any) -> None:
        with tempfile.TemporaryDirectory() as directory, redirect_stdout(io.StringIO()):
            trainer = pl.Trainer(
                accelerator=self.device,
                devices=1,
                precision="bf16-mixed" if self.device == "cuda" else "32-true",
                max_epochs=1,
                default_root_dir=directory,
                enable_checkpointing=False,
                enable_model_summary=False,
                **options,
            )
            loader = DataLoader(repeated(self.batches, clock.steps), batch_size=None)
            trainer.fit(_Module(self.model, clock, logs), loader)

    def stock(self, clock: Clock) -> None:
        self.fit(clock, logs=True, callbacks=[pl.callbacks.TQDMProgressBar()])

    def ours(self, clock: Clock, logger: AsyncLogger) -> None:
        callbacks = [pl.callbacks.TQDMProgressBar(), AsyncLogCallback(logger)]
        self.fit(clock, logs=True, logger=False, callbacks=callbacks)

    def by_hand(self, clock: Clock) -> None:
        self.fit(clock, logs=False, logger=False, enable_progress_bar=False)


class AccumulatingLlama(Script):
    name = "Accelerate, Llama 1.2B, 4 micro-batches of 4 x 1,024"
    library = "transformers"
    lead, steps, seconds = 1, 2, 28
    micro_batches = 4

    def set_up(self) -> None:
        size = {"hidden_size": 2048, "num_hidden_layers": 16, "num_key_value_heads": 8}
        size = TINY if self.small else {**size, "vocab_size": 128_256}
        config = hf.LlamaConfig(intermediate_size=8192, tie_word_embeddings=True, **size)
        with torch.device(self.device):
            self.model = hf.LlamaForCausalLM(config)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True)
        self.examples = texts(config, *((2, 8) if self.small else (4, 1024)))

    def train(self, clock: Clock, tracker: Any, read: Any, **loading: bool) -> None:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)  # Trainer's
        with tempfile.TemporaryDirectory() as directory:
            accelerator = accelerate.Accelerator(
                cpu=self.device == "cpu",
                log_with=tracker,
                project_dir=directory,
                dataloader_config=accelerate.DataLoaderConfiguration(**loading),
            )
            accelerator.init_trackers("run")
            data = repeated(self.examples, clock.steps * self.micro_batches * len(self.examples))
            loader = DataLoader(data, len(self.examples), pin_memory=self.device == "cuda")
            batches = iter(accelerator.prepare(loader))
            for step in clock.over(range(clock.steps)):
                total = 0.0
                for batch in itertools.islice(batches, self.micro_batches):
                    with self.autocast():
                        loss = self.model(**batch).loss / self.micro_batches
                    loss.backward()
                    total += read(loss) if tracker else 0.0
                torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
                self.optimizer.step()
                self.optimizer.zero_grad()
                accelerator.log({"train/loss": total}, step=step)
            accelerator.end_training()

    def stock(self, clock: Clock) -> None:
        self.train(clock, "tensorboard", torch.Tensor.item)

    def ours(self, clock: Clock, logger: AsyncLogger) -> None:
        self.train(clock, AsyncLogTracker(logger), torch.Tensor.detach)

    def by_hand(self, clock: Clock) -> None:
        self.train(clock, None, None, non_blocking=True)


SCRIPTS = [Gpt2, Vit, LightningResNet, AccumulatingLlama]
