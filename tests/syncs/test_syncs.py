"""The sync finder: its predictions, its measurements, its table and its command."""

import contextlib
import io
import logging
import math
import re
import signal
import threading
import traceback
import warnings
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader
from tqdm import tqdm

import asynclog
from asynclog import find_syncs
from asynclog.cli import main
from asynclog.syncs import hooks
from asynclog.syncs.blame import Kind, Site
from asynclog.syncs.hooks import DebugMode
from asynclog.syncs.report import SyncReport, Tally
from support.waiting import run_python, start_python, wait_for, write_script

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def found(report):
    return [(wait.source, wait.count) for wait in report.waits]


def clean_loop(logger, device):
    """Gives a loop that uses much of torch and of asynclog, and never waits."""
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    loader = DataLoader(torch.randn(32, 4), 8, shuffle=True, pin_memory=device == "cuda")

    def loop():
        with logger.epoch(0) as epoch:
            for step, x in enumerate(epoch.track(loader, quiet=True)):
                with logger.timer("step"):
                    optimizer.zero_grad()
                    loss = model(x.to(device, non_blocking=True)).square().mean()
                    loss.backward()
                    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                    optimizer.step()
                logger.log({"loss": loss, "norm": norm, "lr": 0.1}, step)
                epoch.add(loss, name="again", weight=len(x))
        assert epoch["loss"] > 0

    return loop


def operands(device):
    x = torch.arange(4.0, device=device)
    names = {"x": x, "one": x[1], "ints": x.long(), "mask": x > 1, "pair": x[:2].clone()}
    names["weight"] = weight = nn.Parameter(x.clone())
    weight.grad = x.clone()
    names["normal"] = torch.distributions.Normal(x, x + 1, validate_args=True)
    modules = {"asynclog": asynclog, "np": np, "torch": torch}
    return {**names, **modules, "device": device, "host": torch.ones(4)}


WAITING = {
    "one.item()": Kind.READ,
    "x.tolist()": Kind.READ,
    "float(one)": Kind.READ,
    "int(one)": Kind.READ,
    "range(ints[1])": Kind.READ,
    "x[ints[1]]": Kind.READ,
    "x.cpu()": Kind.READ,
    "x.cpu().numpy()": Kind.READ,
    "f'{one:.3f}'": Kind.PRINT,
    "str(x)": Kind.PRINT,
    "bool(one > 0)": Kind.BRANCH,
    "torch.equal(x, x + 1)": Kind.BRANCH,
    "x[mask]": Kind.SHAPE,
    "x[mask] = pair": Kind.SHAPE,
    "x.nonzero()": Kind.SHAPE,
    "torch.where(mask)": Kind.SHAPE,
    "torch.unique(ints)": Kind.SHAPE,
    "x.repeat_interleave(ints)": Kind.SHAPE,
    "host.to(device)": Kind.UPLOAD,
    "host.to(device=device, dtype=torch.half)": Kind.UPLOAD,
    "torch.tensor([1.0], device=device)": Kind.UPLOAD,
    "x[[0, 2]]": Kind.INDEX,
    "x[np.array([0, 2])]": Kind.INDEX,
    "x[None][range(1), ints[:1]]": Kind.INDEX,
    "host.to(weight.device)": Kind.UPLOAD,
    "torch.tensor([1.0], device=x.device)": Kind.UPLOAD,
    "torch.distributions.Categorical(logits=x, validate_args=True)": Kind.VALIDATION,
    "normal.log_prob(x)": Kind.VALIDATION,
    "torch.nn.utils.clip_grad_norm_(weight, 1, error_if_nonfinite=True)": Kind.BRANCH,
    "torch.linalg.inv(one.view(1, 1))": Kind.OTHER,
    "torch.linalg.cholesky(one.view(1, 1))": Kind.OTHER,
    "torch.linalg.solve(one.view(1, 1), x[:1])": Kind.OTHER,
    "torch.linalg.svd(x.view(2, 2))": Kind.OTHER,
    "torch.get_device_module(device).synchronize()": Kind.SYNCHRONIZE,
}
NOT_WAITING = [
    "x.to(torch.half)",
    "ints.to(x.device), ints.to(device=x.device, dtype=x.dtype)",
    "x[np.int64(1)]",
    "torch.distributions.Categorical(logits=x, validate_args=False).log_prob(ints)",
    "asynclog.to_device([host, torch.ones(2**20)], device)",
    "asynclog.to_host(one).item(), asynclog.to_host(x).result()",
    "host.to(device, non_blocking=True)",
    "x[1:], x[ints], x[0], len(x), x.shape",
    "x[mask] = 0",
    "torch.where(mask, x, 0)",
    "torch.zeros(3, device=device), torch.tensor([1.0])",
    "x.repeat_interleave(ints, output_size=6)",
]


