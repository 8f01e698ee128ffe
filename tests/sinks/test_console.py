"""The console sink."""

import io

from asynclog import AsyncLogger
from asynclog.sinks import Console
from support.waiting import eventually


def test_it_is_throttled_and_gives_each_value_its_own_step(capsys):
    with AsyncLogger(Console(interval=3600)) as logger:
        for step in range(1, 30):
            logger.log(1 / step, step)
            if step == 10:
                logger.log(2**60, step, name="tokens")
            eventually(lambda step=step: step > 3 or logger.latest.get("loss") == 1 / step)
    assert capsys.readouterr().out.splitlines() == [
        "step 1: loss=1",
        f"step 10: tokens={2**60} | step 29: loss=0.03448",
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
