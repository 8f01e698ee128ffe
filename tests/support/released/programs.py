"""Seeded programs that use only the documented names of release 0.2.

Each takes `new_logger(sinks={...}, **options)`, which makes a logger with every kind of sink, and
`draw()`, which gives the next seeded value. The values are eighths, so their sums are exact.
Never change a program: add one, and run tests/data/make_curves.py again.
"""

import threading
from contextlib import suppress

import numpy as np
import torch
from PIL import Image

import asynclog

PROGRAMS = {}
FOR_TRACKERS = []  # these also run with wandb and MLflow, which take a second for each


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def also_for_trackers(function):
    FOR_TRACKERS.append(function.__name__)
    return function


class Training:
    """Two layers whose weights stay short binary fractions, and so are the same on any CPU."""

    def __init__(self):
        self.model = torch.nn.Sequential(*(torch.nn.Linear(2, n, bias=False) for n in (2, 1)))
        for weight in self.model.parameters():
            weight.data = torch.arange(1.0, weight.numel() + 1).view_as(weight) / 4
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.25)

    def watch(self, logger, stats=("grad_max",), **options):
        return logger.watch(self.model, self.optimizer, stats=stats, **options)

    def backward(self, x):
        (loss := self.model(torch.stack([x, x / 2]) / 4).sum()).backward()
        return loss

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()
        for weight in self.model.parameters():
            weight.data = (weight.data * 16).round() / 16

    def step(self, x):
        loss = self.backward(x)
        self.update()
        return loss


# Values and steps


@program
def kinds_of_value(new_logger, draw):
    with new_logger() as logger:
        for step in range(2):
            logger.log(draw(), step)
            logger.log({"top": {"1": draw().half(), 5: draw().item()}}, step, name="val")
            logger.log(torch.stack([draw(), draw()]), step, name=["cat", "dog"])
            logger.log({"iou": torch.stack([draw(), draw()]), "lr": [0.5], "auc": None}, step)
            logger.log({"big": torch.tensor(2**60 + step), "flag": True, "np": np.int8(3)}, step)
        logger.log({"nan": float("nan"), "inf": torch.tensor(float("-inf"))}, 1)


@program
def given_steps(new_logger, draw):
    with new_logger() as logger:
        for step in (0, np.int64(3), torch.tensor(4), 10, 2**40):
            logger.log(draw(), step)
        logger.log(draw(), 3, name="late")


@program
def a_name_goes_back(new_logger, draw):
    with new_logger() as logger:
        for step in (4, 5, 6, 1, 2):
            logger.log(draw(), step)


@program
def counted_steps(new_logger, draw):
    with new_logger() as logger:
        for index in range(5):
            logger.log(draw())
            logger.log({"lr": draw(), "norm": draw()})
            if index % 2:
                logger.log(draw(), name="seldom")
                logger.text("note", f"pass {index}")


@program
def counted_steps_beside_given_ones(new_logger, draw):
    with new_logger() as logger:
        for epoch in range(2):
            for _ in range(3):
                logger.log(draw())
            logger.log(draw(), epoch, name="val")
        logger.log(draw(), 20, name="jump")
        logger.log(draw())
        logger.log(draw())


