"""The Python blocks of the README and the docs run, and their links lead somewhere."""

import re
import warnings
from textwrap import dedent

import pytest
import wandb

from asynclog import AsyncLogger, AsyncLogWarning
from support.tensorboard import scalars, serve
from support.waiting import ROOT, eventually

PRELUDE = (ROOT / "tests/support/docs_prelude.py").read_text()
PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("docs/*.md")),
]
BLOCKS = {
    f"{page.stem}-{number}": source
    for page in PAGES
    for number, source in enumerate(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)
    )
}


def lightning(given):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = given["model"]

        def training_step(self, batch):
            self.log("loss", loss := given["evaluate"](*batch))
            return loss

        def validation_step(self, batch):
            self.log("val/loss", given["evaluate"](*batch))

        def configure_optimizers(self):
            return given["optimizer"]

    def trainer(**options):
        return pl.Trainer(accelerator="cpu", max_epochs=1, **options)

    return {"Trainer": trainer, "module": Module()}


def transformers(given):
    import transformers as hf

    config = hf.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1)
    return {
        "model": hf.GPT2LMHeadModel(config),
        "args": hf.TrainingArguments("out", use_cpu=True, max_steps=2, report_to="none"),
        "data": [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8,
        "Seq2SeqTrainer": hf.Seq2SeqTrainer,
    }


def accelerate(given):
    from accelerate import Accelerator

    return {"Accelerator": Accelerator}


@pytest.fixture
def execute(logger, request):
    def execute(source):
        names = {"logger": logger}
        exec(PRELUDE, names)
        for framework in (lightning, transformers, accelerate):
            if f"integrations.{framework.__name__}" in source:
                names |= framework(names)
        if "AsyncLogger(run)" in source or "Wandb(run" in source:
            names |= {"run": request.getfixturevalue("run"), "wandb": wandb}
        exec(source, names)
        assert logger.flush()

    return execute


def block_with(text):
    (source,) = (source for source in BLOCKS.values() if text in source)
    return source


@pytest.mark.parametrize("name", BLOCKS)
def test_the_block_runs_without_a_warning(execute, name):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        execute(BLOCKS[name])
    assert [each.message for each in caught if each.category is AsyncLogWarning] == []


def test_the_recipe_for_accumulation_gives_a_point_for_each_optimizer_step(execute, history):
    execute(block_with("accumulation = 4"))
    assert [step for step, _ in history()["loss"]] == [0, 1]


def test_the_recipe_for_perplexity_gives_five_for_five_equal_choices(execute, history):
    execute(block_with("val/perplexity"))
    assert history()["val/perplexity"] == [(0, pytest.approx(5))]


def test_the_recipe_for_resuming_gives_one_curve(execute):
    execute(block_with("checkpoint.pt"))
    assert [step for step, _ in scalars("runs/exp1")["loss"]] == list(range(200))


def test_the_recipe_for_an_unfused_checkpoint_keeps_a_scaler_working(execute):
    step = """
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(evaluate(x, y)).backward()
        scaler.step(optimizer)
    """
    fuse = "optimizer = torch.optim.SGD(model.parameters(), fused=True)\n"
    with pytest.raises(AssertionError):
        execute(fuse + "optimizer.load_state_dict(checkpoint['optimizer'])" + dedent(step))
    execute(fuse + block_with('group["fused"]') + dedent(step))


def tensorboard_options():
    """What follows the directory, in each TensorBoard command of the docs and the examples."""
    texts = [path.read_text() for path in [*PAGES, *ROOT.glob("examples/*.py")]]
    return re.findall(r"tensorboard --logdir \S+([\w =-]*)", "\n".join(texts))


@pytest.mark.slow
@pytest.mark.parametrize("fast", [True, False])
def test_each_tensorboard_command_shows_the_spikes_that_the_default_hides(fast):
    (options,) = {tuple(each.split()) for each in tensorboard_options()}
    curve = [(step, 100.0 if step % 250 == 7 else 1.0) for step in range(5000)]
    with AsyncLogger("runs") as logger:
        for step, loss in curve:
            logger.log(loss, step)
    with serve("runs", fast, options) as server:
        assert server.shows({"loss": curve})
    with serve("runs", fast, ()) as server:
        assert eventually(lambda: server.scalars().get("loss", [])[-1:] == curve[-1:])
        shown = [loss for _, loss in server.scalars()["loss"]]
    assert len(shown) == 1000 and shown.count(100.0) < 20


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
