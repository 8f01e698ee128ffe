"""However a process ends, forks or forgets its logger. Real child processes, real signals."""

import copy
import gc
import io
import pickle
import signal
import socket
import textwrap
import threading
from pathlib import Path

import pytest
import torch

from asynclog import AsyncLogger, AsyncLogWarning, read_jsonl
from asynclog.device import pinned
from asynclog.runtime import sigterm
from asynclog.sinks import Memory
from support import tensorboard, wandb
from support.faults import replay_command, spilled_files
from support.waiting import eventually, run_script, start_python, wait_for, write_script

CURVE = {"loss": [(step, step) for step in range(100)]}


def script(before="", after="", arguments=""):
    return f"""
import os, signal, sys, threading, time
import torch
from asynclog import AsyncLogger
{textwrap.dedent(before)}
logger = AsyncLogger("run", "run.jsonl", {arguments})
for step in range(100):
    logger.log(torch.tensor(step), step)
{textwrap.dedent(after)}
"""


def written():
    from_events, from_lines = tensorboard.scalars("run"), read_jsonl("run.jsonl")
    assert from_events == from_lines
    return from_lines


def signal_when_ready(source, number, status):
    # Python 3.14 runs no handler for a signal that comes just before a sleep until that ends.
    idling = "\nprint(flush=True)\nfor _ in range(6000): time.sleep(0.1)"
    process = start_python(write_script(source + idling))
    assert process.stdout.readline() == "\n", process.stderr.read()
    process.send_signal(number)
    return wait_for(process, status)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "status", "last_words"),
    [
        ("", 0, ""),
        ("del logger", 0, ""),
        ("sys.exit(3)", 3, ""),
        ("raise KeyError('mine')", 1, "KeyError: 'mine'"),
    ],
)
def test_ending_without_close(ending, status, last_words):
    _, err = run_script(script(after=ending), status=status)
    assert err.strip().rpartition("\n")[2] == last_words
    assert written() == CURVE


@pytest.mark.slow
def test_ctrl_c():
    _, err = signal_when_ready(script(), signal.SIGINT, -signal.SIGINT)
    assert err.endswith("KeyboardInterrupt\n")
    assert written() == CURVE


@pytest.mark.slow
def test_a_thread_that_outlives_the_main_one():
    after = """
        def go_on():
            threading.main_thread().join()
            logger.log(1, 0, name="late")
        threading.Thread(target=go_on).start()
    """
    run_script(script(after=after))
    assert written() == {**CURVE, "late": [(0, 1)]}


@pytest.mark.slow
def test_exit_does_not_hang_on_a_hung_sink():
    before = "from asynclog.engine import barriers; barriers.STALL_S = 1"
    _, err = run_script(script(before, arguments="lambda *_: time.sleep(600)"))
    assert "Callback has 100 values unwritten" in err
    assert written() == read_jsonl(replay_command(err)[2]) == CURVE


@pytest.mark.slow
def test_ctrl_c_while_the_exit_waits_for_a_sink_saves_its_values():
    before = """
        from asynclog.engine import barriers
        barriers.STALL_S = 600
        class Hung:
            def write(self, batch):
                threading.main_thread().join()
                while logger._pipeline.state.name == "OPEN":
                    time.sleep(0.01)
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(600)
    """
    _, err = run_script(script(before, arguments="Hung()"), status=None)
    assert written() == read_jsonl(replay_command(err)[2]) == CURVE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("handler", "status"), [("signal.SIG_DFL", -signal.SIGTERM), ("lambda *_: os._exit(7)", 7)]
)
def test_sigterm_saves_what_a_hung_sink_lacks(handler, status):
    before = f"""
        from asynclog.engine import barriers
        barriers.STALL_S, barriers.SIGTERM_STALL_S = 600, 2
        signal.signal(signal.SIGTERM, {handler})
    """
    source = script(before, arguments="lambda *_: time.sleep(600), catch_sigterm=True")
    _, err = signal_when_ready(source, signal.SIGTERM, status)
    assert written() == read_jsonl(replay_command(err)[2]) == CURVE


@pytest.mark.slow
def test_a_copy_that_sigterm_saved_is_removed_once_the_sink_has_it_all():
    before = """
        from asynclog.engine import barriers
        barriers.SIGTERM_STALL_S = 1
        back = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: back.set())
    """
    after = (
        "signal.raise_signal(signal.SIGTERM); barriers.SIGTERM_STALL_S = 60; assert logger.close()"
    )
    _, err = run_script(script(before, after, "lambda *_: back.wait(), catch_sigterm=True"))
    assert "A copy is saved" in err and not Path("asynclog-spill").exists()


@pytest.mark.slow
def test_sigterm_while_the_main_thread_waits_in_a_collective():
    after = """
        import torch.distributed as dist
        store, groups = dist.HashStore(), []
        def join(rank):
            groups.append(dist.ProcessGroupGloo(store, rank, 2))
        (other := threading.Thread(target=join, args=[1])).start()
        join(0), other.join()
        work = groups[0].barrier()  # which the other never enters
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGTERM]).start()
        logger.log(1, 0, name="last")
        work.wait()
    """
    run_script(
        script("", after, "every=1000, reduce={'loss': 'last'}, catch_sigterm=True"), status=-15
    )
    assert written() == {"loss": [(99, 99)], "last": [(0, 1)]}