def check_each_kind_of_call(device):
    """Every disagreement at once, in one failure."""
    expected = {line: [(kind.value, 1)] for line, kind in WAITING.items()}
    expected |= {line: [] for line in NOT_WAITING}
    wrong = []
    for line, waits in expected.items():
        names = operands(device)
        with find_syncs(quiet=True) as report:
            exec(line, names)
        if [(wait.cure, wait.count) for wait in report.waits] != waits:
            wrong.append(f"{line}\n{report}")
    assert not wrong, "\n\n".join(wrong)


def check_scalers(device):
    """Without a GPU, a scaler for one turns itself off."""
    weight = nn.Parameter(torch.ones(2, device=device))
    cases = [(device, True, False), ("cuda", True, False), ("cuda", False, False)]
    for made_for, enabled, fused in [*cases, (device, True, True), ("cuda", True, True)]:
        if made_for != device and torch.cuda.is_available():
            continue
        optimizer = torch.optim.Adam([weight], fused=fused)
        with find_syncs() as report:
            scaler = torch.amp.GradScaler(made_for, enabled=enabled)
            for _ in range(3):
                scaler.scale(weight.sum()).backward()
                scaler.step(optimizer)
                scaler.update()
                scale = scaler.get_scale()
                same = scaler.scale(torch.ones((), device=device))
        rows = sorted((wait.source, wait.count, wait.cure) for wait in report.over(1))
        lines = ["scale = scaler.get_scale()"] + ["scaler.step(optimizer)"] * (not fused)
        assert rows == [(line, 3, Kind.SCALER.value) for line in lines if enabled]
        assert same == scale


def check_own_waits(logger, device):
    with find_syncs() as report:
        with logger.epoch(0) as epoch:
            for step in range(3):
                logger.log(torch.ones((), device=device), step)
                assert epoch["loss"] == 1
                assert epoch.summary() == epoch.running
                assert logger.total("tokens") == 0
                logger.flush()
        assert epoch["loss"] > 0
    assert [wait.count for wait in report.waits] == [3] * 4, report
    assert 'assert epoch["loss"] == 1' in [wait.source for wait in report.over(2)]
    assert all("epoch.running" in wait.cure for wait in report.waits)


