"""transformers: fine-tune distilgpt2 for a few steps, and log each of them with no wait.

python examples/with_transformers.py
tensorboard --logdir runs --samples_per_plugin scalars=1000000

The first run downloads the model (350 MB).
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from asynclog import AsyncLogger
from asynclog.integrations.transformers import AsyncLogTrainer

MODEL = "distilbert/distilgpt2"
BLOCK = 16
TEXT = """The keeper climbs the tower at dusk and lights the lamp. She writes the wind and the tide
in her book, and then she watches the sea. A ship passes, and she writes down its name. The ship
does not stop while she writes, and the lamp does not stop turning. At midnight she winds the
clock, makes tea, and writes the wind and the tide again. Fog comes in before dawn, so she sounds
the horn until the rocks are clear. When the sun is up she puts out the lamp, wipes the salt from
the glass, and carries the book down the stairs. Once a month a boat takes the book to the harbour,
where a clerk reads about the wind, the tide and the ships, long after they have gone by."""

tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT.replace("\n", " "))["input_ids"]
blocks = [tokens[start : start + BLOCK] for start in range(0, len(tokens) - BLOCK, BLOCK)]
examples = [{"input_ids": block, "labels": block} for block in blocks]

args = TrainingArguments(
    output_dir="runs/transformers",
    max_steps=8,
    per_device_train_batch_size=2,
    eval_strategy="steps",
    eval_steps=4,
    save_strategy="no",
    report_to="none",
    dataloader_pin_memory=torch.cuda.is_available(),
)
with AsyncLogger(args.output_dir) as logger:
    trainer = AsyncLogTrainer(
        model=AutoModelForCausalLM.from_pretrained(MODEL),
        args=args,
        train_dataset=examples[:-2],
        eval_dataset=examples[-2:],
        async_logger=logger,
    )
    trainer.train()
