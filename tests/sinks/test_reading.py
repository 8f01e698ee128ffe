"""`read_table` and `read_config`, for JSON Lines and for event files of any writer."""

import json
import math
import os
import shutil
import sys
import warnings
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.compat.proto.event_pb2 import Event
from torch.utils.tensorboard import SummaryWriter

import asynclog
from asynclog import AsyncLogger, AsyncLogWarning, read_config, read_jsonl, read_table
from asynclog.sinks import jsonl_rows
from asynclog.sinks.memory import add_row, forget_from
from asynclog.sinks.tensorboard import reader, records
from support.tensorboard import serve
from support.waiting import run_script

SAMPLE = Path(__file__).parents[1] / "data" / "format-1.jsonl"
PATH = Path("run.jsonl")
EVENTS = Path("events.out.tfevents.1")


@pytest.fixture(params=["run.jsonl", "run", "remote"])
def target(request):
    is_remote = request.param == "remote"
    return request.getfixturevalue("object_store").url if is_remote else request.param


def save(*rows):
    PATH.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return PATH


def curves(path):
    table, found = read_table(path), {}
    for name, step, value in zip(table["name"], table["step"], table["value"], strict=True):
        found.setdefault(name, []).append((step, value))
    return found


def train(target, steps, **options):
    """Each point is first written as its step, and then corrected to its step + 1."""
    with AsyncLogger(target, **options) as logger:
        for step in steps:
            logger.log(step, step)
            logger.flush()
            logger.log(step + 2, step)


def point(step):
    """A record as torch writes it. Those of steps 1 to 127 have one size."""
    summary = {"value": [{"tag": "loss", "simple_value": step}]}
    return records.frame([Event(wall_time=1, step=step, summary=summary).SerializeToString()])