class TestWithoutGpu:
    @pytest.fixture(autouse=True)
    def cuda_is_not_started(self, monkeypatch):
        monkeypatch.setattr(DebugMode, "has_gpu", lambda _: False)

    def test_each_kind_of_call(self):
        check_each_kind_of_call("cpu")

    def test_a_scaler_waits_unless_its_optimizer_is_fused(self):
        check_scalers("cpu")

    def test_the_loggers_own_waits_are_listed_but_for_a_finished_epochs_summary(self, logger):
        check_own_waits(logger, "cpu")

    def test_a_device_that_was_taken_from_a_tensor_earlier_is_no_upload(self):
        with find_syncs() as report:
            device = torch.ones(1).device
            assert torch.ones(1).to(device).device == torch.device("cpu")
        assert not report.waits, report

    def test_the_advice_keeps_a_stop_on_nan_and_logs_on_the_same_line(self):
        loss = torch.ones(())
        with find_syncs() as report:
            assert math.isfinite(loss.item())
            assert loss.isfinite()
        assert all("stop on NaN" in wait.cure and "to_host" in wait.cure for wait in report.waits)
        assert len(report.waits) == 2 and "on that very line" in report.waits[0].cure

    def test_lists_lines_by_count_and_marks_them_as_predicted(self, capsys):
        x = torch.ones(())
        with find_syncs() as report:
            float(x)
            for _ in range(3):
                x.item()
        assert found(report) == [("x.item()", 3), ("float(x)", 1)]
        assert not report.on_gpu and report.waits[0].seconds is None
        assert report.waits[0].file == __file__
        assert "would wait" in str(report)
        assert str(report).endswith("Reads a value back: see above.")
        assert capsys.readouterr().err == f"{report}\n"

    def test_finds_nothing_in_a_clean_loop(self, logger):
        loop = clean_loop(logger, "cpu")
        with find_syncs() as report:
            loop()
        assert not report.waits, report

    def test_a_dataset_works_on_the_host(self):
        loader = DataLoader(torch.ones(4), 2, collate_fn=lambda rows: [r.item() for r in rows])
        with find_syncs() as report:
            list(loader)
        assert not report.waits, report

    def test_a_library_is_charged_to_the_line_that_called_it(self):
        bar = tqdm(file=io.StringIO())
        with find_syncs() as report:
            bar.set_postfix(loss=torch.ones(()))
        assert found(report) == [("bar.set_postfix(loss=torch.ones(()))", 1)]
        assert report.waits[0].inside.startswith("tqdm.std:")

    def test_torchs_summary_writer_reads_the_users_tensor(self):
        from torch.utils.tensorboard import SummaryWriter

        with SummaryWriter() as writer, find_syncs() as report:
            writer.add_scalar("loss", torch.ones(()), 0)
        assert found(report) == [('writer.add_scalar("loss", torch.ones(()), 0)', 1)]

    def test_reports_and_restores_after_an_exception(self, capsys):
        synchronize, hook = torch.cuda.synchronize, getattr(warnings, hooks.WARNING_HOOK)
        with pytest.raises(KeyboardInterrupt), find_syncs():
            torch.ones(()).item()
            raise KeyboardInterrupt
        assert "torch.ones(()).item()" in capsys.readouterr().err
        assert torch.cuda.synchronize is synchronize
        assert getattr(warnings, hooks.WARNING_HOOK) is hook
        assert not torch.overrides.has_torch_function([torch.ones(())])

    def test_nests_and_allows_a_default_device(self):
        with find_syncs() as outer, find_syncs() as inner, torch.device("cpu"):
            torch.ones(()).item()
        assert found(outer) == found(inner) == [("torch.ones(()).item()", 1)]

    def test_torchs_other_warnings_keep_their_line(self):
        with find_syncs(), pytest.warns(UserWarning, match="copy construct") as caught:
            torch.tensor(torch.ones(()))
        assert caught[0].filename == __file__

    def test_compiled_code_stays_whole_and_its_graph_breaks_are_found(self):
        graphs = []

        def backend(graph, _):
            graphs.append(graph)
            return graph

        @torch.compile(fullgraph=True, backend=backend)
        def whole(x):
            return nn.functional.relu(x).sum()

        @torch.compile(backend="eager")
        def broken(x):
            if x.sum(0) > 0:
                return x + 1
            return x

        is_old = torch.__version__ < "2.7"
        told = pytest.warns(Warning, match="at the graph breaks") if is_old else nullcontext()
        with told, find_syncs() as report:
            for _ in range(3):
                assert torch.is_tensor(whole(broken(torch.ones(2))))
        assert len(graphs) == 1
        if is_old:
            return
        # Some versions of the compiler give the branch the function's first line, for errors too.
        with pytest.raises(RuntimeError, match="ambiguous") as error:
            broken(torch.ones(2, 2))
        assert found(report) == [(traceback.extract_tb(error.tb)[-1].line, 3)]


