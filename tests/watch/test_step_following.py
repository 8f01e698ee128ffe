"""Points are logged at the step of their loss, in whatever order a loop does things.

A loop is a string: F, B and O are the forward pass, the backward pass and the optimizer's step.
L logs the loss, and the other letters are in `Loop`. The gradient is the step's own number.
"""

import threading

import pytest
import torch
from torch import nn

from asynclog import AsyncLogger, AsyncLogWarning
from asynclog.capture.step_clock import optimizers

ORDERS = """
    FBOL FBLO FLBO FLSBO FSBOL FBOK FBKO FKSBO FBMLO FLBMO RFBOL RFLBO FBOVL VFLBO FBTOTL
    FBO!L FBOL! FBL!O FBLO! FBO!K FBFBOL FBLFBLO FBLFBOL FBOAL FLABO FBMfBMOL FBONX FBOLX FBLFBLFBOL
"""


class Loop:
    def __init__(self, logger, depth):
        """`depth`: how many nodes a forward pass makes. A compiled one makes one."""
        self.logger, self.depth = logger, depth
        self.model = nn.ParameterDict({"w": torch.ones(()), "v": torch.ones(())})
        self.optimizers = [torch.optim.SGD([p], lr=0) for p in (self.model["w"], self.model["v"])]
        self.loss = torch.ones(())

    def watch(self, optimizers=1):
        self.watching = self.logger.watch(
            self.model, self.optimizers[:optimizers], stats="grad_max"
        )
        return self

    def run(self, letters, numbers, log_every=1):
        for step in numbers:
            for letter in letters:
                if letter not in "LK" or step % log_every == 0:
                    self.do(letter, step)

    def do(self, letter, step):
        log = self.logger.log
        match letter:
            case "F":
                self.model.zero_grad()
                self.loss = self.forward()
            case "f":  # with accumulation
                self.loss = self.forward()
            case "B":
                for parameter in self.model.values():
                    known = parameter.grad
                    parameter.grad = (torch.ones(()) if known is None else known).fill_(step)
                self.loss.backward(torch.zeros(()))
            case "O" | "P":
                self.optimizers[letter == "P"].step()
            case "L":
                log(self.loss, step)
            case "K":
                log({"train/Loss": self.loss * 2, "perplexity": self.loss.exp()}, step)
            case "C":
                log(self.loss)
            case "S":
                self.loss = self.loss / 4
            case "M":
                self.watching.measure()
            case "R":
                log({"lr": 0.1}, step)
            case "V":
                log({"val/loss": 0.1, "eval_loss": 0.2}, step // 3)
            case "E":  # an evaluation that forgot no_grad
                for _ in range(5):
                    self.forward()
            case "A":  # arithmetic on the parameters, as for a penalty or a moving average
                for _ in range(2):
                    self.forward()
            case "G":  # as nanoGPT does, ahead of the step
                if step % 20 == 0:
                    log({"train/loss": 0.1, "val/loss": 0.2, "lr": 0.1}, step)
            case "N":
                log({"nll": 0.1}, step)
            case "X":
                if step % 4 == 3:
                    log({"epoch_loss": 0.1}, step // 4)
                    log({"mean_loss": 0.1}, step // 4)
            case "T":
                thread = threading.Thread(target=log, args=({"other_loss": 1}, 0))
                thread.start()
                thread.join()
            case "!":
                self.logger.flush()

    def forward(self):
        loss = self.model["w"]
        for _ in range(self.depth):
            loss = loss.clone()
        return loss


def own_numbers(numbers):
    return [(step, step) for step in numbers]


@pytest.mark.parametrize("depth", [1, 30])
@pytest.mark.parametrize("first", [0, 1, 1_000])
@pytest.mark.parametrize("letters", ORDERS.split())
def test_in_any_order(logger, history, letters, first, depth):
    numbers = range(first, first + 5)
    loop = Loop(logger, depth).watch()
    if letters.startswith(
        "FBO!"
    ):  # a flush cannot wait for the first loss, which says where we are
        loop.run("FBOL", numbers[:1])
        loop.run(letters, numbers[1:])
    else:
        loop.run(letters, numbers)
    assert history()["grad_max/w"] == own_numbers(numbers)


@pytest.mark.parametrize("letters", ["FBOL", "FBLO", "FLBO", "FLSBO", "FBOK", "GFBOL", "FBMfBMOL"])
@pytest.mark.parametrize("first", [0, 1, 1_003])
def test_a_loop_that_logs_only_now_and_then(logger, history, letters, first):
    numbers = range(first, first + 47)
    Loop(logger, 30).watch().run(letters, numbers, log_every=10)
    assert history()["grad_max/w"] == own_numbers(numbers)


@pytest.mark.parametrize("depth", [1, 30])
@pytest.mark.parametrize("letters", ["FBOL", "FBLO", "FLBO"])
@pytest.mark.parametrize("name", ["loss", "val/loss"])
@pytest.mark.parametrize("first", [0, 1])
def test_a_loop_that_evaluates_first(logger, history, letters, name, first, depth):
    loop = Loop(logger, depth).watch()
    logger.log({name: 1.0}, 0)
    loop.run(letters, range(first, 4))
    assert history()["grad_max/w"] == own_numbers(range(first, 4))


def test_an_evaluation_with_gradients_between_the_step_and_its_loss(logger, history):
    loop = Loop(logger, 30).watch()
    for step, letters in enumerate(["FBOL", "FBOEL", "FBOL", "FBOLE", "FBOL"]):
        loop.run(letters, [step])
    assert history()["grad_max/w"] == own_numbers(range(5))


@pytest.mark.parametrize("letters", ["FBOC", "FBCO", "FCBO", "FBO"])
@pytest.mark.parametrize("resume_step", [None, 50])
def test_a_loop_that_gives_no_steps(memory, letters, resume_step, monkeypatch):
    monkeypatch.setattr(optimizers, "MAX_WAITING", 2)
    numbers = range(resume_step or 0, (resume_step or 0) + 5)
    with AsyncLogger(memory, resume_step=resume_step) as logger:
        Loop(logger, 30).watch().run(letters, numbers)
    assert memory.history["grad_max/w"] == own_numbers(numbers)


def test_a_guess_that_proves_wrong_gets_a_warning(logger, history):
    loop = Loop(logger, 30).watch()
    loop.run("FBO!", [501])
    with pytest.warns(AsyncLogWarning, match="counted them from 0, but the loop is at step 505"):
        loop.run("FBOL", range(502, 508), log_every=5)
    assert history()["grad_max/w"] == [(0, 501), *own_numbers(range(502, 508))]


def test_a_loop_that_counts_from_1_finds_its_step_after_a_flush(logger, history):
    loop = Loop(logger, 30).watch()
    with pytest.warns(AsyncLogWarning, match="set logger.step"):
        loop.run("FBO!L", range(1, 6))
    assert history()["grad_max/w"] == [(0, 1), *own_numbers(range(2, 6))]


def test_counting_that_has_passed_a_loss_for_each_epoch_goes_on(logger, history, monkeypatch):
    monkeypatch.setattr(optimizers, "MAX_WAITING", 2)
    loop = Loop(logger, 30).watch()
    for epoch in range(3):
        loop.run("FBO", range(5 * epoch, 5 * epoch + 5))
        loop.run("L", [epoch])
    assert history()["grad_max/w"] == own_numbers(range(15))


def test_micro_batches_that_log_at_the_count_of_finished_steps(logger, history):
    loop = Loop(logger, 30).watch()
    for step in range(1, 5):
        loop.run("FBLFBL", [step - 1])
        loop.run("FBOL", [step])
    assert history()["grad_max/w"] == own_numbers(range(1, 5))


def test_a_fixed_step_decides(logger, history):
    loop = Loop(logger, 30).watch()
    for step in (5, 7, 20):
        logger.step = step
        loop.run("FBO", [step])
    assert history()["grad_max/w"] == own_numbers([5, 7, 20])
    logger.log(1.0)
    assert not logger._recorder.log_listeners  # so `log` has nothing more to do
    logger.step = None
    loop.run("FBLO", [21, 22, 25])
    assert history()["grad_max/w"][3:] == own_numbers([21, 22, 25])


@pytest.mark.parametrize("depth", [1, 30])
def test_steps_that_count_micro_batches(logger, history, depth):
    loop = Loop(logger, depth).watch()
    for step in range(12):
        loop.run("FBOL" if step % 4 == 3 else "FBL", [step])
    assert history()["grad_max/w"] == own_numbers([3, 7, 11])


def test_steps_that_count_tokens(logger, history):
    Loop(logger, 30).watch().run("FBOL", range(0, 1_001, 100), log_every=500)
    assert history()["grad_max/w"] == own_numbers(range(0, 1_001, 100))


@pytest.mark.parametrize(
    "letters", ["FBOPL", "FBLOP", "FBOLP", "FBOFBPL", "FBLOFBP", "FBOLFBPL", "FBOFBOFBPL"]
)
@pytest.mark.parametrize("log_every", [1, 3])
def test_two_optimizers(logger, history, letters, log_every):
    loop = Loop(logger, 30).watch(optimizers=2)
    loop.run(letters, range(7), log_every)
    assert history()["grad_max/w"] == history()["grad_max/v"] == own_numbers(range(7))


def test_many_optimizer_steps_to_each_of_the_loops_are_not_merged(logger, history):
    with pytest.warns(AsyncLogWarning, match="numbers them itself: set logger.step"):
        Loop(logger, 30).watch().run("FBOFBOFBOL", range(4))
        assert history()["grad_max/w"] == [(step, step // 3) for step in range(12)]


def test_a_step_that_the_loop_gives_up_after_measuring(logger, history):
    loop = Loop(logger, 30).watch()
    for step, letters in enumerate(["FBMOL", "FBML", "FBMOL", "FBML"]):
        loop.run(letters, [step])
    loop.watching.close()
    assert history()["grad_max/w"] == own_numbers(range(4))
