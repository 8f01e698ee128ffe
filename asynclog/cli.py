"""The `asynclog` command. It imports torch only once it has a script to run."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from asynclog import __version__

_MAX_SECONDS = 1e8  # the most that every system's timer takes


def main(arguments: Sequence[str] | None = None) -> int:
    """Gives the exit status."""
    parser = argparse.ArgumentParser(prog="asynclog", description="Tools for PyTorch training.")
    parser.add_argument("--version", action="version", version=f"asynclog {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    syncs = commands.add_parser(
        "syncs",
        usage="%(prog)s [-h] [--seconds S] [--fail-over N] script.py [arguments ...]",
        prog="asynclog syncs",
        help="list the lines of a script that wait for the GPU",
        description="Run a Python script, and list the lines that wait for the GPU, worst first. "
        "Without a GPU, list those that would. Ctrl-C ends the run and prints the table.",
    )
    syncs.add_argument(
        "--seconds", type=_seconds, metavar="S", help="stop the script after this many seconds"
    )
    syncs.add_argument(
        "--fail-over",
        type=_count,
        metavar="N",
        help="exit with status 1 if a line waits more than N times; "
        "moving, loading and saving a model do not count",
    )
    # One argument, so that argparse leaves all that follows the script alone, even a `--`.
    syncs.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="script.py", help="then its own arguments"
    )
    options = parser.parse_args(arguments)
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        syncs.error("name the script to run")
    if not os.path.isfile(command[0]):
        syncs.error(f"there is no file {command[0]!r}: give the script's path, without `python`")
    return _syncs(command[0], command[1:], options.seconds, options.fail_over)


def _syncs(script: str, arguments: list[str], seconds: float | None, limit: int | None) -> int:
    from asynclog.syncs import find_syncs
    from asynclog.syncs.script import run_script

    with find_syncs() as report:
        status = run_script(script, arguments, seconds)
    if limit is not None and (over := report.over(limit)):
        most = max(wait.count for wait in over)
        print(f"\nasynclog: failed: a count of {most:,} is over {limit:,}.", file=sys.stderr)
        return status or 1
    return status


def _seconds(text: str) -> float:
    if not hasattr(signal, "setitimer"):
        raise argparse.ArgumentTypeError("not available on Windows: press Ctrl-C instead")
    try:
        if 0 < float(text) <= _MAX_SECONDS:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 0 or more")
    return int(text)
