"""The package, its metadata and its command agree on the version. Its lower limits are tested."""

import re
import tomllib
from importlib import metadata
from itertools import chain

import pytest
from packaging.version import Version

import asynclog
from asynclog.cli import main
from support.waiting import ROOT


def test_the_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"asynclog {asynclog.__version__}\n"
    assert asynclog.__version__ == metadata.version("torch-asynclog")


def test_the_oldest_environment_pins_every_lower_limit():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = chain(project["dependencies"], *project["optional-dependencies"].values())
    limits = dict(each.split(">=") for each in required if ">=" in each)
    oldest = (ROOT / "scripts/requirements-oldest.txt").read_text()
    pins = dict(re.findall(r"^(\S+)==(\S+)", oldest, re.M))
    for name, limit in limits.items():
        assert Version(pins[name]) == Version(limit), name
