"""Loads the pickles of releases 0.1 and 0.2, which name private modules, classes and attributes.

tests/test_pickles.py fails if a name that they hold goes. Then add a row to `_MOVED` if its module
is gone, and otherwise leave an alias there. Later pickles hold only public names: `core.pickling`.
"""

import sys
from functools import partial, reduce
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

# Module that is gone -> {a class of it: what to load}. None loads a placeholder.
_MOVED: dict[str, dict[str, str | None]] = {
    "batch": {x: f"asynclog.sinks:{x}" for x in ("Batch", "Row")},
    "delivery": {},
    "delivery.replay": {},
    "delivery.replay.report": {"Report": "asynclog:ReplayReport"},
    "media": {x: f"asynclog.sinks:{x}" for x in ("Config", "Histogram", "Image", "Media", "Text")},
    "sinks.tensorboard.axis": {"AxisCheck": None},
    "sinks.tensorboard.config_tag": {"ConfigTag": None},
    "troubles": {"Troubles": None},
    "watch.spikes": {"Spike": "asynclog:Spike"},
}

# Class -> {old attribute: the argument that it held}. None is working state, which is dropped.
# "**" is a dict of further arguments. Of two rows for one argument, a later value beats None.
_SINK = {"_only_globs": "only", "_asynclog_opened_by": None}
_ATTRIBUTES: dict[str, dict[str, str | None]] = {
    "AsyncLogCallback": {
        "_feed.logger": "logger",
        "_every_step": "every_step",
        "_watch_options": "watch",
        **dict.fromkeys(("_own_logger", "_watch")),
    },
    "AsyncLogTracker": {"_logger": "logger"},
    "AsyncLogTrainerMixin": {"_reporter._watch_options": "watch", "_nan_filter": None},
    "Batch": {"_rests": "remainders", "_row_bounds": None},
    "Console": {
        **_SINK,
        "_interval": "interval",
        "_stream": "stream",
        **dict.fromkeys(("_counts", "_printed_at", "_unprinted")),
    },
    "Jsonl": {**_SINK, "path": "path", "_size": None, "_warn_once": None},
    "MLflow": {
        **_SINK,
        "_given_id": "run_id",
        "_tracking_uri": "tracking_uri",
        "_experiment": "experiment",
    },
    "Memory": {**_SINK},
    "SyncReport": {"_seconds": "seconds"},
    "TensorBoard": {
        **_SINK,
        "directory": "target",
        "_writer": "target",
        **dict.fromkeys(("_axis_check", "_config_tag", "_encoder", "_opened_at", "_output")),
    },
    "Tracker": {**_SINK, "tracker": "tracker", "_replay_to": None},
    "Wandb": {**_SINK, "_given": "run", "_native": "native_step", "_init": "**", "_open_run": None},
}
# Working state of 0.1's sinks. In a pickle of 0.2, these names can only be a subclass's own.
_ONLY_IN_FIRST_RELEASE = {"MLflow": ("_client", "_owned", "_warn_once"), "TensorBoard": ("_added",)}


def migrate(class_name: str, state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Splits an old pickle's state into arguments, and the attributes that stay as they are."""
    arguments: dict[str, Any] = {}
    used = {*_ONLY_IN_FIRST_RELEASE.get(class_name, ())} if "_only_globs" not in state else set()
    for path, argument in _ATTRIBUTES.get(class_name, {}).items():
        name, *inner = path.split(".")
        value = reduce(lambda owner, key: owner and vars(owner).get(key), inner, state.get(name))
        if argument is not None and value is not None:
            arguments |= value if argument == "**" else {argument: value}
        if name.startswith("_"):
            used.add(name)
    return arguments, {name: value for name, value in state.items() if name not in used}


class Placeholder:
    """Stands for a private class that is gone. It only holds attributes, which `migrate` drops."""

    def __init__(self, *args: object) -> None:
        pass

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        return Placeholder  # for a bound method


def add_old_modules() -> None:
    """Let pickle import the modules that are gone. They find their classes only when asked."""
    for name, classes in _MOVED.items():
        module = sys.modules[f"asynclog.{name}"] = ModuleType(f"asynclog.{name}")
        vars(module)["__getattr__"] = partial(_find, classes)


def _find(classes: dict[str, str | None], name: str) -> object:
    if name not in classes:
        raise AttributeError(name)
    return Placeholder if (new := classes[name]) is None else resolve_name(new)
