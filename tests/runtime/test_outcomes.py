"""Every sink can learn how the run ended."""

import signal
import sys
import textwrap
from contextlib import ExitStack, suppress

import pytest

from asynclog import AsyncLogger
from support.waiting import run_script


class Told:
    def open(self, context):
        self.context = context
        assert context.outcome is None

    def write(self, batch):
        pass

    def close(self):
        self.outcome = self.context.outcome


def with_block(logger, error):
    with logger:
        raise error


def exit_stack(logger, error):
    with ExitStack() as stack:
        stack.enter_context(logger)
        raise error


def try_finally(logger, error):
    try:
        raise error
    finally:
        logger.close()


@pytest.mark.parametrize("script", [with_block, exit_stack, try_finally])
@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (RuntimeError(), "failed"),
        (SystemExit(3), "failed"),
        (SystemExit("no data"), "failed"),
        (KeyboardInterrupt(), "killed"),
        (SystemExit(143), "killed"),
        (SystemExit(), "finished"),
        (SystemExit(0), "finished"),
        (GeneratorExit(), "finished"),
    ],
    ids=repr,
)
def test_an_exception(script, error, outcome):
    logger = AsyncLogger(sink := Told())
    with pytest.raises(type(error)):
        script(logger, error)
    assert sink.outcome == outcome


def test_an_exception_that_was_handled_or_is_older_than_the_run(monkeypatch):
    monkeypatch.setattr(sys, "last_value", KeyError(), raising=False)
    with AsyncLogger(first := Told()), suppress(KeyError):
        raise KeyError
    try:
        raise MemoryError
    except MemoryError:
        with AsyncLogger(second := Told()):
            pass
        with pytest.raises(KeyError), AsyncLogger(third := Told()):
            raise KeyError from None
    assert (first.outcome, second.outcome, third.outcome) == ("finished", "finished", "failed")


def test_the_user_has_the_last_word():
    logger = AsyncLogger(sink := Told())
    with pytest.raises(ValueError, match="outcome is 'ok'"):
        logger.close(outcome="ok")
    with pytest.raises(KeyError), logger:
        try:
            raise KeyError
        finally:
            assert logger.close(outcome="finished")
    assert sink.outcome == "finished"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "ending", "status", "outcome"),
    [
        ("", "", 0, "finished"),
        ("", "1 / 0", 1, "failed"),
        ("", "signal.raise_signal(signal.SIGINT)", -signal.SIGINT, "killed"),
        ("", "signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM, "killed"),
        ("signal.signal(15, lambda *_: sys.exit())", "signal.raise_signal(15)", 0, "killed"),
    ],
)
def test_a_script_that_never_closes_its_logger(before, ending, status, outcome):
    source = f"""
        import signal, sys
        from asynclog import AsyncLogger

        class Told:
            write = print
            def open(self, context):
                self.close = lambda: print(context.outcome, flush=True)

        {before}
        logger = AsyncLogger(Told(), catch_sigterm=True)
        {ending}
    """
    assert run_script(textwrap.dedent(source), status=status)[0] == f"{outcome}\n"
