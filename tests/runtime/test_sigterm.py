"""SIGTERM under default settings: all is written, and the program cannot tell that we caught it."""

import ctypes
import signal
import textwrap
import threading
from pathlib import Path

import psutil
import pytest

from asynclog import AsyncLogger, read_jsonl
from support import tensorboard
from support.faults import replay_command
from support.ranks import torchrun
from support.waiting import run_script

CURVE = {"loss": [(step, step) for step in range(100)]}
KILLED = -signal.SIGTERM
IMPORTS = """
import asyncio, ctypes, faulthandler, multiprocessing, os, signal, sys, threading, time
from signal import SIG_DFL, SIG_IGN, SIGTERM
import torch
from asynclog import AsyncLogger, SummaryWriter

def terminate():
    os.kill(os.getpid(), SIGTERM)
    time.sleep(0.01)
"""
TRAIN = """
logger = AsyncLogger("run.jsonl", {})
for step in range(100):
    logger.log(torch.tensor(step), step)
"""


def run(*parts, status):
    return run_script(IMPORTS + "\n".join(map(textwrap.dedent, parts)), status=status)


# Each has how it is set, the exit status without a logger, and what it prints then.
HANDLERS = {
    "none": ("", KILLED, ""),
    "ignored": ("signal.signal(SIGTERM, SIG_IGN)", 0, "goes on"),
    "sys.exit": ("signal.signal(SIGTERM, lambda *_: sys.exit(5))", 5, ""),
    "os._exit": ("signal.signal(SIGTERM, lambda *_: os._exit(7))", 7, ""),
    "chains and goes on": (
        """
        def handler(*arguments):
            print("ran")
            if callable(earlier):
                earlier(*arguments)
        earlier = signal.signal(SIGTERM, handler)
        """,
        0,
        "ran goes on",
    ),
    "chains or ends": (
        """
        def handler(*arguments):
            if callable(earlier):
                return earlier(*arguments)
            signal.signal(SIGTERM, SIG_DFL)
            terminate()
        earlier = signal.signal(SIGTERM, handler)
        """,
        KILLED,
        "",
    ),
    "only if there is none": (
        """
        if signal.getsignal(SIGTERM) is SIG_DFL:
            signal.signal(SIGTERM, lambda *_: os._exit(9))
        """,
        9,
        "",
    ),
    "in C": ("faulthandler.register(SIGTERM, sys.stdout, False, chain=True)", KILLED, "Stack"),
}


@pytest.mark.slow
@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("kind", HANDLERS)
def test_a_handler_before_or_after_the_logger(kind, is_first):
    handler, status, printed = HANDLERS[kind]
    parts = (handler, TRAIN.format(""))[:: 1 if is_first else -1]
    out, err = run(*parts, "terminate(); print('goes on')", status=status)
    assert " ".join(out.split()).partition(" (")[0] == printed and not err
    assert read_jsonl("run.jsonl") == CURVE


@pytest.mark.slow
def test_opting_out():
    after = "assert not ctypes.pythonapi.PyOS_getsig(SIGTERM); terminate()"
    run(TRAIN.format("catch_sigterm=False"), after, status=KILLED)


@pytest.mark.slow
def test_a_later_handler_that_exits_gets_the_short_deadline_and_the_outcome():
    before = """
        from asynclog.engine import barriers
        barriers.STALL_S, barriers.SIGTERM_STALL_S = 600, 0.5
    """
    after = """
        signal.signal(SIGTERM, lambda *_: sys.exit(0))
        try:
            terminate()
        finally:
            logger.close()
            print(logger._pipeline._loop.outcome)
    """
    out, err = run(before, TRAIN.format("lambda *_: time.sleep(600)"), after, status=0)
    assert out == "killed\n"
    assert read_jsonl(replay_command(err.partition("reached its deadline")[2])[2]) == CURVE


@pytest.mark.slow
def test_a_second_signal_does_not_cut_the_writing_short():
    before = """
        class Impatient:
            def write(self, batch): ...
            def close(self):
                terminate()
                time.sleep(0.2)
                print("closed", flush=True)
    """
    assert run(before, TRAIN.format("Impatient()"), "terminate()", status=KILLED)[0] == "closed\n"


@pytest.mark.slow
def test_asyncio_gets_its_signals_and_leaves_ours_working():
    after = """
        async def main():
            asyncio.get_running_loop().add_signal_handler(SIGTERM, (came := asyncio.Event()).set)
            terminate()
            await came.wait()
        asyncio.run(main())
        logger.log(1, 0, name="last")
        mutex = ctypes.create_string_buffer(256)
        threading.Timer(0.2, terminate).start()
        for _ in range(2):  # as in a collective, no signal ends the second wait
            ctypes.CDLL(None).pthread_mutex_lock(mutex)
    """
    run(TRAIN.format(""), after, status=KILLED)
    assert read_jsonl("run.jsonl") == {**CURVE, "last": [(0, 1)]}


@pytest.mark.slow
def test_a_logger_that_another_thread_made():
    source = f"""
        (thread := threading.Thread(target=exec, args=[{TRAIN.format("")!r}, globals()])).start()
        thread.join()
        terminate()
    """
    assert run(source, status=KILLED) == ("", "")
    assert read_jsonl("run.jsonl") == CURVE


