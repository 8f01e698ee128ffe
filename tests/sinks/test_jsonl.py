"""The JSON Lines sink and its reader."""

import json
import math
import sys
from pathlib import Path

import pytest
import torch

from asynclog import AsyncLogger, AsyncLogWarning, read_jsonl
from support.names import HARD_NAMES

SAMPLE = Path(__file__).parents[1] / "data" / "format-1.jsonl"
IN_SAMPLE = {
    "loss": [(0, 2.5), (1, 1.25), (2, 0.5)],
    "tokens": [(0, 2**60 + 1)],
    "val/AR@100": [(1, -math.inf)],
}
PATH = Path("run.jsonl")


def read(content):
    PATH.write_bytes(content)
    return read_jsonl(PATH)


def without_times(path):
    return [{**json.loads(line), "time": 0} for line in path.read_text().splitlines()]


def test_the_released_format_is_read():
    assert read_jsonl(SAMPLE) == IN_SAMPLE


def test_the_released_format_is_written():
    with AsyncLogger(PATH, on_nonfinite="ignore") as logger:
        logger.config({"lr": 0.001, "shuffle": True, "layers": [1, None], "name": "é\n"})
        logger.log({"loss": 2.5, "tokens": 2**60 + 1}, 0)
        logger.log({"loss": 1.0, "val/AR@100": -math.inf}, 1)
        logger.flush()
        logger.log(1.5, 1)
        logger.log(9.0, 2)
        logger.log(9.0, 3)
    with AsyncLogger(PATH, resume_step=2) as logger:
        logger.log(0.5)
        logger.flush()
        logger.text("note", 'say "hi" {[')
        logger.histogram("weights", torch.tensor([0.0, 1, 4]), bins=2)
    assert without_times(PATH) == without_times(SAMPLE)


def test_every_row_is_strict_json_on_one_line():
    with AsyncLogger(PATH, on_nonfinite="ignore") as logger:
        logger.log({**dict.fromkeys(HARD_NAMES, 1), "nan": math.nan, "a\u2028b": math.inf}, 0)
    (line,) = PATH.read_text().splitlines()
    assert json.loads(line, parse_constant=pytest.fail)["values"]["nan"] == "NaN"
    assert list(read_jsonl(PATH)) == [*HARD_NAMES, "nan", "a\u2028b"]


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\r"),
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.decode().encode("utf-16"),
        lambda data: b"\n" + data.replace(b"\n", b"\n \n"),
        lambda data: data.rstrip(),
        lambda data: data + bytes(100),
        lambda data: bytes(101) + b"\n" + data,
        lambda data: b"{" + bytes(100) + data,
        lambda data: b"\xfe\xff" + data.decode().encode("utf-16-be"),
        lambda data: data.replace(b"\n", b"\t"),
        lambda data: data.replace(b": ", b":").replace(b", ", b","),
        lambda data: data.replace(b', "time"', b'.0, "time"'),
    ],
)
def test_files_as_they_turn_up(change):
    assert read(change(SAMPLE.read_bytes())) == IN_SAMPLE


def test_a_file_torn_at_any_byte():
    data = SAMPLE.read_bytes()
    later = b'{"step": 9, "time": 1.5, "values": {"later": 1}}\n'
    for cut in range(len(data)):
        whole = data[: cut + 1].rpartition(b"\n")[0]
        expected = read(whole)
        assert read(data[:cut]) == expected, data[:cut]
        for joint in (b"\n", b""):
            assert read(data[:cut] + joint + later) == {**expected, "later": [(9, 1)]}, data[:cut]


def test_a_last_line_that_another_writer_tore():
    assert read(b'{"step":0,"values":{"a":1}}\n{"step":1,"values":{"\xe6\x8d') == {"a": [(0, 1)]}


@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_a_row_torn_inside_any_kind_of_token(ensure_ascii):
    values = {'é😀\\"{[': -1.5e300, "a": math.nan, "b": -math.inf}
    row = {"step": 0, "values": values, "config": {"flags": [True, False, None, {}]}}
    data = json.dumps(row, ensure_ascii=ensure_ascii).encode()
    later = b'{"step": 9, "time": 1.5, "values": {"later": 1}}'
    for cut in range(len(data)):
        assert read(data[:cut] + later) == {"later": [(9, 1)]}, data[:cut]