@pytest.mark.slow
def test_a_sigterm_that_a_passing_handler_has_taken_ends_nothing():
    after = """
        ours = signal.signal(signal.SIGTERM, lambda *_: signal.signal(signal.SIGTERM, ours))
        signal.raise_signal(signal.SIGTERM)
        time.sleep(0.7)
        time.sleep(1.5)
    """
    run_script(script("", after, "catch_sigterm=True"))
    assert written() == CURVE


@pytest.mark.slow
def test_signals_of_a_forked_child_and_of_asyncio_stay_their_own():
    before = """
        import asyncio, multiprocessing
        loop = asyncio.new_event_loop()
        loop.add_signal_handler(signal.SIGUSR1, loop.stop)
    """
    after = """
        for _ in range(20):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
            child.start(), child.terminate(), child.join()
            assert child.exitcode == -signal.SIGTERM
        time.sleep(1.5)
        for then in (logger.close, loop.close):
            loop.call_soon(os.kill, os.getpid(), signal.SIGUSR1)
            loop.run_forever()
            then()
    """
    run_script(script(before, after, "catch_sigterm=True"))
    assert written() == CURVE


@pytest.mark.slow
def test_sigkill_leaves_what_was_spilled():
    after = """
        for step in range(100, 10_000):
            logger.log(step, step)
            if step % 100 == 0:
                logger.epoch(0).__enter__().summary()
        os.kill(os.getpid(), signal.SIGKILL)
    """
    source = script("", after, "lambda *_: time.sleep(600), backlog_bytes=20_000")
    run_script(source, status=-signal.SIGKILL)
    saved = [point for path in spilled_files() for point in read_jsonl(path)["loss"]]
    assert saved == sorted(set(saved)) and len(saved) > 9_000


@pytest.mark.slow
def test_sigterm_drains_finishes_wandb_and_kills(tmp_path):
    source = script("import wandb", arguments="wandb.init(), catch_sigterm=True")
    signal_when_ready(source, signal.SIGTERM, -signal.SIGTERM)
    assert written() == CURVE
    assert wandb.curve(wandb.rows(tmp_path), "loss") == CURVE["loss"]


@pytest.mark.slow
def test_sigterm_with_an_earlier_handler():
    before = "signal.signal(signal.SIGTERM, lambda *_: os._exit(7))"
    signal_when_ready(script(before, arguments="catch_sigterm=True"), signal.SIGTERM, 7)
    assert written() == CURVE


@pytest.mark.slow
def test_sigterm_with_a_later_handler_that_calls_ours_and_goes_on():
    after = """
        def handler(*arguments):
            ours(*arguments)
            logger.log(1, 0, name="after")
            sys.exit(5)
        ours = signal.signal(signal.SIGTERM, handler)
    """
    signal_when_ready(script("", after, "catch_sigterm=True"), signal.SIGTERM, 5)
    assert written() == {**CURVE, "after": [(0, 1)]}


@pytest.mark.slow
def test_sigterm_in_the_middle_of_a_print():
    after = """
        class Interrupting(io.RawIOBase):
            writable, fileno = lambda _: True, lambda _: 1
            def write(self, data):
                signal.raise_signal(signal.SIGTERM)
        sys.stdout = io.TextIOWrapper(io.BufferedWriter(Interrupting()))
        print(flush=True)
    """
    before = "import io; from asynclog.sinks import Console"
    source = script(before, after, "Console(), catch_sigterm=True")
    out, err = run_script(source, status=-signal.SIGTERM)
    assert out.endswith("step 99: loss=99\n") and not err


def test_closing_gives_the_signal_back():
    earlier = signal.getsignal(signal.SIGTERM)
    with AsyncLogger(None, catch_sigterm=True):
        with AsyncLogger(None, catch_sigterm=True):
            pass
        assert signal.getsignal(signal.SIGTERM) is not earlier
    assert signal.getsignal(signal.SIGTERM) is earlier


def test_a_default_timeout_for_sockets_does_not_reach_the_sigterm_watcher():
    socket.setdefaulttimeout(60)
    try:
        with AsyncLogger(None, catch_sigterm=True):
            assert sigterm._catcher._reader.gettimeout() is None
    finally:
        socket.setdefaulttimeout(None)


def test_catch_sigterm_off_the_main_thread_says_that_it_cannot():
    thread = threading.Thread(target=lambda: AsyncLogger(None, catch_sigterm=True).close())
    with pytest.warns(AsyncLogWarning, match="only the main thread"):
        thread.start()
        thread.join()


