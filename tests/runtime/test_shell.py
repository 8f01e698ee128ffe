"""The commands that we print are quoted for the platform's shell."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from asynclog import AsyncLogger, AsyncLogWarning
from asynclog.replaying.session import how_to_resume
from asynclog.runtime import terminal
from asynclog.sinks.wandb.runs import sync_advice
from support.faults import Faulty

WORDS = [
    *(r"C:\runs\a.jsonl", r"C:\Users\A B\a", "it's", "a&b", "a|b>c", "a^b", "(a);b", "3,4", "損"),
    *("@a", "#a", "{a}", "a%20b", "%PATH%", "$(echo a)", "a`n", "$a'\u2019;b", "a\u201d;b", "a\nb"),
]


@pytest.fixture
def windows(monkeypatch):
    monkeypatch.setattr(terminal, "sys", SimpleNamespace(platform="win32"))


def test_elsewhere_it_is_for_a_posix_shell(monkeypatch):
    monkeypatch.setattr(terminal, "sys", SimpleNamespace(platform="linux"))
    assert shlex.split(terminal.command_line(WORDS)) == WORDS


@pytest.mark.parametrize(
    ("word", "line"),
    [
        (r"C:\runs\a.jsonl", r"x C:\runs\a.jsonl"),
        (r"C:\A B\it's", r'''x "C:\A B\it's"'''),
        ("C:\\A B\\", r'x "C:\A B\\"'),
        ("a&b^c", 'x "a&b^c"'),
        ("file:///a%20b", 'x "file:///a%20b"'),
        ("", 'x ""'),
        ("%PATH%", "& x '%PATH%'  # in PowerShell"),
        ("it's $5", "& x 'it''s $5'  # in PowerShell"),
    ],
)
def test_on_windows(windows, word, line):
    assert terminal.command_line(["x", word]) == line


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pwsh"), reason="needs PowerShell")
def test_powershell_reads_each_word_as_it_is(windows):
    Path("show.py").write_text("import json, sys; print(json.dumps(sys.argv[1:]))")
    lines = [terminal.command_line([sys.executable, "show.py", word]) for word in WORDS]
    Path("all.ps1").write_text("\n".join(lines), encoding="utf-8")
    output = subprocess.check_output(["pwsh", "-NoProfile", "-File", "all.ps1"], text=True)
    assert list(map(json.loads, output.splitlines())) == [[word] for word in WORDS]


def test_each_kind_of_command(windows):
    assert how_to_resume(["a b"], ["c"], 3, 4).endswith('asynclog replay "a b" c --skip "3,4"')
    run = SimpleNamespace(settings=SimpleNamespace(sync_dir="a b"))
    assert f'--include-online "{Path("a b").absolute()}"' in sync_advice(run)
    logger = AsyncLogger(Faulty(OSError()), spill_dir="a b")
    with pytest.warns(AsyncLogWarning) as caught:
        logger.log(1, 0)
        assert not logger.close(0.1)
    assert re.search(r'asynclog replay ".*a b.*\.jsonl" TARGET', str(caught[-1].message))