def test_numbers_of_any_size_stay_exact():
    row = {"step": 2**70, "time": "noon", "values": {"a": 10**400}}
    assert read(json.dumps(row).encode()) == {"a": [(2**70, 10**400)]}


def test_utf_16_that_ends_in_half_a_character_is_torn_like_any_other():
    whole_lines = SAMPLE.read_bytes().rstrip().rpartition(b"\n")[0]
    assert read(SAMPLE.read_text().encode("utf-16")[:-9]) == read(whole_lines)


@pytest.mark.parametrize(("encoding", "damage"), [("utf-8", b"\xe9"), ("utf-16", b"\0\xd8")])
def test_undecodable_bytes_are_an_error_with_their_line(encoding, damage):
    good, bad = '{"step": 0, "values": {"é": 1}}\r\n', '{"step": 1, "values": {"?": 1}}\r\n'
    mark = "?".encode(encoding).removeprefix("".encode(encoding))
    with pytest.raises(ValueError, match=r"line 3: it is not valid text \(the byte \\x"):
        read((2 * good + bad + good).encode(encoding).replace(mark, damage))


def test_appending_after_a_torn_line():
    PATH.write_text('{"step": 0, "time": 1.0, "values": {"loss": 1}}\n{"step": 1, "ti')
    with AsyncLogger(PATH, resume_step=1) as logger:
        logger.log(2)
    assert read_jsonl(PATH) == {"loss": [(0, 1), (1, 2)]}


def test_a_second_run_is_appended_with_a_warning():
    def run():
        with AsyncLogger(PATH) as logger:
            logger.log(1, 0)
            logger.log(2, 1)

    run()
    with pytest.warns(AsyncLogWarning, match="already holds a run"):
        run()
    assert read_jsonl(PATH)["loss"] == [(0, 1), (1, 2)] * 2
    assert read((b"\xef\xbb\xbf" + PATH.read_bytes()) * 2)["loss"] == [(0, 1), (1, 2)] * 4


def test_two_loggers_that_open_one_new_file_are_warned():
    first, second = AsyncLogger(PATH), AsyncLogger(PATH)
    with pytest.warns(AsyncLogWarning, match="already holds a run"):
        for logger, name in ((first, "a"), (second, "b")):
            logger.log(1, 0, name=name)
            logger.close()
    assert read_jsonl(PATH) == {"a": [(0, 1)], "b": [(0, 1)]}


@pytest.mark.parametrize(
    "line",
    [
        b"step,loss",
        b"[1, 2]",
        b'{"step": 1}',
        b'{"step": "1", "values": {}}',
        b'{"step": 1.5, "values": {}}',
        b'{"step": 1, "values": {"a": "0.5"}}',
        b'{"step": 1, "values": {"a": null}}',
        b'{"step": 1, "values": {"a": 1,, "b": 2}}',
        b'{"step": 1, "values": {"a": 1,, "b": 2',
        b'{"step": 1, "values": {"a": nan}}',
        b'{"step": 1, "values": {"a": 1}} trailing',
        b'{"step": 1, "values": {"a": 1}}trailing',
        b'{"step": 1, "values": {"\xe9": 1}}',
        pytest.param(b"[" * 100_000, id="deep"),
    ],
)
def test_anything_else_is_an_error_with_its_line(line):
    with pytest.raises(ValueError, match=r"run\.jsonl, line 3: "):
        read(b'{"step": 0, "values": {}}\n\n' + line + b"\n")


def test_the_home_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    with AsyncLogger("~/run.jsonl") as logger:
        logger.log(1, 0)
    assert read_jsonl("~/run.jsonl") == read_jsonl(Path("~/run.jsonl")) == {"loss": [(0, 1)]}


def test_restarts_cost_no_pass_over_the_earlier_points():
    def lines_run(restarts):
        rows = [{"step": step, "values": {"a": 1}} for step in range(2_000)]
        for row in rows[:: len(rows) // restarts]:
            row["resume"] = True
        PATH.write_text("\n".join(map(json.dumps, rows)))
        events = []

        def trace(*_):
            events.append(None)
            return trace

        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            assert len(read_jsonl(PATH)["a"]) == len(rows)
        finally:
            sys.settrace(earlier)
        return len(events)

    assert lines_run(200) < 1.2 * lines_run(1)
