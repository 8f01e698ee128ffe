"""Everything that a user can pickle. It runs with release 0.1, with 0.2 and with today's package.

Stored pickles name the classes of this module, so they must keep their names.
"""

import pickle
from contextlib import suppress

import torch

import asynclog
from asynclog import AsyncLogger, sinks

IS_FIRST_RELEASE = not hasattr(asynclog, "__version__")
BUILT_IN = "Memory", "Console", "Jsonl", "TensorBoard", "Tracker", "MLflow", "Wandb"


def newer(**options):
    """Options that release 0.1 lacks."""
    return {} if IS_FIRST_RELEASE else options


class Keeper:
    def write(self, batch):
        self.batch, self.rows = batch, list(batch.rows())

    def write_media(self, media):
        self.media = media


class PlainTracker:
    def __init__(self):
        self.calls = []

    def log(self, values, step=None):
        self.calls.append((step, values))


class Counting:
    """Gives a built-in sink another `__init__`, and attributes of the user's own."""

    def __init__(self, label, arguments):
        self._users_secret = [label]
        super().__init__(**arguments)
        self.points = 0

    def write(self, batch):
        self.points += len(batch)
        return super().write(batch)


for _name in BUILT_IN:
    if hasattr(sinks, _name):
        globals()[f"Counting{_name}"] = type(
            f"Counting{_name}", (Counting, getattr(sinks, _name)), {}
        )


def all_arguments(name):
    common, charted = {"every": 2, **newer(only=["accuracy", "n"])}, newer(axis="n")
    return common | {
        "Memory": {},
        "Console": {"interval": 3600},
        "Jsonl": {"path": "run.jsonl"},
        "TensorBoard": {"target": "run", **charted},
        "Tracker": {"tracker": PlainTracker(), **charted},
        "MLflow": {
            "tracking_uri": "sqlite:///store.db",
            "experiment": "pickled",
            **newer(layers="none", axis="n"),
        },
        "Wandb": {"native_step": True, "project": "pickled", **newer(layers="none")},
    }[name]  # fmt: skip


def pickles_of_sinks(names=BUILT_IN):
    """Each sink and a subclass of it: unused, open and closed. Not every release can pickle all."""
    pickles = {}
    for name in filter(vars(sinks).get, names):
        plain = getattr(sinks, name)(**all_arguments(name))
        subclass = globals()[f"Counting{name}"]("mine", all_arguments(name))

        def keep(state, both=(plain, subclass)):
            for sink in both:
                with suppress(TypeError, AttributeError):
                    pickles[f"{state} {type(sink).__name__}"] = pickle.dumps(sink)

        keep("unused")
        with AsyncLogger(plain, subclass) as logger:
            if not IS_FIRST_RELEASE:
                logger.count("n", 1, 0)
            logger.log(0.25, 0, name="accuracy")
            logger.flush()
            keep("open")
        keep("closed")
    return pickles


def pickles_of_values():
    memory, keeper = sinks.Memory(), Keeper()
    used = [sinks.TensorBoard("run"), sinks.Jsonl("run.jsonl"), sinks.Console()]
    with AsyncLogger(memory, keeper, *used, strict=True) as logger:
        logger.config({"lr": 0.1})
        logger.flush()
        config = keeper.media
        logger.histogram("weights", torch.tensor([0.0, 1, 4]), 0, bins=2)
        logger.image("sample", torch.ones(2, 3), 0)
        logger.text("note", "hello", 0)
        logger.flush()
        logger.log({"loss": 2.5, "tokens": 2**60 + 1}, 0)
        logger.log(1.25, 1)
        pickles = {"open logger": pickle.dumps(logger)}
    with asynclog.find_syncs(quiet=True) as report:
        torch.ones(()).item()
    with asynclog.SummaryWriter("written", filename_suffix=".mine") as writer:
        writer.add_scalar("loss", 2.5, 0)
        with suppress(TypeError):
            pickles["open writer"] = pickle.dumps(writer)
        refusal = error_of(writer.add_scalar, "loss", torch.ones(2))
    with AsyncLogger(given := sinks.TensorBoard(writer)), writer:
        pass
    with AsyncLogger(remote := sinks.TensorBoard("memory://pickled")):
        pass
    new = [sinks.TensorBoard("run"), sinks.Jsonl("run.jsonl"), sinks.Console()]
    objects = {
        "logger": logger,
        "stats": logger.stats(),
        "memory": memory,
        "media": memory.media,
        "envelope": keeper.media,
        "config": config,
        "batch": keeper.batch,
        "rows": keeper.rows,
        "new sinks": [*new, sinks.MLflow("6d1e"), sinks.Wandb(), sinks.Memory()],
        "used sinks": used,
        "sink with a writer": given,
        "remote sink": remote,
        "closed writer": writer,
        "report": report,
        "errors": [asynclog.NonFiniteError("nan"), sinks.Rejected("no")],
        "more errors": [asynclog.AsyncLogError("closed"), asynclog.AsyncLogWarning("late")],
        "refusal": refusal,
    }
    if not IS_FIRST_RELEASE:
        objects |= newer_objects()
    return pickles | {name: pickle.dumps(value) for name, value in objects.items()}


def newer_objects():
    keeper, model = Keeper(), torch.nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with AsyncLogger(keeper, "counted.jsonl", axis="tokens") as logger:
        logger.count("tokens", 8, 1)
        logger.log(0.5, 1)
        logger.text("note", "hello", 1)
    with AsyncLogger(None) as logger:
        model.watch = logger.watch(model, optimizer, stats=["grad_norm"])
        for logger.step in range(60):
            optimizer.zero_grad()
            model(torch.tensor([100.0 if logger.step == 55 else 1.0])).backward()
            optimizer.step()
    return {
        "batch with an axis": keeper.batch,
        "envelope with an axis": keeper.media,
        "watched model": model,
        "spikes": model.watch.spikes,
        "replay report": asynclog.replay("counted.jsonl", sinks.Memory(), progress=False),
    }


def fit(callback, steps, **options):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def training_step(self, batch):
            self.log("loss", loss := self.layer(batch).sum())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    (module := Module()).layer = torch.nn.Linear(1, 1)
    options |= {"enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(accelerator="cpu", max_steps=steps, callbacks=callback, **options)
    trainer.fit(module, torch.ones(steps, 1, 1))


def pickles_of_integrations():
    import transformers

    from asynclog.integrations.accelerate import AsyncLogTracker
    from asynclog.integrations.lightning import AsyncLogCallback
    from asynclog.integrations.transformers import AsyncLogTrainer

    with AsyncLogger(None, strict=True) as logger:
        watch = newer(watch={"every": 2})
        fit(used := AsyncLogCallback(logger, **watch), 1, logger=False)
        model = torch.nn.Linear(1, 1)
        del used.log, used.log_dict  # Lightning has set these to the module's methods
        arguments = transformers.TrainingArguments("out", use_cpu=True, report_to="none")
        objects = {
            "callback": AsyncLogCallback(logger),
            "used callback": used,
            "tracker": (tracker := AsyncLogTracker(logger)),
            "trainer": AsyncLogTrainer(model, arguments, async_logger=logger, **watch),
            "transformers": transformers.__version__,
        }
        tracker.finish()
    if not IS_FIRST_RELEASE:
        objects["callback without a logger"] = AsyncLogCallback(every_step=False)
    return {name: pickle.dumps(value) for name, value in objects.items()}


def error_of(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return error
    raise AssertionError("the call was accepted")
