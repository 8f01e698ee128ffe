"""Pickles of each release load and work, and today's pickles hold only public names."""

import copy
import io
import pickle
import pickletools
import re
import threading
from contextlib import chdir, suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory

import pytest
import torch

import asynclog
from asynclog import AsyncLogError, AsyncLogger, AsyncLogWarning, NonFiniteError, read_jsonl, sinks
from asynclog.sinks import Batch, Config, Histogram, Image, Media, Rejected, Row, Text
from support import wandb
from support.released import objects
from support.tensorboard import scalars
from support.waiting import run_script

DATA = Path(__file__).with_name("data")
ROWS = [(0, {"loss": 2.5, "tokens": 2**60 + 1}), (1, {"loss": 1.25})]
LOCAL_SINKS = "Memory", "Console", "Jsonl", "TensorBoard", "Tracker"
INTEGRATIONS = [f"asynclog.integrations.{x}" for x in ("accelerate", "lightning", "transformers")]

pytestmark = pytest.mark.filterwarnings("ignore:.*already holds a run")
since_second_release = pytest.mark.parametrize("release", ["0.2", "today"])


@cache
def stored(release):
    return pickle.loads((DATA / f"pickles-{release}.pickle").read_bytes())


@cache
def made_today(make, *arguments):
    with TemporaryDirectory() as directory, chdir(directory):
        return make(*arguments)


@pytest.fixture(params=["0.1", "0.2", "today"])
def release(request):
    return request.param


@pytest.fixture
def load(release):
    """Each object that it loads must also be fit to pickle again, with only public names."""

    def load(name, make=objects.pickles_of_values, *arguments):
        data = (made_today(make, *arguments) if release == "today" else stored(release))[name]
        loaded = pickle.loads(data)
        unused = {"_pipeline"} if release == "0.1" else set()  # None, in a SummaryWriter
        assert private_names(pickle.dumps(loaded)) <= unused
        return loaded

    return load


def private_names(data):
    """Our modules and classes that are not exported, and attributes with an underscore."""
    found = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module.partition(".")[0] == "asynclog":
                is_public = module in ("asynclog", "asynclog.sinks", *INTEGRATIONS)
                if not is_public or name not in import_module(module).__all__:
                    found.add(f"{module}.{name}")
            return super().find_class(module, name)

    Unpickler(io.BytesIO(data)).load()
    strings = {value for _, value, _ in pickletools.genops(data) if isinstance(value, str)}
    return found | (strings & our_private_attributes())


@cache
def our_private_attributes():
    """Those that the package assigns or declares, less those that the frameworks have too."""
    source = "".join(path.read_text() for path in Path(asynclog.__file__).parent.rglob("*.py"))
    names = re.findall(r"""(?:self\.|^    |")(_[a-z]\w*)""", source, re.M)
    return set(names) - {"_parameters", "_modules", "_forward_hooks", "_forward_pre_hooks"}


def test_the_search_finds_private_names(memory):
    from asynclog.errors import Gone

    assert private_names(pickle.dumps(Gone)) == {"asynclog.errors.Gone"}
    assert "_asynclog_call" in private_names(pickle.dumps(vars(memory)))


def test_nothing_that_is_pickled_today_has_a_private_name():
    pickles = made_today(objects.pickles_of_values) | made_today(
        objects.pickles_of_sinks, LOCAL_SINKS
    )
    pickles["pending"] = pickle.dumps(asynclog.to_host({"loss": torch.ones(())}))
    assert {name: found for name, x in pickles.items() if (found := private_names(x))} == {}


@pytest.mark.slow
def test_nor_has_a_sink_of_wandb_or_mlflow_or_an_integration():
    pickles = made_today(objects.pickles_of_sinks, ("MLflow", "Wandb"))
    assert len(pickles) == 12
    pickles = pickles | made_today(objects.pickles_of_integrations)
    assert {name: found for name, x in pickles.items() if (found := private_names(x))} == {}


@pytest.mark.parametrize(
    "name", ["logger:AsyncLogger", "watch.model:CannotWatch", "integrations.lightning:_Adapter"]
)
def test_an_old_name_resolves_though_no_stored_pickle_has_it(name):
    assert isinstance(resolve_name(f"asynclog.{name}"), type)


