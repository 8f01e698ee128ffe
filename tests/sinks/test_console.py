"""The console sink."""

import io
import re

import pytest

from asynclog import AsyncLogger
from asynclog.sinks import Console
from support.waiting import eventually

MANY = {f"m{i}": i for i in range(300)}


@pytest.fixture(autouse=True)
def no_columns(monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)


class Terminal(io.StringIO):
    def isatty(self):
        return True


def printed(*calls, first=None, stream_class=io.StringIO, **options):
    """The lines for these calls of `log`, which all fall into one interval."""
    stream = stream_class()
    with AsyncLogger(Console(3600, stream=stream, **options)) as logger:
        logger.log(first or {"lr": 1}, 0)  # the first write is printed at once
        logger.flush()
        start = stream.tell()
        for values, step in calls:
            logger.log(values, step)
    return stream.getvalue()[start:].splitlines()


def test_it_is_throttled_and_gives_each_value_its_own_step(capsys):
    with AsyncLogger(Console(interval=3600)) as logger:
        for step in range(1, 30):
            logger.log(1 / step, step)
            if step == 10:
                logger.log(2**60, step, name="tokens")
            eventually(lambda step=step: step > 3 or logger.latest.get("loss") == 1 / step)
    assert capsys.readouterr().out.splitlines() == [
        "step 1: loss=1",
        f"step 29: loss=0.03448 | step 10: tokens={2**60}",
    ]


def test_names_and_text_stay_text_in_any_encoding():
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    with AsyncLogger(Console(stream=stream)) as logger:
        logger.log(1, 0, name="a\x1b[2J\nb\u202eλ")
        logger.flush()
        logger.text("note", "ring\a\r")
        logger.config({"optimizer": {"lr": "\x9b1"}})
    assert stream.buffer.getvalue().splitlines() == [
        rb"step 0: a\x1b[2J\nb\u202e\u03bb=1",
        rb"step 0: note=ring\x07\r",
        rb"config: optimizer/lr=\x9b1",
    ]


@pytest.mark.parametrize("width", [40, 80, 200, None])
def test_the_loss_is_first_and_the_rest_is_counted(monkeypatch, width):
    if width:
        monkeypatch.setenv("COLUMNS", str(width))
    [line] = printed((MANY | {"loss": 0.375}, 1))
    assert line.startswith("step 1: loss=0.375 m0=0 ")
    assert (width or 120) - 10 < len(line) <= (width or 120)
    assert line.endswith(f" +{301 - line.count('=')} more")


@pytest.mark.parametrize("step", [3, 9])
def test_a_rare_name_is_not_hidden_by_those_of_every_step(monkeypatch, step):
    monkeypatch.setenv("COLUMNS", "40")
    calls = [(MANY | {"loss": 0.5}, each) for each in range(1, 10)]
    calls.insert(step, ({"val/accuracy": 0.9}, step))
    usual, rare = printed(*calls, first=calls[0][0])
    assert usual.startswith("step 9: loss=0.5 ") and rare == f"step {step}: val/accuracy=0.9"


def test_the_loss_is_first_at_any_step():
    [line] = printed(({"loss": 0.5}, 1), (MANY, 7))
    assert line.startswith("step 1: loss=0.5 | step 7: m0=0 ")


def test_only_gives_the_order():
    calls = ({"val/f1": 1, "val/loss": 2}, 1), ({"loss": 3, "other": 4, "lr": 5}, 2)
    assert printed(*calls, only=["lr", "val/*", "loss"]) == [
        "step 2: lr=5 | step 1: val/loss=2 val/f1=1 | step 2: loss=3"
    ]


def test_nothing_that_only_asks_for_is_left_out(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    call = MANY | {"損" * 100: 0.125}, 1
    *lines, last = printed(call, only="*", stream_class=Terminal)
    assert max(map(len, lines)) <= 40
    assert re.findall(r"(m\d+)=", "\n".join(lines)) == list(MANY)
    assert last == "  " + "損" * 100 + "=0.125"
    [line_in_a_file] = printed(call, only="*")
    assert line_in_a_file.split() == " ".join([*lines, last]).split()


def test_a_config_is_wrapped_and_no_text_is_lost(monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    with AsyncLogger(Console(stream=(stream := Terminal()))) as logger:
        logger.config({"lr": 0.1, "model": "resnet", "batch": 128, "data": "/long" * 20})
        logger.flush()
        logger.text("note", "word  " * 50)
    assert stream.getvalue().splitlines() == [
        "config: lr=0.1 model=resnet",
        "  batch=128",
        "  data=" + "/long" * 20,
        "step 0: note=" + "word  " * 50,
    ]
