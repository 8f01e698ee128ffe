"""The order of values in a terminal, and fitting them to its width."""

import io
import os
import pty
import termios

import pytest

from asynclog.runtime import terminal


def fit(numbers, stream=None):
    items = map(terminal.format_value, numbers, numbers.values())
    return terminal.fit_line(items, len(numbers), 40, stream)


@pytest.mark.parametrize(
    "names",
    [
        ["loss", "train/loss", "loss_bbox", "accuracy", "epoch/loss", "epoch/lr", "time/loss"],
        ["Loss/train", "loss_scale", "lr"],
        ["valLoss", "loss_max"],
        ["losses/policy", "glossary"],
    ],
)
def test_the_real_loss_is_first(names):
    priorities = [terminal.priority(name, None) for name in names]
    assert priorities == sorted(set(priorities))


def test_a_line_is_cut_between_values_and_counts_the_rest():
    assert fit({"a" * 34: 1, "b": 2}) == "a" * 34 + "=1 b=2"
    assert fit({"a" * 30: 1, "b": 2, "c": 3, "d": 4}) == "a" * 30 + "=1 +3 more"
    assert fit({"loss": 2, "損失" * 8: 1}) == "loss=2 +1 more"  # each character takes two columns
    assert fit({"x" * 100: 0.125, "lr": 1}) == "x" * 100 + "=0.125 +1 more"
    assert fit({"a\x1b\n": 1}) == r"a\x1b\n=1"
    assert fit({}) == ""


def test_what_is_measured_is_what_is_written():
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    assert fit({"λ" * 5: 1, "μμ": 2}, stream) == r"\u03bb" * 5 + "=1 +1 more"


def test_huge_integers_are_exact_or_rounded_but_never_cut():
    assert fit({"tokens": 2**60}) == f"tokens={2**60}"
    assert fit({"tokens": 10**300}) == "tokens=1e+300"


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
