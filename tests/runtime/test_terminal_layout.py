"""The order of values in a terminal, and fitting them to its width."""

import io
import os
import pty
import termios

import pytest
from tqdm.utils import disp_len

from asynclog.runtime import terminal
from asynclog.runtime.layout import Layout, Value, priority


@pytest.fixture(autouse=True)
def narrow(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")


def fit(numbers, stream=None):
    return Layout(stream).fit([Value(*item) for item in numbers.items()], len(numbers), 40)


@pytest.mark.parametrize(
    "names",
    [
        ["loss", "train/loss", "val_loss", "loss_bbox", "accuracy", "time/loss"],
        ["Loss/train", "Loss/val", "loss/scale"],
        ["train_loss", "valLoss", "loss_max"],
        ["rank_loss", "loss_ema", "loss_max_rank"],
        ["loss_ce", "loss_scale"],
        ["losses/policy", "glossary"],
    ],
)
def test_the_real_loss_is_first(names):
    priorities = [priority(name, None) for name in names]
    assert priorities == sorted(set(priorities))


@pytest.mark.parametrize(
    "name", ["x" * 1000, "損失" * 100, "\x1b\n" * 50], ids=["long", "wide", "control"]
)
def test_a_long_name_is_shortened_if_first_and_else_passed_over(name):
    line = fit({name: 0.125, "lr": 1})
    assert disp_len(line) <= 40 and line.isprintable()
    assert "..." in line and line.endswith("=0.125 lr=1")
    assert fit({"loss": 2, name: 0.125, "lr": 1}) == "loss=2 lr=1 +1 more"


def test_what_is_measured_is_what_is_written():
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    assert fit({"λ" * 5: 1, "μμ": 2}, stream) == r"\u03bb" * 5 + "=1 +1 more"


def test_huge_integers_are_exact_or_rounded_but_never_cut():
    assert fit({"tokens": 2**60}) == f"tokens={2**60}"
    assert fit({"tokens": 10**300}) == "tokens=1e+300"
    assert fit({"train/tokens_in_all_so_far": 2**60}) == "train/tokens_in_all_so_far=1.153e+18"


@pytest.mark.parametrize(
    ("columns", "of_terminal", "of_file"),
    [("", 90, 120), ("0", 90, 120), ("wide", 90, 120), ("60", 60, 60), ("200", 90, 200)],
)
def test_the_width_is_the_streams_own(monkeypatch, columns, of_terminal, of_file):
    monkeypatch.setenv("COLUMNS", columns)
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 90))

    class Notebook(io.StringIO):
        def fileno(self):
            return theirs

    with open(theirs, "w") as stream:
        assert terminal.width(stream) == of_terminal
        assert terminal.width(Notebook()) == terminal.width(None) == of_file
    os.close(ours)