class SimulatedGpu(TorchFunctionMode):
    """Warns as torch's sync debug mode does, and has a clock that moves only during a wait."""

    def __init__(self):
        self.mode = 0
        self.now = self.queued_seconds = 0.0

    def set_mode(self, mode):
        warnings.warn("Synchronization debug mode is a prototype feature", stacklevel=1)
        self.mode = 1 if mode == "warn" else mode

    def wait(self):
        self.now, self.queued_seconds = self.now + self.queued_seconds, 0.0
        if self.mode:
            text = "called a synchronizing CUDA operation (Triggered internally at CUDA.cpp:1.)"
            warnings.warn(text, stacklevel=1)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        for _ in range({"item": 1, "to": 1, "linalg_inv": 2}.get(func.__name__, 0)):
            self.wait()
        return func(*args, **(kwargs or {}))


class TestWithSimulatedGpu:
    @pytest.fixture(autouse=True)
    def gpu(self, monkeypatch):
        gpu = SimulatedGpu()

        class Clock:
            perf_counter = staticmethod(lambda: gpu.now)

        monkeypatch.setattr("asynclog.syncs.finder.time", Clock)
        monkeypatch.setattr(DebugMode, "has_gpu", lambda _: True)
        monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: gpu.mode)
        monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", gpu.set_mode)
        with gpu:
            yield gpu

    def test_only_what_warns_is_listed_and_the_costly_line_comes_first(self, gpu):
        x = torch.eye(1)
        with find_syncs() as report:
            for _ in range(3):
                gpu.queued_seconds = 0.25
                x.item()
                x.tolist()
            gpu.queued_seconds = 2
            torch.linalg.inv(x)
        assert found(report) == [("torch.linalg.inv(x)", 1), ("x.item()", 3)]
        assert [wait.seconds for wait in report.waits] == [2, 0.75]
        assert [wait.cure for wait in report.waits] == [Kind.OTHER.value, Kind.READ.value]
        assert report.on_gpu and "waiting for earlier GPU work" in " ".join(str(report).split())

    @pytest.mark.parametrize("warns", [False, True])
    def test_synchronize_counts_once_whether_or_not_it_warns(self, gpu, monkeypatch, warns):
        def synchronize():
            if warns:
                gpu.wait()

        monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
        with find_syncs() as report:
            torch.cuda.synchronize()
            torch.cpu.synchronize()
        assert found(report) == [("torch.cuda.synchronize()", 1)]

    @pytest.mark.parametrize("action", ["ignore", "error", "once"])
    def test_the_programs_warning_filters_change_nothing(self, action):
        with find_syncs() as report:
            warnings.simplefilter(action)
            for _ in range(3):
                torch.ones(()).item()
        assert found(report) == [("torch.ones(()).item()", 3)]
        assert warnings.filters[0][0] == action

    def test_other_warnings_go_where_the_program_sends_them(self, caplog):
        with find_syncs() as report, contextlib.ExitStack() as stack:
            logging.captureWarnings(True)
            stack.callback(logging.captureWarnings, False)
            torch.ones(()).item()
            warnings.warn("something else", stacklevel=1)
        assert len(report.waits) == 1
        assert ["something else" in message for message in caplog.messages] == [True]

    def test_restores_the_debug_mode_and_the_filters_in_silence(self, gpu, recwarn):
        gpu.mode, filters = 2, list(warnings.filters)
        with find_syncs():
            assert gpu.mode == 1
        assert gpu.mode == 2 and warnings.filters == filters and not recwarn.list

    def test_waits_for_the_program_to_start_cuda_and_drops_its_predictions(self, gpu, monkeypatch):
        monkeypatch.setattr(DebugMode, "has_gpu", lambda _: False)
        with find_syncs() as report:
            torch.ones(1).tolist()
            assert gpu.mode == 0
            monkeypatch.setattr(DebugMode, "has_gpu", lambda _: True)
            torch.ones(1).item()
        assert found(report) == [("torch.ones(1).item()", 1)]

    def test_another_threads_wait_is_counted_but_not_timed(self, gpu):
        with find_syncs() as report:
            thread = threading.Thread(target=gpu.wait)
            thread.start()
            thread.join()
        assert [(wait.count, wait.seconds) for wait in report.waits] == [(1, None)]
        assert "untimed" in str(report)

    def test_moving_a_model_comes_last_and_is_over_no_limit(self):
        model = nn.Linear(1, 1)
        with find_syncs() as report:
            model.to("cpu")
            model.bias.item()
        assert found(report) == [("model.bias.item()", 1), ('model.to("cpu")', 2)]
        assert report.over(0) == report.waits[:1] and not report.over(1)