@pytest.mark.slow
def test_signal_handlers_that_log_and_flush_in_the_middle_of_calls():
    after = """
        def handler(*_):
            ticks.append(logger.log(len(ticks), len(ticks), name="tick"))
            assert logger.flush()
            if len(ticks) < 100:
                signal.setitimer(signal.ITIMER_REAL, 0.0003)
        ticks = []
        signal.signal(signal.SIGALRM, handler)
        handler()
        while len(ticks) < 100:
            step += 1
            logger.log(torch.tensor(step), step)
    """
    run_script(script(after=after))
    curves = written()
    assert curves["tick"] == CURVE["loss"]
    assert curves["loss"] == [(step, step) for step in range(len(curves["loss"]))]


@pytest.mark.slow
def test_sigkill_leaves_readable_files_without_any_flush():
    process = start_python(write_script(script(after="time.sleep(600)")))
    eventually(lambda: Path("run.jsonl").exists() and read_jsonl("run.jsonl") == CURVE)
    eventually(lambda: tensorboard.scalars("run") == CURVE)
    process.kill()
    wait_for(process, -signal.SIGKILL)
    assert written() == CURVE


@pytest.mark.slow
def test_the_disk_fills_and_is_freed():
    after = """
        import resource
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        _, unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
        logger.flush()
        resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize("run.jsonl") + 777, unlimited))
        for step in range(100, 400):
            logger.log(step, step)
        while not all(sink["last_error"] for sink in logger.stats().values()):
            time.sleep(0.01)
        resource.setrlimit(resource.RLIMIT_FSIZE, (unlimited, unlimited))
        assert logger.close()
    """
    _, err = run_script(script(after=after))
    assert err.count("AsyncLogWarning") == 2
    assert written() == {"loss": [(step, step) for step in range(400)]}
    assert len(Path("run.jsonl").read_text().splitlines()) == 400


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_logger_made_in_a_child_and_never_closed(method):
    run_script(
        """
        import multiprocessing, sys
        from asynclog import AsyncLogger

        def train():
            global logger
            logger = AsyncLogger("run", "run.jsonl")
            for step in range(100):
                logger.log(step, step)

        if __name__ == "__main__":
            parents = AsyncLogger(None)
            multiprocessing.get_context(sys.argv[1]).Process(target=train).start()
        """,
        method,
    )
    assert written() == CURVE


@pytest.mark.slow
def test_a_bare_fork_writes_nothing_twice():
    after = """
        if not (child := os.fork()):
            sys.exit()
        os.waitpid(child, 0)
    """
    run_script(script(after=after))
    assert len(Path("run.jsonl").read_text().splitlines()) == 100


@pytest.mark.slow
def test_importing_starts_no_cuda_and_no_extra():
    run_script("""
        import sys
        import asynclog, asynclog.sinks
        assert "torch" not in sys.modules
        asynclog.AsyncLogger("run").log(1)
        assert not sys.modules["torch"].cuda.is_initialized()
        assert not {"wandb", "mlflow", "lightning", "torch._dynamo"} & set(sys.modules)
    """)


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("asynclog")}


@pytest.mark.slow
@pytest.mark.parametrize("held_by_its_sink", [False, True])
def test_forgotten_loggers_are_drained_and_leave_nothing_behind(
    device, held_by_its_sink, monkeypatch
):
    monkeypatch.setattr("asynclog.engine.worker.TICK_S", 0.1)
    monkeypatch.setattr("asynclog.points.windows.HOLD_S", 0.2)

    class Trainer:
        def __init__(self, memory):
            self.logger = AsyncLogger(memory, *[self.on_row] * held_by_its_sink)
            self.logger.log(torch.ones((), device=device), 0)

        def on_row(self, step, values):
            pass

    def rings():
        return sum(map(len, pinned._free.values()))

    before, memories = our_threads(), [Memory() for _ in range(100)]
    for some in (memories[:50], memories[50:]):
        spare = rings()
        for memory in some:
            Trainer(memory)
        eventually(lambda: (gc.collect(), our_threads() <= before)[1])
    assert rings() - spare < 50  # the second half has used the first half's again
    assert all(memory.history == {"loss": [(0, 1)]} for memory in memories)


def test_the_worker_sleeps_once_no_point_is_held(logger, memory, monkeypatch):
    monkeypatch.setattr("asynclog.points.assembler.QUIET_S", 3600)
    logger.log(1, 0)
    assert logger.flush()
    eventually(lambda: logger._pipeline._queue._worker_is_parked)


def test_a_model_that_holds_a_logger_can_be_copied_and_saved(logger):
    model = torch.nn.Linear(1, 1)
    model.logger = logger
    assert copy.deepcopy(model).logger is logger
    torch.save(model, saved := io.BytesIO())
    assert torch.load(io.BytesIO(saved.getvalue()), weights_only=False).logger is logger


def test_a_copy_that_outlives_its_logger_says_that_it_cannot_log():
    with AsyncLogger(None) as logger:
        saved = pickle.dumps(logger)
    del logger
    with pytest.warns(AsyncLogWarning, match="not written"):
        pickle.loads(saved).log(1)