@pytest.mark.parametrize("name", ["logger", "open logger"])
def test_a_logger(load, name):
    logger = load(name)
    assert type(logger) is AsyncLogger
    with pytest.raises(AsyncLogError, match=r"belongs to another process|closed"):  # it was strict
        logger.log(1)


def test_a_memory_and_its_media(load):
    memory = load("memory")
    assert memory.history == {"loss": [(0, 2.5), (1, 1.25)], "tokens": [(0, 2**60 + 1)]}
    assert memory.config == {"lr": 0.1}
    for media in (memory.media, load("media")):
        [(_, histogram)], [(_, image)] = media["weights"], media["sample"]
        assert type(histogram) is Histogram and histogram.counts.tolist() == [2, 1]
        assert type(image) is Image and image.pillow().getcolors() == [(6, 255)]
        assert media["note"] == [(0, Text("hello"))]
    envelope = load("envelope")
    assert type(envelope) is Media and (envelope.name, envelope.content) == ("note", Text("hello"))
    assert load("config").content == Config({"lr": 0.1})


def test_a_batch_and_its_rows(load):
    batch, rows = load("batch"), load("rows")
    assert type(batch) is Batch and type(rows[0]) is Row
    assert list(batch.rows()) == rows
    assert [(row.step, row.values) for row in rows] == ROWS


@since_second_release
def test_a_batch_and_media_with_an_axis(load):
    batch, media = load("batch with an axis"), load("envelope with an axis")
    assert (batch.axis, set(batch.totals), media.axis, media.total) == ("tokens", {8}, "tokens", 8)
    (board := sinks.TensorBoard("run")).write(batch)
    board.write_media(media)
    assert scalars("run")["loss"] == [(8, 0.5)]


@pytest.mark.parametrize("name", ["new sinks", "used sinks"])
def test_sinks_can_be_logged_to(load, name, capsys):
    tensorboard, jsonl, console = load(name)[:3]
    jsonl.path = str(Path("run.jsonl").resolve())
    capsys.readouterr()
    with AsyncLogger(tensorboard, jsonl, console) as logger:
        logger.log(0.5, 7, name="accuracy")
    assert scalars("run") == read_jsonl("run.jsonl") == {"accuracy": [(7, 0.5)]}
    assert capsys.readouterr().out == "step 7: accuracy=0.5\n"


def log_to(sink, release):
    """Returns the points of "accuracy" that a sink with `objects.all_arguments` must get."""
    with AsyncLogger(sink) as logger:
        for step in (2, 3):
            logger.log(float(step), step, name="accuracy")
            if release != "0.1":  # it had no `only` and no `axis`
                logger.count("n", 5, step)
                logger.log(1.0, step, name="left out")
    return [(10 if getattr(sink, "axis", None) else 3, 2.5)]


def assert_keeps_its_own_attributes(sink, state):
    if isinstance(sink, objects.Counting):
        assert sink._users_secret == ["mine"]
        assert (sink.points > 0) == (state != "unused")


@pytest.mark.parametrize("state", ["unused", "open", "closed"])
@pytest.mark.parametrize("prefix", ["", "Counting"])
@pytest.mark.parametrize(
    ("release", "kind"),
    [(x, y) for x in ("0.1", "0.2", "today") for y in LOCAL_SINKS if (x, y) != ("0.1", "Tracker")],
)
def test_a_sink_keeps_its_arguments(load, release, kind, prefix, state, capsys):
    sink = load(f"{state} {prefix}{kind}", objects.pickles_of_sinks, LOCAL_SINKS)
    assert type(sink).__name__ == prefix + kind
    assert_keeps_its_own_attributes(sink, state)
    if kind == "Jsonl":
        assert Path(sink.path).is_absolute() and Path(sink.path).name == "run.jsonl"
        sink.path = str(Path("run.jsonl").resolve())
    capsys.readouterr()
    expected = log_to(sink, release)
    if kind == "Console":
        printed = capsys.readouterr().out
        assert printed.startswith("step 3: accuracy=2.5") and "left out" not in printed
        return
    if kind == "Tracker":
        curves = {}
        for step, values in sink.tracker.calls:
            for name, value in values.items():
                curves.setdefault(name, []).append((step, value))
    elif kind == "Memory":
        curves = sink.history
    else:
        curves = read_jsonl("run.jsonl") if kind == "Jsonl" else scalars("run")
    has_earlier_point = kind in ("Memory", "Tracker") and state != "unused"
    assert curves["accuracy"][has_earlier_point:] == expected and "left out" not in curves


