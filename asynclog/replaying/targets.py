"""This module turns the target of `asynclog replay` into a sink."""

import os
from collections.abc import Sequence
from typing import Any

from asynclog.core.state import Outcome
from asynclog.errors import needs_extra
from asynclog.runtime.diagnostics import warn
from asynclog.runtime.terminal import command_line
from asynclog.sinks import Jsonl, MLflow, Sink, TensorBoard, Wandb
from asynclog.sinks.base import check_axis
from asynclog.sinks.targets import to_sinks

_OPTIONS = {"wandb": ("offline", "native_step"), "mlflow": ("tracking_uri", "experiment")}
# Without these, a run would show this command's machine, code and output in place of its own.
_WANDB_SETTINGS = {
    "console": "off",
    "disable_git": True,
    "save_code": False,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


def parse_target(target: object, axis: str | None = None, **options: Any) -> Sink:
    """Accept `wandb:`, `mlflow:` and `jsonl:` targets, and any target that `AsyncLogger` takes."""
    sink = _parse(target, **options)
    if axis is not None:
        if not isinstance(sink, TensorBoard | Wandb | MLflow):
            raise ValueError("--axis is only for TensorBoard, wandb and MLflow")
        sink.axis = check_axis(axis)
    return sink


def _parse(target: object, **options: Any) -> Sink:
    kind, colon, rest = target.partition(":") if isinstance(target, str) else ("", "", "")
    kind = kind if colon else ""
    options = {name: value for name, value in options.items() if value}
    for owner, names in _OPTIONS.items():
        if owner != kind and (name := next(filter(options.get, names), None)):
            raise ValueError(f"--{name.replace('_', '-')} is only for a target of {owner}:...")
    if kind == "wandb":
        return _wandb(rest, **options)
    if kind == "mlflow":
        if rest and "experiment" in options:
            raise ValueError("--experiment is for a new run: leave out it or the run's id")
        return MLflow(rest or None, **options)
    if kind == "jsonl":
        return Jsonl(rest)
    if isinstance(target, str) and target in _OPTIONS:
        raise ValueError(f"for {target}, write {target}:...; for a directory, write ./{target}")
    if target == "TARGET":  # the placeholder in a logger's warning about a custom sink
        raise ValueError(
            "replace TARGET with where the values are to go; for a sink of your own, call "
            "asynclog.replay(path, sink) in Python; for a directory, write ./TARGET"
        )
    if target is None or target == "":
        raise ValueError("the target is empty: name where the log is to go")
    return to_sinks([target])[0]


def check_target_is_not_input(paths: Sequence[str], sink: object) -> None:
    if isinstance(sink, Jsonl | TensorBoard):
        location = sink.path if isinstance(sink, Jsonl) else os.path.expanduser(sink.directory)
        if os.path.exists(location) and any(os.path.samefile(location, path) for path in paths):
            raise ValueError(f"{location} is both a file to send and the target")


def has_wandb_run_id(sink: object) -> bool:
    """Tell whether the sink has a run id. It will resume that run if it exists, and finish it."""
    return isinstance(sink, Wandb) and bool(sink._init.get("id"))


def keep_wandb_state(sink: Any) -> Outcome | None:
    """Return the run's current outcome, so that finishing the run again can repeat it.

    If the run has no outcome, or wandb cannot be asked, tell wandb to leave the state unchanged.
    """
    init = sink._init
    if not _is_online(init) and _appends_at_sync():
        return None  # with the setting below, wandb 0.19 never finishes an offline run
    state = _wandb_state(init)
    if state in ("finished", "failed", "killed"):
        return state
    if isinstance(settings := init.get("settings") or {}, dict):
        init["settings"] = {"x_update_finish_state": False, **settings}
    else:
        init["settings"] = settings.model_copy(update={"x_update_finish_state": False})
    return "failed" if state == "crashed" else None


def wandb_sync_advice(sink: object) -> str:
    """Say how to upload the offline run that the sink has written. Return "" if there is none."""
    if not isinstance(sink, Wandb) or sink.run is None or not sink.run.offline:
        return ""
    directory, options, when = os.path.abspath(sink.run.settings.sync_dir), [], ","
    if has_wandb_run_id(sink):
        options = ["--append"] * _appends_at_sync()
        when = ", sync the run's earlier directories first (or they overwrite it), and then"
    command = command_line(["wandb", "sync", *options, directory])
    return f"That is an offline run. To upload it{when} run\n    {command}"


def _appends_at_sync() -> bool:
    """Tell whether this is an older wandb, which has `sync --append` and no offline resume."""
    with needs_extra("wandb"):
        from wandb.cli.cli import sync
    return any("--append" in each.opts for each in sync.params)


def _is_online(init: dict[str, Any]) -> bool:
    return (init.get("mode") or os.environ.get("WANDB_MODE", "online")) in ("online", "shared")


def _wandb_state(init: dict[str, Any]) -> Any:
    with needs_extra("wandb"):
        import wandb
    if not _is_online(init):
        return None
    path = "/".join(filter(None, map(init.get, ("entity", "project", "id"))))
    try:
        return wandb.Api().run(path).state
    except Exception as error:
        if "Could not find run" in str(error):
            return "finished"  # as any new run will be
        warn(
            f"cannot learn the state of the run {path} ({error}), so it is left: --outcome sets it"
        )
        return None


def _wandb(path: str, offline: bool = False, native_step: bool = False) -> Wandb:
    """Parse the text after `wandb:`. Two parts are a project and a run, as in wandb's own paths."""
    parts = path.split("/")
    if len(parts) > 3 or not all(parts[:-1] or parts):
        raise ValueError(
            f"wandb:{path} is none of wandb:PROJECT, wandb:ENTITY/PROJECT/ for a new run, "
            "wandb:PROJECT/RUN_ID and wandb:ENTITY/PROJECT/RUN_ID"
        )
    keys = ("entity", "project", "id") if len(parts) == 3 else ("project", "id")
    init: dict[str, Any] = {key: part for key, part in zip(keys, parts, strict=False) if part}
    if offline:
        init["mode"] = "offline"
    # An offline run must resume too, or syncing it would overwrite the run's first rows.
    if "id" in init and not (offline and _appends_at_sync()):
        init["resume"] = "allow"
    return Wandb(native_step=native_step, settings=dict(_WANDB_SETTINGS), **init)
