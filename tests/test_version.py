"""The package, its metadata and its command agree on the version."""

from importlib import metadata

import pytest

import asynclog
from asynclog.cli import main


def test_the_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"asynclog {asynclog.__version__}\n"
    assert asynclog.__version__ == metadata.version("torch-asynclog")