@pytest.mark.slow
@pytest.mark.parametrize("name", ["unused MLflow", "open CountingMLflow", "closed MLflow"])
def test_an_mlflow_sink_keeps_its_arguments(load, release, name, store, monkeypatch):
    import mlflow

    if release == "0.1" and "unused" not in name:
        pytest.importorskip("mlflow.tracing.client")  # the pickle holds a client of MLflow 3
    sink, uris = load(name, objects.pickles_of_sinks, ("MLflow", "Wandb")), set()
    assert_keeps_its_own_attributes(sink, name.split()[0])
    monkeypatch.setattr(mlflow, "MlflowClient", lambda uri=None: uris.add(uri) or store)
    expected = log_to(sink, release)
    assert uris == {"sqlite:///store.db"}
    run = store.get_run(sink.run_id)
    assert store.get_experiment(run.info.experiment_id).name == "pickled"
    points = store.get_metric_history(sink.run_id, "accuracy")
    assert [(point.step, point.value) for point in points] == expected
    assert "left out" not in run.data.metrics


def test_an_mlflow_sink_keeps_its_run(load):
    assert load("new sinks")[3].run_id == "6d1e"


@pytest.mark.slow
def test_a_wandb_sink_keeps_its_arguments(load, release, monkeypatch, tmp_path):
    import wandb as library

    sink = load("unused CountingWandb", objects.pickles_of_sinks, ("MLflow", "Wandb"))
    assert_keeps_its_own_attributes(sink, "unused")
    init = library.init
    monkeypatch.setattr(library, "init", lambda **options: init(dir=str(tmp_path), **options))
    expected, rows = log_to(sink, release), wandb.rows(".")
    assert wandb.curve(rows, "accuracy", "_step") == expected
    assert wandb.curve(rows, "left out", "_step") == []
    assert {run.project for run in wandb.records(".", "run")} == {"pickled"}


@pytest.mark.slow
def test_a_copy_of_a_wandb_sink_has_the_run_only_if_that_was_given(run):
    with AsyncLogger(sink := sinks.Wandb(), given := sinks.Wandb(run)):
        assert sink.run is run and pickle.loads(pickle.dumps(sink)).run is None
        assert copy.copy(given).run is run


def test_a_sink_with_a_writer_or_a_remote_directory(load):
    given, remote = load("sink with a writer"), load("remote sink")
    assert remote.directory == "memory://pickled"
    with AsyncLogger(given) as logger:
        logger.log(0.5, 7)
    assert scalars("written") == {"loss": [(7, 0.5)]}


@pytest.mark.parametrize(
    ("release", "name"),
    [("0.1", "closed writer")]
    + [(x, y) for x in ("0.2", "today") for y in ("closed writer", "open writer")],
)
def test_a_summary_writer_opens_again(load, name):
    with load(name) as writer:
        writer.add_scalar("accuracy", 0.5, 7)
    assert scalars("written") == {"accuracy": [(7, 0.5)]}
    assert len(list(Path("written").glob("*.mine"))) == 1


def test_reports_and_errors(load):
    report = load("report")
    assert [wait.source for wait in report.waits] == ["torch.ones(()).item()"]
    assert type(report) is asynclog.SyncReport and "1 line would wait" in str(report)
    assert load("stats")["Memory"]["written"] == 7
    assert list(map(type, load("errors"))) == [NonFiniteError, Rejected]
    assert list(map(type, load("more errors"))) == [AsyncLogError, AsyncLogWarning]
    assert isinstance(load("refusal"), ValueError)


@since_second_release
def test_a_watch_its_spikes_and_a_replays_report(load):
    model = load("watched model")
    assert type(model.watch) is asynclog.Watch and model.watch.spikes == []
    assert load("spikes") == [asynclog.Spike(55, pytest.approx(100), ("weight",))]
    assert type(report := load("replay report")) is asynclog.ReplayReport and report.sent == 3