@pytest.mark.slow
def test_the_drop_in_and_the_relay():
    source = """
        from asynclog.integrations.relay import Relay
        class Tracker:
            def log(self, value):
                print(value, flush=True)
        writer, relay = SummaryWriter("run"), Relay(tracker := Tracker(), "log")
        for step in range(100):
            writer.add_scalar("loss", torch.tensor(step), step)
            tracker.log(torch.tensor(step))
        terminate()
    """
    assert run(source, status=KILLED)[0].split() == list(map(str, range(100)))
    assert tensorboard.scalars("run") == CURVE


@pytest.mark.slow
def test_lightning_ends_its_fit_as_it_would():
    pytest.importorskip("lightning")
    source = """
        import lightning as L
        from asynclog.integrations.lightning import AsyncLogCallback
        class Module(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.ones(()))
            def training_step(self, batch, index):
                self.log("loss", float(index))
                if index == 99:
                    terminate()
                return self.weight * 1
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)
            def on_train_batch_end(self, *_):
                if self.trainer.received_sigterm:
                    print("told")
        L.Trainer(
            max_epochs=1, log_every_n_steps=1, enable_checkpointing=False, accelerator="cpu",
            enable_progress_bar=False, enable_model_summary=False, callbacks=[AsyncLogCallback()],
            logger=L.pytorch.loggers.TensorBoardLogger(".", "run", ""),
        ).fit(Module(), torch.utils.data.DataLoader(range(200)))
        print("goes on")
    """
    assert run(source, status=0)[0] == "told\n"
    assert tensorboard.scalars("run")["loss"][:99] == CURVE["loss"][:99]


@pytest.mark.slow
def test_torchrun_after_a_rank_has_died():
    source = """
        logger = AsyncLogger(f"run-{rank}.jsonl", every=1000, reduce={"loss": "sum"})
        for step in range(260):
            logger.log(1, step)
        dist.barrier()
        if rank:
            os._exit(3)
        time.sleep(600)
    """
    torchrun(2, source, status=1)
    assert read_jsonl("run-0.jsonl") == {"loss": [(259, 260)]}


@pytest.mark.slow
def test_loader_workers_that_die_meanwhile_do_not_cut_the_writing_short():
    """Schedulers signal each process of a job, and torch raises as soon as a worker has died."""
    before = """
        class Slow:
            def write(self, batch): ...
            def close(self):
                os.kill(worker.pid, signal.SIGKILL)
                time.sleep(0.4)
                print("closed", flush=True)
    """
    after = """
        loader = torch.utils.data.DataLoader([0], num_workers=1, multiprocessing_context="fork")
        batches = iter(loader)
        [worker] = multiprocessing.active_children()
        terminate()
    """
    assert run(before, TRAIN.format("Slow()"), after, status=KILLED)[0] == "closed\n"


@pytest.mark.slow
def test_children_have_no_handler_of_ours():
    Path("helper.py").write_text(
        "import ctypes\ndef handler(_): return ctypes.pythonapi.PyOS_getsig(15)"
    )
    after = """
        for method in ("fork", "spawn"):
            with multiprocessing.get_context(method).Pool(1, bool, [logger]) as pool:
                assert pool.apply(helper.handler, [logger]) == 0
    """
    main = textwrap.indent(TRAIN.format("") + textwrap.dedent(after), "    ")
    run(f"import helper\nif __name__ == '__main__':{main}", status=0)
    assert read_jsonl("run.jsonl") == CURVE


def traces():
    threads = {thread.name for thread in threading.enumerate()} & {"asynclog-sigterm"}
    sockets = [x for x in psutil.Process().net_connections("unix") if not x.laddr]
    return ctypes.pythonapi.PyOS_getsig(signal.SIGTERM), threads, len(sockets), signal.set_wakeup_fd


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["close", "close on a thread", "drop"])
def test_nothing_is_left_behind(ending):
    source = f"""
        import gc
        from runtime.test_sigterm import traces
        from support.waiting import eventually
        before = traces()
        for make in (lambda: AsyncLogger(None), SummaryWriter):
            logger = make()
            assert all(a != b for a, b in zip(traces(), before))
            if {ending!r} == "close":
                logger.close()
                assert traces() == before
            elif {ending!r} == "close on a thread":
                threading.Thread(target=logger.close).start()
            del logger
            eventually(lambda: (gc.collect(), traces() == before)[1])
    """
    run(source, status=0)


@pytest.mark.parametrize("asked", [None, True])
def test_a_handler_that_is_set_meanwhile_outlasts_the_logger(asked):
    with AsyncLogger(None, catch_sigterm=asked):
        earlier = signal.signal(signal.SIGTERM, print)
        assert signal.getsignal(signal.SIGTERM) is print
    assert signal.signal(signal.SIGTERM, signal.SIG_DFL) is print
    assert callable(earlier) if asked else earlier is signal.SIG_DFL


@pytest.mark.slow
def test_the_compiler_does_not_trace_the_handler():
    compiled = """
        from asynclog.device.torch_private import _skip_frames_of

        def step():  # it stands for code that is compiled already
            signal.raise_signal(SIGTERM)

        _skip_frames_of(step)
        torch.compile(step, backend="eager", fullgraph=True)()
        """
    run(TRAIN.format(""), compiled, status=KILLED)
    assert read_jsonl("run.jsonl") == CURVE