def test_the_private_names_exist_and_can_be_done_without(monkeypatch):
    assert callable(getattr(warnings, hooks.WARNING_HOOK))
    monkeypatch.delattr(
        torch._C._dynamo.eval_frame, "set_code_exec_strategy", raising=torch.__version__ >= "2.7"
    )
    assert hooks.never_compiled_alone(lambda: 1)() == 1


def test_the_table_fits_a_terminal_and_holds_no_control_characters():
    file = Path("long" * 30, "train.py").resolve()
    file.parent.mkdir()
    file.write_text(f"print('\x1b[2J', {'loss, ' * 40})\n")
    report = SyncReport()
    report.fill({Site(str(file), 1, k, "tqdm.std:1"): Tally(123456, 1234.5) for k in Kind}, True, 9)
    assert max(map(len, str(report).splitlines())) < 80
    assert "\x1b" not in str(report) and "train.py:1" in str(report)


def command(source, *arguments, options=(), status=0, env=NO_GPU):
    script = write_script(source).name
    return run_python("-m", "asynclog", "syncs", *options, script, *arguments, status=status, **env)


ENDLESS = """
    import torch
    torch.ones(()).item()
    try:
        print("running", flush=True)
        while True:
            torch.ones(())
    except Exception:
        print("swallowed")
"""


class TestCommand:
    @pytest.mark.slow
    def test_help_and_version_do_without_torch(self):
        for option in ("--help", "--version"):
            out, imports = run_python("-X", "importtime", "-m", "asynclog", option)
            assert "asynclog" in out and " torch" not in imports

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            ([], "required"),
            (["syncs"], "name the script"),
            (["syncs", "python", "train.py"], "there is no file 'python'"),
            (["syncs", "--seconds", "nan", "train.py"], "positive number"),
            (["syncs", "--seconds", "soon", "train.py"], "positive number"),
            (["syncs", "--fail-over", "-1", "train.py"], "whole number"),
        ],
    )
    def test_mistakes_are_named(self, arguments, message, capsys):
        with pytest.raises(SystemExit, match="2"):
            main(arguments)
        assert message in capsys.readouterr().err

    @pytest.mark.slow
    def test_the_script_sees_what_python_would_show_it(self):
        source = """
            import atexit, sys
            print(sys.argv, sys.path[0], __name__, __file__, __spec__, __package__)
            atexit.register(lambda: print(vars(sys.modules["__main__"]) is globals()))
            sys.exit(3)
        """
        arguments = ["--seconds", "x", "--", "-h"]
        out, err = command(source, *arguments, status=3)
        assert out == run_python("script.py", *arguments, status=3)[0]
        assert "no line would wait" in err

    @pytest.mark.slow
    def test_an_exception_gives_the_scripts_traceback_and_then_the_table(self):
        source = """
            import torch
            torch.ones(()).item()
            torch.ones(2) @ torch.ones(3)
        """
        _, err = command(source, status=1)
        assert err.startswith(run_python("script.py", status=1)[1])
        assert "script.py:3  torch.ones(()).item()" in err

    @pytest.mark.slow
    def test_ctrl_c_gives_the_table(self):
        process = start_python("-m", "asynclog", "syncs", write_script(ENDLESS), **NO_GPU)
        assert process.stdout.readline() == "running\n"
        process.send_signal(signal.SIGINT)
        _, err = wait_for(process, status=130)
        assert "KeyboardInterrupt" in err and "script.py:3" in err

    @pytest.mark.slow
    def test_stops_after_some_seconds(self):
        out, err = command(ENDLESS, options=["--seconds", "1"])
        assert "swallowed" not in out and "Traceback" not in err
        assert "stopped the script after 1 s" in err and "prediction" in err

    @pytest.mark.slow
    @pytest.mark.parametrize(("limit", "status"), [(2, 1), (3, 0)])
    def test_fails_over_a_count(self, limit, status):
        source = """
            import torch
            for _ in range(3):
                torch.ones(()).item()
        """
        _, err = command(source, options=["--fail-over", limit], status=status)
        assert ("failed" in err) == bool(status)

    @pytest.mark.slow
    def test_children_work_and_print_no_table(self):
        source = """
            import os, sys, torch

            class Row:
                pass

            def collate(rows):
                return Row()

            if __name__ == "__main__":
                if os.fork() == 0:
                    torch.ones(()).item()
                    sys.exit()
                assert os.wait()[1] == 0
                for method in ("fork", "spawn"):
                    (row,) = torch.utils.data.DataLoader(
                        [0], num_workers=1, collate_fn=collate, multiprocessing_context=method
                    )
                    assert isinstance(row, Row)
        """
        _, err = command(source, options=["--fail-over", "0"])
        assert err.count("asynclog:") == 1 and "no line" in err