@program
def fixed_steps(new_logger, draw):
    with new_logger() as logger:
        for step in (10, 12, 14):
            logger.step = step
            logger.log(draw())
            logger.log(draw())
            logger.log(draw(), step // 2, name="own")
            logger.text("note", "fixed")
        logger.step = None
        logger.log(draw())
        logger.log(draw())


@program
def steps_from_another_thread(new_logger, draw):
    with new_logger() as logger, logger.epoch(0):
        for step in range(3):
            logger.step = step
            hook = threading.Thread(target=logger.log, args=[{"hooked": draw()}])
            hook.start()
            hook.join()
            logger.log(draw())


@program
def a_flush_between_micro_batches(new_logger, draw):
    with new_logger() as logger:
        for step in range(3):
            logger.log(draw(), step)
            logger.flush()
            logger.log(draw(), step)


# Rules, windows and selections

RULES = {name: name for name in ("sum", "min", "max", "last", "max_rank")}


@program
def rules_in_a_step(new_logger, draw):
    with new_logger(reduce=RULES | {"n/*": "sum", "n/peak*": "max", "n/peak0": "min"}) as logger:
        for step in range(2):
            for weight in (1, torch.tensor(3), 0):
                names = ["mean", *RULES, "n/seen", "n/peak0", "n/peak1"]
                logger.log({name: draw() for name in names}, step, weight=weight)
        logger.log(draw(), 1, name="weightless", weight=0)


@program
@also_for_trackers
def windows(new_logger, draw):
    with new_logger(every=3, reduce=RULES | {"loss": ("mean", "max", "min")}) as logger:
        for step in range(0, 16, 2):
            for weight in (1, 3):
                logger.log({name: draw() for name in ("loss", *RULES)}, step, weight=weight)
            if step % 8 == 0:
                logger.log(draw(), step, name="seldom")


@program
def a_flush_ends_a_window(new_logger, draw):
    with new_logger(every=4) as logger:
        for step in range(11):
            logger.log(draw(), step)
            if step == 5:
                logger.flush()


@program
def a_sinks_own_every_and_only(new_logger, draw):
    options = {"every": 2, "only": ["loss*", "val/*"]}
    with new_logger(sinks=options, every=4, reduce={"loss": ("mean", "max")}) as logger:
        logger.config({"lr": 0.5})
        for step in range(6):
            logger.log({"loss": draw(), "lr": draw(), "val": {"a": draw()}}, step)
        logger.text("val/note", "in", 5)
        logger.text("note", "out", 5)


# Epochs and names


@program
@also_for_trackers
def epochs(new_logger, draw):
    with new_logger(reduce={"loss": ("mean", "max"), "acc@1": "max"}) as logger:
        logger.config({"lr": 0.5, "model": {"layers": [2, 3], "name": "mlp"}})
        for epoch in range(2):
            with logger.epoch(epoch):
                for step in range(3 * epoch, 3 * epoch + 3):
                    logger.log(draw(), step)
                    logger.log(draw(), step)
            with logger.epoch(epoch, "val") as val:
                for weight in (1, 3):
                    val.add({"loss": draw(), "acc@1": draw()}, weight=weight)
            logger.log(val["loss"], step, name="read back")
            logger.text("note", f"epoch {epoch}")
            logger.image("sample", torch.ones(2, 3) * epoch)
            logger.histogram("weights", torch.arange(4.0) + epoch, bins=2)


@program
def steps_of_summaries(new_logger, draw):
    with new_logger(every=4) as logger:
        with logger.epoch(7, "first") as epoch:
            epoch.add(draw())
        with logger.epoch(0, "outer", step=100):
            logger.log(draw(), 8)
            with logger.epoch(0, "inner"):
                logger.log(draw(), 9, name="probe")
            logger.log(draw(), 10)
        with suppress(KeyError), logger.epoch(0, "broken") as epoch:
            epoch.add(draw())
            raise KeyError
        logger.step = 50
        with logger.epoch(0, "fixed") as epoch:
            epoch.add(draw())


@program
def summaries_whose_names_are_taken(new_logger, draw):
    with new_logger() as logger:
        for step in range(2):
            with logger.epoch(step, "train"):
                logger.log(draw(), step, name="train/loss")
            with logger.epoch(step, "val") as val:
                val.add({"loss": draw(), "accuracy": draw(), "val/f1": draw()})
        logger.flush()
        logger.log(draw() + 10, 2, name="val/loss")
        with logger.epoch(2, "val") as val:
            val.add(draw())
        logger.flush()
        logger.text("val/accuracy", "good", 2)


@program
def derived_names_that_are_taken(new_logger, draw):
    with new_logger(reduce={"loss": ("mean", "max")}) as logger:
        for step in range(3):
            logger.log({"loss_max": draw(), "loss": draw(), "tokens": draw()}, step)
            logger.count("tokens", 8, step)


@program
def media_under_a_scalars_name(new_logger, draw):

    with new_logger() as logger:
        logger.log({"phase": draw(), "sample": draw()}, 0)
        logger.log({"phase": "warm-up", "sample": Image.new("L", (3, 2), 255)}, 1)


@program
def media(new_logger, draw):
    with new_logger(every=10) as logger:
        logger.config({"lr": 0.5, "model": {"layers": [2, 3]}})
        logger.config({"seed": 1})
        for step in (0, 5):
            values = torch.stack([draw() for _ in range(8)] + [torch.tensor(float("inf"))])
            logger.histogram("weights", values, step, bins=4)
            logger.image("grey", torch.full((2, 3), step, dtype=torch.uint8), step)
            logger.image("batch", torch.ones(4, 3, 2, 2) * step, step, value_range=(0, 5))
            logger.text("note", f"<b>step</b> {step}", step)


# Counters, timers and restarts


@program
def counts_with_steps(new_logger, draw):
    with new_logger(every=2, totals={"tokens": 2**55}) as logger:
        for epoch in range(2):
            with logger.epoch(epoch):
                for step in range(3 * epoch, 3 * epoch + 3):
                    logger.count("tokens", torch.tensor(step + 1), step)
                    logger.count("seconds", draw(), step)
                    logger.log(draw(), step)
        logger.count("tokens", 100, 1)


@program
def counts_after_the_log(new_logger, draw):
    with new_logger() as logger:
        for step in range(10, 50, 10):
            logger.log(draw(), step)
            logger.count("tokens", step)


@program
def counts_before_the_log(new_logger, draw):
    with new_logger() as logger:
        for step in range(10, 50, 10):
            logger.count("tokens", step)
            logger.count("tokens", 1)
            logger.log(draw(), step)


@program
def counts_with_counted_steps(new_logger, draw):
    with new_logger() as logger:
        for _ in range(4):
            logger.count("before")
            logger.log(draw())
            logger.count("after", 2)


@program
def counts_in_a_loop_that_seldom_logs(new_logger, draw):
    with new_logger() as logger:
        for step in range(9):
            logger.count("tokens", 4)
            if step % 3 == 2:
                logger.log(draw(), step)


@program
@also_for_trackers
def an_axis(new_logger, draw):
    with new_logger(axis="tokens") as logger:
        with logger.epoch(0):
            for step in range(4):
                logger.step = step
                logger.log(draw())
                logger.count("tokens", 10 + step)
        logger.log(draw(), 1, name="late")
        logger.text("note", "at two", 2)


@program
def an_axis_with_windows(new_logger, draw):
    with new_logger(axis="tokens", every=2) as logger:
        for step in range(5):
            logger.count("tokens", 2.5, step)
            logger.log(draw(), step)


@program
def timers_with_steps(new_logger, draw):
    with new_logger() as logger:
        for step in (3, 5, 7):
            with logger.timer("given", step + 1):
                logger.step = step
            with logger.timer("fixed"):
                logger.log(draw())


@program
def timers_before_the_log(new_logger, draw):
    with new_logger() as logger:
        for step in range(10, 40, 10):
            with logger.timer("forward"):
                loss = draw()
            logger.log(loss, step)


@program
def timers_with_counted_steps(new_logger, draw):
    with new_logger() as logger:
        for _ in range(3):
            with logger.timer("forward"):
                loss = draw()
            logger.log(loss)


@program
def tracked_loops(new_logger, draw):
    with new_logger() as logger:
        for epoch in range(2):
            with logger.epoch(epoch) as train:
                for step in train.track(range(3 * epoch, 3 * epoch + 3), quiet=True):
                    logger.log(draw(), step)
            with logger.epoch(epoch, "val") as val:
                for _ in val.track(range(2), quiet=True):
                    val.add(draw())


@program
def a_restart(new_logger, draw):
    with new_logger() as logger:
        for step in range(5):
            logger.log(draw(), step)
        logger.text("note", "kept", 2)
        logger.text("note", "discarded", 3)
    with new_logger(resume_step=3) as logger:
        logger.log(draw())


@program
def a_restart_with_an_axis(new_logger, draw):
    for steps, options in (range(4), {}), ([2], {"resume_step": 2, "totals": {"tokens": 20}}):
        with new_logger(axis="tokens", **options) as logger:
            for step in steps:
                logger.count("tokens", 10, step)
                logger.log(draw(), step)


@program
def a_restart_at_zero(new_logger, draw):
    for steps, options in (range(2), {}), ([0], {"resume_step": 0}):
        with new_logger(**options) as logger:
            for step in steps:
                logger.log(draw(), step)


# Watches


@program
@also_for_trackers
def a_watch_of_everything(new_logger, draw):
    training = Training()
    stats = "grad_norm", "grad_max", "grad_zeros", "weight_norm", "weight_max", "update_ratio"
    with new_logger() as logger:
        training.watch(logger, stats, outputs="0")
        for step in range(3):
            logger.log(training.step(draw()), step)


@program
def a_watch_with_the_loss_logged_first(new_logger, draw):
    training = Training()
    with new_logger() as logger:
        training.watch(logger)
        for step in range(10, 40, 10):
            for _ in range(2):
                logger.log(training.backward(draw()), step)
            training.update()


@program
def a_watch_with_counted_steps(new_logger, draw):
    training = Training()
    with new_logger() as logger:
        training.watch(logger, every=2)
        for _ in range(5):
            logger.log(training.step(draw()))


@program
def a_watch_with_fixed_steps_and_windows(new_logger, draw):
    training = Training()
    with new_logger(every=2, axis="tokens") as logger:
        training.watch(logger)
        for step in range(5, 10):
            logger.step = step
            logger.count("tokens", 4)
            training.step(draw())


@program
def a_watch_in_a_loop_that_seldom_logs(new_logger, draw):
    training = Training()
    with new_logger() as logger:
        training.watch(logger)
        for step in range(7):
            loss = training.step(draw())
            if step % 3 == 0:
                logger.log(loss, step)
                logger.log(draw(), step // 3, name="val/loss")


@program
def two_watches_and_a_taken_name(new_logger, draw):
    first, second = Training(), Training()
    with new_logger() as logger:
        first.watch(logger)
        second.watch(logger)
        for step in range(2):
            logger.step = step
            logger.log(draw(), name="grad_max/0.weight")
            logger.log(first.step(draw()) + second.step(draw()))


@program
def a_watch_with_clipping(new_logger, draw):
    training = Training()
    with new_logger() as logger:
        watch = training.watch(logger)
        for step in range(2):
            logger.log(training.backward(draw() + 4), step)
            if step == 0:
                watch.measure()
            torch.nn.utils.clip_grad_value_(training.model.parameters(), 0.125)
            training.update()


# The drop-in


@program
def the_drop_in(new_logger, draw):
    with asynclog.SummaryWriter("board") as writer:
        for step in (0, 1, 1, 2, 3):
            writer.add_scalar("loss", draw(), step)
        writer.add_scalar("no step", draw())
        writer.add_scalars("pair", {"a": draw(), "b": draw()}, 4)
        writer.add_histogram("weights", torch.stack([draw() for _ in range(8)]), 2)
        writer.add_image("sample", torch.ones(3, 2, 2), 2)
        writer.add_text("note", "hello", 4)
    with asynclog.SummaryWriter("board", purge_step=3) as writer:
        writer.add_scalar("resumed", draw(), 3)
