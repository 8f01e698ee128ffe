"""This is the `asynclog` command. It imports torch only when it has a script to run."""

import argparse
import json
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, get_args

from asynclog import __version__
from asynclog.core.state import Outcome
from asynclog.errors import AsyncLogError, AsyncLogWarning

_MAX_SECONDS = 1e8  # the most that every system's timer takes


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = argparse.ArgumentParser(prog="asynclog", description="Tools for PyTorch training.")
    parser.add_argument("--version", action="version", version=f"asynclog {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    _add_syncs(commands)
    _add_replay(commands)
    _add_compare(commands)
    options = parser.parse_args(arguments)
    return options.run(options)


def _add_syncs(commands: Any) -> None:
    syncs = commands.add_parser(
        "syncs",
        usage="%(prog)s [-h] [--seconds S] [--fail-over N] script.py [arguments ...]",
        prog="asynclog syncs",
        help="list the lines of a script that wait for the GPU",
        description="Run a Python script, and list the lines that wait for the GPU, worst first. "
        "Without a GPU, list those that would. Ctrl-C ends the run and prints the table.",
    )
    syncs.add_argument(
        "--seconds",
        type=_seconds,
        metavar="S",
        help="stop after S seconds, with status 0 (not on Windows)",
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
    syncs.set_defaults(run=partial(_run_syncs, syncs))


def _add_replay(commands: Any) -> None:
    replay = commands.add_parser(
        "replay",
        prog="asynclog replay",
        help="send a JSON Lines log to TensorBoard, wandb or MLflow",
        description="Send JSON Lines logs at their own steps and times, with corrections and "
        "restarts applied. If a line is bad, nothing is sent.",
    )
    replay.add_argument("files", nargs="+", metavar="FILE", help="read as one log, in this order")
    replay.add_argument(
        "target",
        metavar="TARGET",
        help="a TensorBoard directory or URL, a .jsonl path, wandb:PROJECT for a new run, "
        "wandb:[ENTITY/]PROJECT/RUN_ID, mlflow: for a new run, or mlflow:RUN_ID",
    )
    replay.add_argument(
        "--outcome",
        choices=get_args(Outcome),
        help="how the run ended; by default, a run that exists keeps its state",
    )
    replay.add_argument("--axis", metavar="COUNTER", help="chart against this counter's total")
    replay.add_argument(
        "--skip",
        type=_skip_counts,
        default=(0, 0),
        metavar="VALUES,MEDIA",
        help="leave out what a replay that was cut short has delivered; it prints these numbers",
    )
    wandb, mlflow = replay.add_argument_group("for wandb"), replay.add_argument_group("for MLflow")
    wandb.add_argument("--offline", action="store_true", help="write a run for `wandb sync`")
    wandb.add_argument("--native-step", action="store_true", help="use wandb's own step")
    mlflow.add_argument("--tracking-uri", metavar="URI", help="the server or the store")
    mlflow.add_argument("--experiment", metavar="NAME", help="for a new run")
    replay.set_defaults(run=_run_replay)


def _add_compare(commands: Any) -> None:
    compare = commands.add_parser(
        "compare",
        prog="asynclog compare",
        help="list runs with the settings that differ, and how a metric went",
        description="Print a row for each run: the settings that differ between the runs, and a "
        "metric's last, lowest and highest value with their steps.",
    )
    compare.add_argument(
        "paths", nargs="+", metavar="PATH", help="a folder of runs, a run, or a glob"
    )
    compare.add_argument("--metric", required=True, metavar="NAME", help="such as val/loss")
    compare.add_argument("--json", action="store_true", help="print the rows as a JSON list")
    compare.add_argument("--plot", metavar="FILE", help="draw the curves to a .png, .svg or .pdf")
    compare.set_defaults(run=_run_compare)


def _run_compare(options: argparse.Namespace) -> int:
    from asynclog.comparing import Comparison, import_matplotlib
    from asynclog.runtime import terminal
    from asynclog.sinks.jsonl_rows import as_json

    errors = []
    # Warnings wait for the end, where they neither disturb the progress bar nor scroll away.
    with warnings.catch_warnings(record=True) as caught:
        try:
            if options.plot:
                import_matplotlib()  # before the reading, which may take minutes
            comparison = Comparison(options.paths, options.metric)
            if options.json:
                terminal.write(json.dumps(as_json(comparison.rows), indent=2), sys.stdout)
            else:
                terminal.write(comparison.table(sys.stdout), sys.stdout)
            if options.plot:
                comparison.plot(options.plot)
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
        except (ImportError, OSError, ValueError) as error:
            errors.append(error)
    for message in [*(each.message for each in caught), *errors]:
        text = terminal.printable(str(message).removeprefix("asynclog: "))
        terminal.write(f"asynclog: {text}", sys.stderr)
    return 1 if errors else 0


def _run_replay(options: argparse.Namespace) -> int:
    from asynclog.replaying import replay
    from asynclog.replaying.targets import parse_target
    from asynclog.runtime import terminal

    def say(message: object) -> None:
        terminal.write(f"asynclog: {str(message).removeprefix('asynclog: ')}", sys.stderr)

    def show(message: Any, category: type[Warning], *where: Any, **more: Any) -> None:
        """Show our warnings without a file and line, since no user code caused them."""
        if issubclass(category, AsyncLogWarning):
            say(message)
        else:
            show_as_usual(message, category, *where, **more)

    show_as_usual = warnings.showwarning
    names = ("axis", "offline", "native_step", "tracking_uri", "experiment")
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show
            target = parse_target(options.target, **{x: getattr(options, x) for x in names})
            report = replay(options.files, target, outcome=options.outcome, skip=options.skip)
    except KeyboardInterrupt as interrupt:
        say("\n".join(getattr(interrupt, "__notes__", ["interrupted: nothing was sent"])))
        return 128 + signal.SIGINT
    except (AsyncLogError, OSError, ValueError) as error:
        say(error)
        return 1
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    terminal.write(str(report), sys.stdout)
    return 0


def _run_syncs(syncs: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        syncs.error("name the script to run")
    if not os.path.isfile(command[0]):
        syncs.error(f"there is no file {command[0]!r}: give the script's path, without `python`")
    from asynclog.syncs import find_syncs
    from asynclog.syncs.script import run_script

    with find_syncs() as report:
        status = run_script(command[0], command[1:], options.seconds)
    if (limit := options.fail_over) is not None and (over := report.over(limit)):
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


def _skip_counts(text: str) -> tuple[int, int]:
    values, _, media = text.partition(",")
    return _count(values), _count(media or "0")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 0 or more")
    return int(text)