PLANTED = """
    import io, warnings
    import torch
    from tqdm import tqdm

    warnings.filterwarnings("ignore")
    torch.zeros(1, device="cuda")
    model = torch.nn.Linear(8, 8).to("cuda")
    host, bar, event = torch.ones(8), tqdm(file=io.StringIO()), torch.cuda.Event()
    for step in range(5):
        x = host.to("cuda")  # waits
        loss = model(x).sum()
        loss.backward()
        torch.cuda._sleep(1_000_000_000 if step else 1)  # the first step loads the kernels
        if loss > 0:  # waits longest
            pass
        loss.item()  # waits
        x[x > 0]  # waits
        bar.set_postfix(loss=loss)  # waits
        torch.cuda.synchronize()  # waits
        torch.accelerator.synchronize()  # waits
        torch.cuda.current_stream().synchronize()  # waits
        event.record()
        event.synchronize()  # waits
        host.sum().item()
"""


@pytest.mark.cuda
class TestWithGpu:
    @pytest.mark.slow
    def test_names_every_planted_wait_and_the_costly_one_first(self):
        _, err = command(PLANTED, env={})
        rows = re.findall(r"(\d+)  script\.py:(\d+)", err)
        lines = dict(enumerate(PLANTED.splitlines(), 1))
        *waits, setup = [(lines[int(number)], int(count)) for count, number in rows]
        assert sorted(waits) == sorted((s, 5) for s in lines.values() if "# waits" in s), err
        assert "longest" in waits[0][0] and "model =" in setup[0], err
        assert "synchronizing CUDA" not in err and "prototype" not in err, err

    def test_each_kind_of_call(self):
        check_each_kind_of_call("cuda")

    def test_scalers_and_the_loggers_own_waits(self, logger):
        check_scalers("cuda")
        check_own_waits(logger, "cuda")

    def test_finds_nothing_in_a_clean_loop(self, logger):
        loop = clean_loop(logger, "cuda")
        with find_syncs() as report:
            loop()
        assert report.on_gpu and not report.waits, report
        assert torch.cuda.get_sync_debug_mode() == 0

    @pytest.mark.slow
    def test_does_not_start_cuda(self):
        source = """
            import torch
            torch.ones(()).item()
            assert not torch.cuda.is_initialized()
        """
        assert "would wait" in command(source, env={})[1]