@pytest.fixture
def silence():
    """An `AsyncLogWarning` never raises, so the tests' filter does not catch one."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", AsyncLogWarning)
        yield
    assert not [each for each in caught if each.category is AsyncLogWarning]


@pytest.fixture(params=["torch", "tensorboardX", "drop-in", "remote torch", "remote drop-in"])
def new_writer(request):
    is_remote = "remote" in request.param
    path = request.getfixturevalue("object_store").url if is_remote else "run"
    if request.param == "tensorboardX":
        return path, pytest.importorskip("tensorboardX").SummaryWriter
    return path, SummaryWriter if "torch" in request.param else asynclog.SummaryWriter


def test_the_released_format():
    assert {name: column.tolist() for name, column in read_table(SAMPLE).items()} == {
        "name": ["loss", "loss", "loss", "tokens", "val/AR@100"],
        "step": [0, 1, 2, 0, 1],
        "time": [1798189619.5, 1798189620.0, 1798189700.25, 1798189619.5, 1798189619.75],
        "value": [2.5, 1.25, 0.5, 2.0**60, -math.inf],
    }
    config = {"lr": 0.001, "shuffle": True, "layers": [1, None], "name": "é\n"}
    assert read_config(SAMPLE) == config


@pytest.mark.parametrize("count", [0, 2])
def test_pandas_and_polars_take_the_table_as_it_is(target, count):
    pd, pl = pytest.importorskip("pandas"), pytest.importorskip("polars")
    with AsyncLogger(target) as logger:
        for step in range(count):
            logger.log({"é": 1}, step)
    table = read_table(target)
    frame = pl.DataFrame(table)
    assert frame.dtypes == [pl.String, pl.Int64, pl.Float64, pl.Float64]
    assert frame["name"].to_list() == ["é"] * count
    frame = pd.DataFrame(table)
    assert list(frame.dtypes[1:]) == [np.int64, np.float64, np.float64]
    assert list(frame["name"].str.upper()) == ["É"] * count


def test_a_resumed_run_with_corrections_and_several_configs(target, memory):
    with AsyncLogger(target, memory) as logger:
        logger.config({"lr": 0.1, "model": {"depth": 2, "width": 8}})
        for step in range(4):
            logger.log({"loss": step, "old": step}, step)
            logger.flush()
            logger.log(0.5, step)
        logger.config({"stop": "<eos> &lt; & </pre> é"})
    with AsyncLogger(target, memory, resume_step=2) as logger:
        logger.config({"model": {"depth": 3}})
        logger.log(7, 2)
        logger.text("note", "no scalar")
        logger.histogram("weights", torch.ones(3))
    assert curves(target) == memory.history
    assert read_config(target) == memory.config
    assert list(memory.config) == ["lr", "model", "stop"]


def test_values_that_are_not_finite_and_no_config(target):
    with AsyncLogger(target, on_nonfinite="ignore") as logger:
        logger.log({"a": math.nan, "b": math.inf, "c": -math.inf}, 0)
    np.testing.assert_equal(read_table(target)["value"], [math.nan, math.inf, -math.inf])
    assert read_config(target) == {}


@given(st.lists(st.tuples(st.integers(0, 4), st.sets(st.sampled_from("ab")), st.booleans())))
def test_any_log_reads_as_the_memory_sink_would_hold_it(log):
    rows, history = [], {}
    for number, (step, names, resume) in enumerate(log):
        rows.append({"step": step, "values": dict.fromkeys(names, number), "resume": resume})
        if resume:
            forget_from(history, step)
        add_row(history, step, rows[-1]["values"])

    def corrected(points):  # a restart can make neighbours of two points at one step
        again = {}
        for step, value in points:
            add_row(again, step, {"": value})
        return again[""]

    expected = {name: corrected(points) for name, points in history.items()}
    assert curves(save(*rows)) == read_jsonl(PATH) == expected


def test_rows_of_other_writers():
    save(
        {"step": 0, "values": {"a": 2**53 + 1}, "axis": "epoch"},
        {"step": 1.0, "time": None, "values": {"a": -(10**400)}, "config": None, "resume": None},
        {"step": 2**63 - 1, "time": 5, "values": {"a": 1}},
    )
    assert curves(PATH) == {"a": [(0, 2.0**53), (1, -math.inf), (2**63 - 1, 1)]}
    np.testing.assert_equal(read_table(PATH)["time"], [math.nan, math.nan, 5])
    assert read_config(PATH) == {}


@pytest.mark.parametrize(
    ("read", "change", "cause"),
    [
        (read_table, {"step": 2**63}, "the step is 9223372036854775808"),
        (read_table, {"time": "2026-01-01"}, "the time is '2026-01-01'"),
        (read_table, {"time": 1798189619500}, "the time is 1798189619500, which is not in seconds"),
        (read_table, {"values": {"a": None}}, "'a' is None"),
        (read_config, {"config": []}, '"config" is'),
    ],
)
def test_a_bad_row_is_an_error_with_its_line(read, change, cause):
    row = {"step": 0, "values": {}}
    with pytest.raises(ValueError, match=rf"run\.jsonl, line 2: {cause}"):
        read(save(row, row | change))


@pytest.mark.parametrize("name", ["run.jsonl", "run"])
def test_ways_to_spell_a_path(name, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    with AsyncLogger(name) as logger:
        logger.log(1, 0)
    for path in (Path(name), f"~/{name}", Path("~", name), f"file://{tmp_path}/{name}"):
        assert curves(path) == {"loss": [(0, 1)]}


@pytest.mark.parametrize("read", [read_table, read_config])
def test_a_missing_path(read, target):
    with pytest.raises(FileNotFoundError, match=target):
        read(target)


def test_a_path_that_is_no_run_says_what_to_give(object_store):
    Path("empty").mkdir()
    with pytest.raises(ValueError, match=r"empty has no event files$"):
        read_table("empty")
    for root in ("runs", object_store.url):
        AsyncLogger(f"{root}/a", f"{root}/logs/version_0").close()
        with pytest.raises(ValueError, match=r"give a run in it \(a, logs/version_0\)"):
            read_config(root)
    for index in range(12):
        Path(f"runs/b{index:02}.jsonl").touch()
    with pytest.raises(ValueError, match=r"\(a, b00\.jsonl, .* and 4 more\)"):
        read_table("runs")
    with pytest.raises(ValueError, match="need a local file"):
        read_table(f"{object_store.url}/run.jsonl")


def test_the_config_under_the_spare_tag_and_not_the_users_text():
    with pytest.warns(AsyncLogWarning, match="config/text_config"), AsyncLogger("run") as logger:
        for text in ("plain", '{"mine": 1}', "[]"):
            logger.text("config/text", text, 0)
        logger.config({"lr": 0.1})
    assert read_config("run") == {"lr": 0.1}


def test_torchs_writer():
    with SummaryWriter("run") as writer:
        for step in range(3):
            writer.add_scalar("old", step, step, walltime=10 + step)
        writer.add_text("note", "no scalar")
    with SummaryWriter("run", purge_step=2) as writer:
        writer.add_scalar("new", 0.5, 2, walltime=20, new_style=True)
        writer.add_scalar("double", 0.1, 2, walltime=30, new_style=True, double_precision=True)
        writer.add_tensor("tensor", torch.ones(1), 2)
    assert curves("run") == {"old": [(0, 0), (1, 1)], "new": [(2, 0.5)], "double": [(2, 0.1)]}
    assert read_table("run")["time"].tolist() == [10, 11, 20, 30]


@pytest.mark.slow
def test_tensorboardx_and_lightning():
    with pytest.importorskip("tensorboardX").SummaryWriter("run") as writer:
        writer.add_scalar("loss", 0.5, 3)
    assert curves("run") == {"loss": [(3, 0.5)]}
    tracker = pytest.importorskip("lightning.pytorch.loggers").TensorBoardLogger("logs")
    tracker.log_hyperparams({"lr": 0.1})
    tracker.log_metrics({"loss": 0.5, "epoch": 0}, 3)
    tracker.log_metrics({"epoch": 0}, 3)
    tracker.finalize("success")
    expected = {"hp_metric": [(0, -1)], "loss": [(3, 0.5)], "epoch": [(3, 0), (3, 0)]}
    assert curves(tracker.log_dir) == expected


@pytest.mark.parametrize("steps", [[None] * 6, [0, 0, 0, 1, 1, 1], [0, 1, 2, 0, 1, 2], [2**62] * 2])
def test_each_call_of_a_summary_writer_is_a_point(new_writer, steps):
    path, kind = new_writer
    with kind(path) as writer:
        for value, step in enumerate(steps):
            writer.add_scalar("loss", value, step, walltime=5.0)
            writer.add_scalar("x" * 1000, value, step)
    expected = [(step or 0, value) for value, step in enumerate(steps)]
    assert curves(path) == {"loss": expected, "x" * 1000: expected}


@pytest.mark.parametrize("overrides", [False, True])
def test_loggers_that_share_a_summary_writer_correct_only_their_own_points(new_writer, overrides):
    path, kind = new_writer
    if overrides and kind is asynclog.SummaryWriter:
        pytest.skip("the drop-in takes the logger's values as calls of the user's")

    class Subclass(kind):
        def add_scalar(self, *arguments, **options):
            super().add_scalar(*arguments, **options)

    with (Subclass if overrides else kind)(path) as writer:
        for value in (7, 8):
            writer.add_scalar("loss", value, 0)
        train(writer, [0, 1])
        train(writer, [1])
        writer.add_scalar("loss", 9, 1)
    assert sorted(curves(path)["loss"]) == [(0, 1), (0, 7), (0, 8), (1, 2), (1, 2), (1, 9)]


@pytest.mark.parametrize("target", ["run", "remote"], indirect=True)
@pytest.mark.filterwarnings("ignore:.*(already holds a run|went back)")
def test_a_second_run_keeps_the_points_of_both(target):
    for steps in ([0, 1], [1, 2, 0], [], [0]):
        train(target, steps)
    assert curves(target) == {"loss": [(step, step + 1) for step in (0, 1, 1, 2, 0, 0)]}


def test_a_resumed_run_continues_the_one_before(target):
    train(target, [0, 1, 2])
    train(target, [1, 2], resume_step=2)
    assert curves(target) == {"loss": [(0, 1), (1, 2), (2, 3)]}


def test_a_correction_in_the_loggers_next_file():
    with AsyncLogger("run") as logger:
        logger.log(1, 0)
        logger.flush()
        (path,) = Path("run").iterdir()
        path.write_bytes(path.read_bytes() + point(1)[:5])  # so that the logger leaves it
        Path(f"{path}.other").write_bytes(
            records.frame([Event(wall_time=1, file_version="2").SerializeToString()])
        )
        logger.text("note", "the first event of the next file", 0)
        logger.flush()
        logger.log(3, 0)
    assert len(os.listdir("run")) == 3
    assert curves("run") == {"loss": [(0, 2)]}


@pytest.mark.parametrize(
    ("folder", "steps", "others", "config"),
    [
        ("local", [0, 1, 2, 2, 0], {}, {"steps": 2}),
        ("remote", [0, 1, 2, 2, 0], {}, {"steps": 2}),
        ("given", [0, 1], {"mine": [(0, 0), (0, 1)]}, {"steps": 2}),
        ("replayed", [0, 1], {}, {}),
    ],
)
def test_the_released_event_files(folder, steps, others, config, silence):
    path = SAMPLE.parent / "events-0.2" / folder
    assert curves(path) == {"loss": [(step, step + 1) for step in steps], **others}
    assert read_config(path) == config


def test_the_path_of_one_event_file(object_store, tmp_path):
    with AsyncLogger("tfevents", "tfevents.jsonl") as logger:
        logger.config({"lr": 0.1})
        logger.log(1, 0)
    (path,) = Path("tfevents").iterdir()
    assert curves("tfevents") == curves("tfevents.jsonl") == {"loss": [(0, 1)]}
    Path(f"{path}.other").write_bytes(point(1))
    fsspec.filesystem("memory").put("tfevents", object_store.url, recursive=True)
    for each in (path, f"file://{tmp_path}/{path}", f"{object_store.url}/{path.name}"):
        assert curves(each) == {"loss": [(0, 1)]}
        assert read_config(each) == {"lr": 0.1}
        with pytest.raises(FileNotFoundError, match="gone"):
            read_table(f"{each}.gone")


def test_damage_at_any_byte_of_a_record_loses_only_that_record():
    size, data = len(point(1)), b"".join(map(point, range(1, 5)))
    for at in range(len(data)):
        EVENTS.write_bytes(data[:at] + bytes([data[at] ^ 0x40]) + data[at + 1 :])
        with pytest.warns(AsyncLogWarning, match=f"{size} of the {len(data)} bytes of {EVENTS}"):
            steps = read_table(".")["step"].tolist()
        assert steps == [step for step in range(1, 5) if step != at // size + 1]


@pytest.mark.parametrize("read", [read_table, read_config])
@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(point(9)[:20], id="torn"),
        pytest.param(records.record_header(10**6), id="torn, and longer than the file"),
        pytest.param(records.record_header(2**63), id="a huge length"),
        pytest.param(records.frame([b"\xff"]), id="no event"),
        pytest.param(np.random.default_rng(0).bytes(200_000), id="noise"),
        *(pytest.param(bytes(2**16 + x), id=f"zeros{x}") for x in (-12, -1, 0, 1, 2)),
    ],
)
def test_reading_goes_on_after_damage(read, damage, object_store):
    data = point(1) + damage + point(2) + damage + point(3) + point(4)[:-1]
    EVENTS.write_bytes(data)
    fsspec.filesystem("memory").pipe_file(f"{object_store.url}/{EVENTS}", data)
    for path in (EVENTS, object_store.url):
        with pytest.warns(AsyncLogWarning, match=f": {2 * len(damage):,} of the {len(data):,} "):
            result = read(path)
        assert result == {} or result["step"].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "data", [b"no", b"step,loss\n0,1\n" * 9, bytes(100), records.frame([b"\n\x00"])]
)
def test_a_file_that_is_no_event_file(data):
    EVENTS.write_bytes(data)
    for read, path in ((read_table, "."), (read_config, EVENTS)):
        with pytest.raises(ValueError, match=f"holds no valid event: {len(data)} of the"):
            read(path)
    Path(f"{EVENTS}.sound").write_bytes(point(1))
    with pytest.warns(AsyncLogWarning, match=f"{len(data)} of the {len(data)} bytes"):
        assert curves(".") == {"loss": [(1, 1)]}


def test_a_file_that_is_being_written_gives_no_warning(silence):
    header = records.file_header()
    data = header + point(1) + point(2)
    for size in range(len(data) + 1):
        EVENTS.write_bytes(data[:size])
        assert len(read_table(".")["step"]) == max(size - len(header), 0) // len(point(1))


def test_a_file_that_grows_while_it_is_read():
    EVENTS.write_bytes(point(1) + point(2)[:20])
    for file in reader.event_files("."):
        with EVENTS.open("ab") as writer:
            writer.write(point(2)[20:] + point(3))
        assert [event.step for event, _ in file.events()] == [1]
    assert file.unread == 0


def test_large_media_stay_readable(target, monkeypatch, silence):
    monkeypatch.setattr(jsonl_rows, "MAX_DAMAGE_BYTES", 1000)
    monkeypatch.setattr(reader, "MAX_DAMAGE_BYTES", 1000)
    monkeypatch.setattr(reader, "_LARGE_BYTES", 1000)
    with AsyncLogger(target) as logger:
        logger.config(config := {"prompt": "é" * 2**20})
        for size in range(900, 1000):  # one of these lines ends just at the limit
            logger.text("note", "x" * size)
        logger.log(1, 0)
    assert read_config(target) == config
    assert curves(target) == {"loss": [(0, 1)]}


def test_a_row_over_the_limit(monkeypatch):
    monkeypatch.setattr(jsonl_rows, "MAX_DAMAGE_BYTES", 1000)
    monkeypatch.setattr(jsonl_rows, "MAX_ROW_BYTES", 2**20)
    save({"step": 0, "values": {}}, {"step": 0, "values": {}, "text": {"a": "x" * 2**21}})
    with pytest.raises(ValueError, match=r"line 2: it is over the limit of \d+ GiB for a row"):
        read_table(PATH)


def test_many_rows_with_no_line_ends():
    save(*({"step": step, "time": 1, "values": {"a": 1}} for step in range(5000)))
    PATH.write_text(PATH.read_text().replace("\n", ""))
    assert read_table(PATH)["step"].tolist() == list(range(5000))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and a cap on memory")
def test_huge_files_are_refused_under_a_cap_on_memory():
    starts = {
        "zeros.jsonl": b"",
        "row.jsonl": b'{"step": 0, "time": 1, "values": {}, "text": {"a": "',
        "zeros.tfevents": b"",
        "huge.tfevents": records.record_header(5 * 2**29),
        "large.tfevents": records.record_header(2**30),
    }
    for name, start in starts.items():
        Path(name).write_bytes(start)
        os.truncate(name, 3 * 2**30)
    script = """
        import resource
        import sys

        resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))
        from asynclog import AsyncLogError, read_config, read_jsonl, read_table, replay

        open("empty.jsonl", "w").close()
        for path in sys.argv[1:]:
            calls = [read_table, read_config]
            if path.endswith(".jsonl"):
                calls += read_jsonl, lambda x: replay(x, "run"), lambda x: replay("empty.jsonl", x)
            for call in calls:
                try:
                    call(path)
                except (ValueError, AsyncLogError) as error:
                    print(error)
    """
    out, _ = run_script(script, *starts, OPENBLAS_NUM_THREADS="1")
    assert out.count("line 1: it is no row, and is over the limit of 64 MiB") == 10
    assert out.count("no event follows within the limit of 64 MiB") == 4
    assert out.count("an event is over the limit of 2 GiB") == 2


@given(
    st.lists(
        st.tuples(
            st.integers(-(2**63), 2**63 - 1) | st.integers(0, 300),
            st.dictionaries(
                st.text("aBJé\n\0\x15", max_size=4) | st.just("x" * 130),
                st.tuples(st.binary(min_size=4, max_size=4), st.booleans()),
                max_size=3,
            ),
        )
    )
)
def test_any_scalars_read_as_protobuf_wrote_them(log):
    expected, events = {}, []
    for step, points in log:
        events.append(event := Event(wall_time=1, step=step))
        for tag, (data, new_style) in points.items():
            number = np.frombuffer(data, "<f4").item()
            tensor = {"dtype": "DT_FLOAT", "float_val": [number]}
            new = {"tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "scalars"}}}
            event.summary.value.add(tag=tag, **new if new_style else {"simple_value": number})
            expected.setdefault(tag, []).append((step, number))
    EVENTS.write_bytes(records.frame(event.SerializeToString() for event in events))
    np.testing.assert_equal(curves(EVENTS), expected)


def test_a_writer_that_names_the_plugin_only_once():
    tensor = {"dtype": "DT_FLOAT", "tensor_content": np.float32(0.5).tobytes()}
    first = {"tag": "a", "tensor": tensor, "metadata": {"plugin_data": {"plugin_name": "scalars"}}}
    values = enumerate([first, {"tag": "a", "tensor": tensor}])
    events = [Event(step=step, summary={"value": [x]}).SerializeToString() for step, x in values]
    Path("events.out.tfevents.1").write_bytes(records.frame(events))
    assert curves(".") == {"a": [(0, 0.5), (1, 0.5)]}


@pytest.mark.filterwarnings("ignore:.*points may be missing")
def test_an_event_file_torn_at_any_byte_of_its_last_record():
    with AsyncLogger("run") as logger:
        logger.log(1, 0)
        logger.flush()
        (path,) = Path("run").iterdir()
        start = path.stat().st_size
        logger.log(0.1, 1)
    with AsyncLogger("later") as logger:
        logger.log(3, 2)
    shutil.copy(next(Path("later").iterdir()), f"{path}.later")
    data = path.read_bytes()
    for cut in range(start, len(data.rstrip(b"\0"))):
        for zeros in (0, len(data) - cut):
            path.write_bytes(data[:cut] + bytes(zeros))
            assert curves("run") == {"loss": [(0, 1), (2, 3)]}, (cut, zeros)


@pytest.mark.slow
def test_resumed_runs_agree_with_the_server():
    for first, last in ((0, 9), (4, 7), (2, 5)):
        with (
            AsyncLogger("runs/ours", resume_step=first or None) as logger,
            SummaryWriter("runs/unmarked") as writer,
        ):
            for step in range(first, last):
                logger.log(first, step)
                writer.add_scalar("loss", first, step)
    expected = {"loss": [(0, 0), (1, 0), (2, 2), (3, 2), (4, 2)]}
    with serve("runs", fast=True) as server:
        for run in ("ours", "unmarked"):
            assert server.shows(expected, run)
    assert curves("runs/ours") == expected
    assert len(curves("runs/unmarked")["loss"]) == 15


@pytest.mark.slow
@pytest.mark.parametrize("fast", [True, False])
def test_the_server_reads_the_drop_ins_events_and_marked_ones(fast):
    class Subclass(SummaryWriter):
        def add_scalar(self, *arguments, **options):
            super().add_scalar(*arguments, **options)

    with asynclog.SummaryWriter("run") as writer:
        writer.add_scalar("mine", 1, 0)
    with Subclass("run") as writer, AsyncLogger(writer) as logger:
        logger.log(2, 0)
    with serve("run", fast) as server:
        assert server.shows({"mine": [(0, 1)], "loss": [(0, 2)]})


@pytest.mark.slow
def test_reading_imports_no_torch():
    with SummaryWriter("run") as writer:
        writer.add_scalar("loss", 1, 0, new_style=True, double_precision=True)
    script = """
        import sys
        import asynclog

        for path in sys.argv[1:]:
            assert len(asynclog.read_table(path)["value"])
            asynclog.read_config(path)
        assert not {"torch", "pandas", "polars"} & set(sys.modules)
    """
    run_script(script, "run", SAMPLE)
