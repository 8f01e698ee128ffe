"""A directory's scalars, restarts and configs, as the rows that a JSON Lines file would have."""

import errno
import html
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from asynclog.sinks.tensorboard.config_tag import CONFIG_TAGS
from asynclog.sinks.tensorboard.reader import event_files, file_system, is_event_file, read_events
from asynclog.sinks.urls import without_passwords

_LEVELS_SEARCHED = 4
_RUNS_NAMED = 10


def read_event_rows(directory: str) -> Iterator[dict[str, Any]]:
    """A row for each event, whoever wrote it. A directory without event files is an error."""
    plugins: dict[str, str] = {}  # by tag, as a writer may name it only in the tag's first event
    has_files = False
    for _, file in event_files(directory):
        has_files = True
        for event in read_events(file):
            yield _to_row(event, plugins)
    if not has_files:
        raise _no_run_in(directory)


def _to_row(event: Any, plugins: dict[str, str]) -> dict[str, Any]:
    row = {"step": event.step, "time": event.wall_time, "values": {}}
    if event.HasField("session_log"):
        row["resume"] = event.session_log.status == event.session_log.START
    for value in event.summary.value:
        if value.HasField("simple_value"):
            row["values"][value.tag] = value.simple_value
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
