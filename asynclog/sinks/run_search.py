"""Finds the runs in folders and globs, and names them. docs/reading.md has the rules."""

import errno
import glob
import os
import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

from asynclog.limits import DEFAULT_SPILL_DIR
from asynclog.runtime.diagnostics import warn
from asynclog.runtime.terminal import printable
from asynclog.sinks.paths import has_jsonl_suffix, without_passwords
from asynclog.sinks.tensorboard.files import absolute, is_remote
from asynclog.sinks.tensorboard.reader import file_system, hparams_among, is_event_file, listing


def find_runs(given: list[str]) -> dict[str, list[str]]:
    """Map each run's name to its logs. A name is a path from the folder that all were found in."""
    matches = {pattern: _expand(pattern) for pattern in given}
    tops = [path for paths in matches.values() for path in paths]
    shown = ", ".join(map(without_passwords, given))
    if not given:
        raise ValueError("the list of runs is empty")
    if not tops:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), shown)
    for pattern in (pattern for pattern in given if not matches[pattern]):
        warn_unread(pattern, os.strerror(errno.ENOENT))
    seen: set[str] = set()
    runs = {logs[0]: logs for top in tops for logs in _runs_in(top, seen)}
    if not runs:
        raise ValueError(f"there are no event files and no .jsonl files in {shown}")
    folders = [without_passwords(x).split("/")[: -1 if x in runs else None] for x in tops]
    depth = len(list(takewhile(lambda x: len(set(x)) == 1, zip(*folders, strict=False))))
    return {"/".join(without_passwords(x).split("/")[depth:]): logs for x, logs in runs.items()}


def warn_unread(path: str, cause: object) -> None:
    path, cause = without_passwords(path), without_passwords(str(cause))
    warn(printable(f"not read: {cause}" if path in cause else f"not read: {path}: {cause}"))


def _expand(pattern: str) -> list[str]:
    """Return the absolute paths or the URLs that match. A path that exists is no glob."""
    system, path = file_system(pattern)
    if system.exists(path):
        found = [pattern.rstrip("/") if is_remote(pattern) else path]
    elif is_remote(pattern):
        found = [pattern.rstrip("/").removesuffix(path) + each for each in system.glob(path)]
    else:
        found = glob.glob(os.path.expanduser(pattern.removeprefix("file://")), recursive=True)
    found = [x if is_remote(x) else Path(absolute(x)).as_posix() for x in found]
    if pattern.endswith("*"):  # it says nothing of the files' kind, so it matches checkpoints too
        found = [
            x for x in found if has_jsonl_suffix(x) or is_event_file(x) or not system.isfile(x)
        ]
    return sorted(found, key=_order)


def _runs_in(path: str, seen: set[str]) -> Iterator[list[str]]:
    """Yield the logs of each run at or below the path, unless they have been seen."""
    if (real := _real(path)) in seen:
        return
    seen.add(real)
    try:
        folders, files = listing(path)
        has_events = any(map(is_event_file, files))
        parts = list(hparams_among(folders)) if has_events else []
    except NotADirectoryError:
        yield [path]
        return
    except OSError as error:
        warn_unread(path, error)
        return
    logs = [file for file in files if has_jsonl_suffix(file) and not _is_hidden(file)]
    if has_events:
        parts += logs if len(logs) == 1 else []
        seen.update(map(_real, [*parts, *filter(is_event_file, files)]))
        yield [path, *parts]
    for each in sorted(logs + [x for x in folders if not _is_hidden(x)], key=_order):
        yield from _runs_in(each, seen)


def _real(path: str) -> str:
    return path if is_remote(path) else os.path.realpath(path)


def _is_hidden(path: str) -> bool:
    """The files that a logger saves for a replay are parts of a run, and not runs."""
    name = os.path.basename(path)
    return name.startswith(".") or name == DEFAULT_SPILL_DIR


def _order(path: str) -> tuple[bool, list[Any], str]:
    """This puts `version_2` before `version_10`, and both before a link such as `latest`."""
    parts = re.split(r"(\d+(?:\.\d+)?)", path)
    return os.path.islink(path), [float(x) if at % 2 else x for at, x in enumerate(parts)], path
