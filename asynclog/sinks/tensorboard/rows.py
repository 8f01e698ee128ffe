"""Event files' scalars, restarts and configs, as the rows that a JSON Lines file would have."""

import errno
import html
import json
import os
from array import array
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from asynclog.runtime.diagnostics import warn
from asynclog.sinks.tensorboard.config_tag import CONFIG_TAGS
from asynclog.sinks.tensorboard.files import OWN_SUFFIX
from asynclog.sinks.tensorboard.reader import EventFile, event_files, file_system, is_event_file
from asynclog.sinks.tensorboard.records import is_from_logger
from asynclog.sinks.urls import without_passwords

_LEVELS_SEARCHED = 4
_RUNS_NAMED = 10


class EventRows:
    """A row for each event of a directory or a file, whoever wrote it. It can be read once.

    A run begins with a header, which is a file's first event. But a logger also goes on in new
    files, and so does a replay. They show by events that are older than the file's header. A run
    that has a restart continues the run before it.
    """

    def __init__(self, path: str) -> None:
        self.runs = array("I")  # for each row, the number of a logger's run, or 0 for other writers
        self.damage: list[str] = []  # a text for each damaged file
        self._path = path
        self._plugins: dict[str, str] = {}  # by tag: a writer may name it only in the first event
        self._run = 1
        self._header_times: list[float] = []  # since a logger's last scalars

    def __iter__(self) -> Iterator[dict[str, Any]]:
        has_files = False
        for file in event_files(self._path):
            has_files, earlier = True, len(self._header_times)
            yield from self._rows_of(file)
            if not file.name.endswith(OWN_SUFFIX):  # no logger goes on from another writer's file
                del self._header_times[earlier:]
            if file.unread:
                self.damage.append(_describe_damage(file))
        if not has_files:
            raise _no_run_in(self._path)
        shown = without_passwords(self._path)
        if self.damage and not self.runs:
            raise ValueError(f"{shown} holds no valid event: {self.damage[0]}")
        for text in self.damage:
            warn(f"points may be missing from {shown}: {text}")

    def _rows_of(self, file: EventFile) -> Iterator[dict[str, Any]]:
        headers = self._header_times
        for number, (event, data) in enumerate(file.events()):
            row = _to_row(event, self._plugins)
            if number == 1 and headers and row["time"] < headers[-1]:
                headers.pop()
            is_loggers = bool(row["values"]) and is_from_logger(data)
            if is_loggers and headers:
                self._run += row["time"] >= min(headers)
                headers.clear()
            elif row.get("resume"):
                headers.clear()
            elif not row["values"] and event.file_version:
                headers.append(row["time"])
            self.runs.append(self._run if is_loggers else 0)
            yield row


def _describe_damage(file: EventFile) -> str:
    text = f"{file.unread:,} of the {file.size:,} bytes of {file.name} are damaged or are no events"
    return f"{text}, and were not read" + f" ({file.limit_met})" * bool(file.limit_met)


def _to_row(event: Any, plugins: dict[str, str]) -> dict[str, Any]:
    row = {"step": event.step, "time": event.wall_time, "values": {}}
    if event.HasField("session_log"):
        row["resume"] = event.session_log.status == event.session_log.START
    for value in event.summary.value[:]:  # protobuf's own iterator is slower than a list
        if (number := value.simple_value) or value.HasField("simple_value"):
            row["values"][value.tag] = number
        elif value.HasField("tensor"):
            plugin = value.metadata.plugin_data.plugin_name or plugins.get(value.tag, "")
            plugins[value.tag] = plugin
            if plugin == "scalars":
                row["values"][value.tag] = _to_number(value.tensor)
            elif value.tag in CONFIG_TAGS and value.tensor.string_val:
                row["config"] = _to_config(value.tensor.string_val[0])
    return row


def _to_number(tensor: Any) -> float:
    if tensor.float_val:  # the usual case, at a fraction of the cost
        return tensor.float_val[0]
    from tensorboard.util.tensor_util import make_ndarray

    return float(make_ndarray(tensor).item())


def _to_config(shown: bytes) -> dict[str, Any] | None:
    """The user's own text may have the same tag, so only a config's exact layout counts."""
    with suppress(ValueError):
        if shown.startswith(b"<pre>"):
            text = html.unescape(shown.decode().removeprefix("<pre>").removesuffix("</pre>"))
            values = json.loads(text)
            if type(values) is dict and text == json.dumps(values, indent=2, ensure_ascii=False):
                return values
    return None


def _no_run_in(directory: str) -> Exception:
    system, root = file_system(directory)
    shown = without_passwords(directory)
    if not system.exists(root):
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), shown)
    runs = set()
    for path in system.find(root, maxdepth=_LEVELS_SEARCHED):
        if is_event_file(path):
            runs.add(os.path.relpath(os.path.dirname(path), root))
        elif path.endswith(".jsonl"):
            runs.add(os.path.relpath(path, root))
    if not runs:
        return ValueError(f"{shown} has no event files")
    named = ", ".join(sorted(runs)[:_RUNS_NAMED])
    more = f" and {len(runs) - _RUNS_NAMED} more" if len(runs) > _RUNS_NAMED else ""
    return ValueError(f"{shown} has no event files of its own: give a run in it ({named}{more})")