@pytest.mark.slow
def test_lightnings_callback_and_accelerates_tracker(load, release):
    for name in ("callback", "used callback"):
        callback = load(name, objects.pickles_of_integrations)
        assert type(callback).__name__ == "AsyncLogCallback"
        assert type(callback._feed.logger) is AsyncLogger
    assert callback._watch_options == (None if release == "0.1" else {"every": 2})
    tracker = load("tracker", objects.pickles_of_integrations)
    assert type(tracker.tracker) is AsyncLogger
    tracker.start()
    with suppress(AsyncLogError):
        tracker.finish()


@pytest.mark.slow
@since_second_release
def test_a_callback_without_a_logger_trains(load):
    import lightning.pytorch as pl

    callback = load("callback without a logger", objects.pickles_of_integrations)
    table = pl.loggers.CSVLogger(".")
    objects.fit(callback, 4, logger=table, log_every_n_steps=2)
    rows = Path(table.log_dir, "metrics.csv").read_text().splitlines()[1:]
    assert [row.split(",")[-1] for row in rows] == ["1", "3"]  # as `every_step=False` asks


@pytest.mark.slow
def test_a_copy_of_lightnings_trainer_in_mid_fit_has_no_private_class(logger):
    from asynclog.integrations.lightning import AsyncLogCallback

    saved = []

    class Saving(AsyncLogCallback):
        def on_train_batch_start(self, trainer, *_):
            saved.append(pickle.dumps(trainer.loggers))

    objects.fit(Saving(logger), 1, logger=False)
    assert list(map(private_names, saved)) == [set()]


@pytest.mark.slow
def test_a_trainer_of_transformers(load, release):
    import transformers

    if load("transformers", objects.pickles_of_integrations) != transformers.__version__:
        pytest.skip("another version of transformers has pickled its own classes")
    trainer = load("trainer", objects.pickles_of_integrations)
    callbacks = trainer.callback_handler.callbacks
    assert callbacks[:2] == [trainer._reporter, trainer._nan_filter]
    assert not any("asynclog" in type(each).__module__ for each in callbacks[2:])
    assert trainer._reporter._watch_options == (None if release == "0.1" else {"every": 2})
    assert type(trainer.async_logger) is AsyncLogger


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.1", "0.2"])
@pytest.mark.parametrize("name", ["batch", "media", "used sinks"])
def test_a_program_need_not_import_asynclog_first(release, name):
    source = """
        import pickle, sys
        assert len(pickle.loads(pickle.load(open(sys.argv[1], "rb"))[sys.argv[2]])) == 3
        assert "torch" not in sys.modules
    """
    run_script(source, DATA / f"pickles-{release}.pickle", name)


@pytest.mark.slow
def test_nor_for_a_class_whose_whole_package_is_gone():
    source = """
        import pickle, sys
        assert pickle.loads(pickle.load(open(sys.argv[1], "rb"))["replay report"]).sent == 3
    """
    run_script(source, DATA / "pickles-0.2.pickle")


class WithSlots(sinks.Memory):
    __slots__ = ("label",)

    def __init__(self, **options):
        super().__init__(**options)
        self.label = "mine"


class WithALock(sinks.Memory):
    def __init__(self, **options):
        super().__init__(**options)
        self.label, self.lock = "mine", threading.Lock()


class WithItsOwnGetstate(WithALock):
    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "lock"}


class WithItsOwnSetstate(WithALock):
    def __getstate__(self):
        state = super().__getstate__()
        del state["lock"]
        return state

    def __setstate__(self, state):
        vars(self).update(state, lock=threading.Lock())


@pytest.mark.parametrize("kind", [WithSlots, WithItsOwnGetstate, WithItsOwnSetstate])
@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda sink: pickle.loads(pickle.dumps(sink, 2))]
)
def test_a_subclass_with_its_own_ways_can_be_copied(kind, clone):
    with AsyncLogger(sink := kind(only=iter(["loss"]))) as logger:
        logger.log(1, 0)
    with AsyncLogger(other := clone(clone(sink))) as logger:
        logger.log({"loss": 2, "left out": 3}, 1)
    assert (type(other), other.label, other.history) == (kind, "mine", {"loss": [(0, 1), (1, 2)]})
    assert (other.history is sink.history) == (clone is copy.copy)


def test_a_copy_keeps_what_was_changed_since_init():
    sink = sinks.TensorBoard()
    sink.every = 5
    Path(sink.directory).mkdir(parents=True)
    other = copy.deepcopy(sink)
    assert (other.every, other.directory) == (5, sink.directory)
