"""What users pickled with an earlier release still loads, and still works."""

import pickle
from pathlib import Path

import pytest

from asynclog import AsyncLogError, AsyncLogger, NonFiniteError, read_jsonl
from asynclog.sinks import Batch, Histogram, Image, Media, Rejected, Row, Text
from support.tensorboard import scalars
from support.waiting import run_script

RELEASED = Path(__file__).with_name("data") / "pickles-0.1.pickle"
ROWS = [(0, {"loss": 2.5, "tokens": 2**60 + 1}), (1, {"loss": 1.25})]


def load(name):
    return pickle.loads(pickle.loads(RELEASED.read_bytes())[name])


def test_a_logger():
    logger = load("logger")
    assert type(logger) is AsyncLogger
    with pytest.raises(AsyncLogError, match="belongs to another process"):  # it was strict
        logger.log(1)


def test_a_memory_and_its_media():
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


def test_a_batch_and_its_rows():
    batch, rows = load("batch"), load("rows")
    assert type(batch) is Batch and type(rows[0]) is Row
    assert list(batch.rows()) == rows
    assert [(row.step, row.values) for row in rows] == ROWS


@pytest.mark.parametrize("name", ["new sinks", "used sinks"])
def test_sinks_can_be_logged_to(name, capsys):
    tensorboard, jsonl, console = load(name)[:3]
    jsonl.path = str(Path("run.jsonl").resolve())
    with AsyncLogger(tensorboard, jsonl, console) as logger:
        logger.log(0.5, 7, name="accuracy")
    assert scalars("run") == read_jsonl("run.jsonl") == {"accuracy": [(7, 0.5)]}
    assert capsys.readouterr().out == "step 7: accuracy=0.5\n"


def test_a_closed_summary_writer_opens_again():
    with load("closed writer") as writer:
        writer.add_scalar("accuracy", 0.5, 7)
    assert scalars("written") == {"accuracy": [(7, 0.5)]}


def test_integrations_reports_and_errors():
    assert type(load("callback")).__name__ == "AsyncLogCallback"
    assert type(load("tracker").tracker) is AsyncLogger
    assert [wait.source for wait in load("report").waits] == ["torch.ones(()).item()"]
    assert list(map(type, load("errors"))) == [NonFiniteError, Rejected]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["batch", "media", "used sinks"])
def test_a_program_need_not_import_asynclog_first(name):
    source = """
        import pickle, sys
        assert len(pickle.loads(pickle.load(open(sys.argv[1], "rb"))[sys.argv[2]])) == 3
        assert "torch" not in sys.modules
    """
    run_script(source, RELEASED, name)
