"""A path gets the format that its name says, or a warning."""

import warnings
from pathlib import Path

import pytest

from asynclog import AsyncLogger, AsyncLogWarning, read_jsonl
from asynclog.sinks import Jsonl, TensorBoard
from support.tensorboard import scalars

CURVE = {"loss": [(0, 1)]}


def warnings_from_logging_to(target):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with AsyncLogger(target) as logger:
            logger.log(1, 0)
    return [str(each.message) for each in caught if each.category is AsyncLogWarning]


@pytest.mark.parametrize("path", ["a.jsonl", "a.ndjson", "A.NDJSON", Path("new/a.jsonlines")])
def test_the_names_of_json_lines(path):
    assert warnings_from_logging_to(path) == []
    assert read_jsonl(path) == CURVE


@pytest.mark.parametrize(
    "path",
    [
        "a.csv",
        "a.json",
        "a.jsonl.gz",
        "a.jsonl.1",
        "A.TSV",
        "a.parquet",
        "a.db",
        "a.txt",
        Path("a.log"),
    ],
)
def test_the_name_of_another_file_warns_and_loses_nothing(path):
    (warning,) = warnings_from_logging_to(path)
    assert f"{path} is named like a {Path(path).suffix.lower()} file" in warning
    assert "TensorBoard directory" in warning
    assert scalars(path) == CURVE


@pytest.mark.parametrize("path", ["lr0.001", "gpt2.small", "v1.2", "a.csv/", "a.ndjson/", "a.db/b"])
def test_directories_with_dots_do_not_warn(path):
    assert warnings_from_logging_to(path) == []
    assert scalars(path) == CURVE


def test_a_directory_that_an_earlier_release_made_stays_one():
    Path("a.ndjson").mkdir()
    assert len(warnings_from_logging_to("a.ndjson")) == 1
    assert scalars("a.ndjson") == CURVE


def test_sinks_that_are_named_outright_warn_too():
    assert "TensorBoard directory" in warnings_from_logging_to(TensorBoard("a.jsonl"))[0]
    assert "plain JSON Lines" in warnings_from_logging_to(Jsonl("b.jsonl.gz"))[0]
    assert warnings_from_logging_to(Jsonl("c.json")) == []
    assert read_jsonl("b.jsonl.gz") == read_jsonl("c.json") == CURVE
