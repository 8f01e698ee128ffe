"""Loads the pickles of releases 0.1 and 0.2, which name private modules, classes and attributes.

The tables describe those releases, not today's code. So a private name can change, move or go
without a new row here. A class of `_CLASSES` that keeps its name must still take its old state, so
rename it if it cannot. Later pickles hold only public names: see `core.pickling`.
"""

import sys
from collections.abc import Sequence
from functools import partial, reduce
from importlib.machinery import ModuleSpec, PathFinder
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

_SINKS = "asynclog.sinks:"  # with no name after the colon, the class has kept its own
_MEDIA = dict.fromkeys(("Config", "Histogram", "Image", "Media", "Text"), _SINKS)

# Old module -> {old name: what to load if the module no longer has it}. None is a placeholder.
_CLASSES: dict[str, dict[str, str | None]] = {
    "batch": {"Batch": _SINKS, "Row": _SINKS},
    "core.batch": {"Batch": _SINKS, "Row": _SINKS},
    "core.media": {**_MEDIA},
    "delivery.replay.report": {"Report": "asynclog:ReplayReport"},
    "integrations.feed": {"Feed": None},
    "integrations.lightning": {"_Adapter": None},
    "integrations.transformers": {"_NanFilter": None, "_Reporter": None},
    "logger": {"AsyncLogger": "asynclog:", "_restore": "asynclog:restore_logger"},
    "media": {**_MEDIA},
    "runtime.diagnostics": {"Diagnostics": None},
    "sinks.base": {"ignore_warning": None},
    "sinks.console": {"Console": _SINKS},
    "sinks.jsonl": {"Jsonl": _SINKS},
    "sinks.memory": {"Memory": _SINKS},
    "sinks.mlflow": {"MLflow": _SINKS},
    "sinks.mlflow.sink": {"MLflow": _SINKS},
    "sinks.tensorboard.axis": {"AxisCheck": None},
    "sinks.tensorboard.config_tag": {"ConfigTag": None},
    "sinks.tensorboard.files": {"EventFiles": None},
    "sinks.tensorboard.given": {"GivenWriter": None},
    "sinks.tensorboard.records": {"ScalarEncoder": None, "_Blank": None},
    "sinks.tensorboard.sink": {"TensorBoard": _SINKS},
    "sinks.tracker": {"Tracker": _SINKS},
    "sinks.wandb.sink": {"Wandb": _SINKS},
    "summary_writer": {"BadArgumentError": "builtins:ValueError", "SummaryWriter": "asynclog:"},
    "syncs.report": {"Report": "asynclog:SyncReport", "Wait": "asynclog:"},
    "troubles": {"Troubles": None},
    "watch.handle": {"Watch": "asynclog:"},
    "watch.model": {"CannotWatch": "builtins:ValueError"},
    "watch.spikes": {"Spike": "asynclog:"},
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
# What the releases had no attribute for, and no `__init__` will set.
_NEW_ARGUMENTS: dict[str, dict[str, Any]] = {"AsyncLogTracker": {"uploads": True}}
# Working state of 0.1's sinks. In a pickle of 0.2, these names can only be a subclass's own.
_ONLY_IN_FIRST_RELEASE = {"MLflow": ("_client", "_owned", "_warn_once"), "TensorBoard": ("_added",)}


def migrate(class_name: str, state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Splits an old pickle's state into arguments, and the attributes that stay as they are."""
    arguments = dict(_NEW_ARGUMENTS.get(class_name, {}))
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
    """Stands for a private class or function that is gone. It only holds attributes."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        return Placeholder  # for a bound method


class OldModules:
    """An import hook for the modules in `_CLASSES` and their packages, and for no others.

    A module that exists is imported as usual, and one that is gone is made empty. Either gets a
    `__getattr__` for the names that it has lost.
    """

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith("asynclog."):
            return None
        short = name.removeprefix("asynclog.")
        was_package = any(old.startswith(f"{short}.") for old in _CLASSES)
        if short not in _CLASSES and not was_package:
            return None
        spec: Any = PathFinder.find_spec(name, path)
        if spec is None or spec.loader is None:  # the latter is a folder with only __pycache__
            spec = ModuleSpec(name, self)  # type: ignore[arg-type]
        spec.loader.create_module = self.create_module
        if was_package and spec.submodule_search_locations is None:
            spec.submodule_search_locations = []
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module = ModuleType(spec.name)
        vars(module)["__getattr__"] = partial(_find, spec.name)
        return module

    def exec_module(self, module: ModuleType) -> None:
        pass


def _find(module: str, name: str) -> object:
    classes = _CLASSES.get(module.removeprefix("asynclog."), {})
    if name not in classes:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    if (new := classes[name]) is None:
        return Placeholder
    return resolve_name(new + name if new.endswith(":") else new)


def install_import_hook() -> None:
    """It goes just before Python's own search of the path, so other hooks still come first."""
    sys.meta_path.insert(sys.meta_path.index(PathFinder), OldModules())
