"""What a tracked epoch shows in a terminal."""

import os
import pty
import re
import termios
from contextlib import redirect_stderr, suppress

import pytest
from tqdm.utils import disp_len

from asynclog.timing import progress_bar

VALUES = {"loss_scale": 8, "損失": 1, **{f"m{i}": i for i in range(300)}, "loss": 0.25}


@pytest.fixture
def show(logger, monkeypatch):
    """Runs a step at each width. Gives the bar's last frame in each, and the report's lines."""
    monkeypatch.delenv("COLUMNS", raising=False)
    monkeypatch.setattr(progress_bar, "_REDRAW_S", 0)
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)

    def read(stream):
        print("\0", end="", file=stream, flush=True)
        data = b""
        while not data.endswith(b"\0"):
            with suppress(BlockingIOError):
                data += os.read(ours, 2**16)
        return [x.rstrip() for x in re.split("[\r\n]", data[:-1].decode()) if x.strip()]

    def show(*widths, sized=True, **options):
        frames = []

        def loader():
            for width in widths:
                termios.tcsetwinsize(theirs, (24, width))
                yield
                frames.append(read(stream)[-1])

        termios.tcsetwinsize(theirs, (24, widths[0]))
        with open(theirs, "w", encoding="utf-8") as stream, redirect_stderr(stream):
            with logger.epoch(0) as epoch:
                for _ in epoch.track(loader(), total=len(widths) if sized else None, **options):
                    epoch.add(VALUES)
                    with logger.timer("step"):
                        epoch.summary()
            logger.flush()
            return frames, read(stream)

    yield show
    os.close(ours)


@pytest.mark.parametrize("sized", [True, False])
def test_the_bar_has_the_loss_first_at_any_width(show, sized):
    widths = 200, 80, 40
    frames, _ = show(*widths, sized=sized)
    for frame, width in zip(frames, widths, strict=True):
        assert disp_len(frame) < width
        assert re.findall(r"(\S+=[\d.]+)", frame)[0] == "loss=0.25"
        assert f"+{len(VALUES) - frame.count('=')} more" in frame
    assert frames[0].count("=") > 10 and "step/s" in frames[0]


def test_the_bar_heeds_columns(show, monkeypatch):
    monkeypatch.setenv("COLUMNS", "70")
    [frame], _ = show(200, only="loss")
    assert disp_len(frame) == 69 and frame.endswith("loss=0.25]")


def test_the_bar_never_shows_part_of_a_number(show):
    [frame], _ = show(20)
    assert frame == "epoch 0 1/1"


def test_the_report_fits(show):
    _, report = show(40)
    assert report[0].startswith("epoch 0: loss=0.25, ") and report[0].endswith(" more")
    assert max(map(disp_len, report)) <= 40


def test_only_gives_the_names_and_their_order(show):
    [frame], report = show(80, only=["m7", "loss", "m1?", "time/step"])
    assert "m7=7, loss=0.25, m10=10" in frame
    names = re.findall(r"(\S+)=", "\n".join(report))
    assert names == ["m7", "loss", *(f"m{i}" for i in range(10, 20)), "time/step"]


def test_only_is_checked_at_once(logger):
    with logger.epoch(0) as epoch, pytest.raises(TypeError, match="only takes names"):
        epoch.track([], only=[1])


def test_a_redraw_does_not_go_through_all_names(show, monkeypatch):
    sorted_names = []
    monkeypatch.setattr(progress_bar, "priority", lambda name, _: sorted_names.append(name) or 0)
    show(*[80] * 8, only="m*")
    assert len(sorted_names) <= 2 * 300  # again when the timer's name comes
