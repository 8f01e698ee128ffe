"""This module turns names into keys that MLflow accepts."""

import json
import os
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import PureWindowsPath
from typing import Any

from asynclog.sinks.base import WarnOnce
from asynclog.sinks.escaping import EscapedNames, escaper
from asynclog.sinks.mlflow.failures import refused_files

_MAX_KEY_LENGTH = 250
_MAX_FILE_NAME_BYTES = 255
_MAX_PATH_BYTES = 750  # object stores allow 1,024, with the run's own prefix
# What every release of MLflow takes, on every platform. Stored runs hold these keys, so they must
# not change. Keys are also paths: no empty, `.` or `..` parts.
_key_of = escaper(r"[^\w.\- /]|^/|/\Z|(?<=/)/|^\.|(?<=/)\.", max_length=_MAX_KEY_LENGTH)


class Keys:
    """This holds one run's keys. It asks the server about the run only if a name needs escaping."""

    def __init__(self, client: Any, run_id: str, warn_once: WarnOnce) -> None:
        stored = cache(lambda: client.get_run(run_id).data)
        names_for = partial(_escaped_names, warn_once)
        self.metrics = names_for("metric", _is_valid_key, lambda key: key in stored().metrics)
        self.parameters = names_for("parameter", _is_valid_key, lambda key: key in stored().params)
        self.artifacts = names_for(
            "artifact", _is_valid_path, lambda key: bool(client.list_artifacts(run_id, key))
        )


def replace_refused(names: EscapedNames, refusal: str) -> bool:
    """Give new keys to the names that the server's error quotes. Return False if none changed.

    A server may be stricter than its client, if it is older or on Windows. A file store has no
    room for a key of over 255 bytes, nor for both `loss` and `loss/aux`.
    """
    if is_refused := refused_files(refusal):
        return names.flatten_refused(is_refused)
    return names.escape_refused(lambda name: json.dumps(name) in refusal or f"'{name}'" in refusal)


def count_stored(sent: Iterable[str], refusal: str) -> int:
    """Count the keys that a refused request did store. A file store writes them one by one."""
    if (is_refused := refused_files(refusal)) is None:
        return 0
    return next((index for index, key in enumerate(sent) if is_refused(key)), 0)


def _escaped_names(
    warn_once: WarnOnce, kind: str, accepts: Callable[[str], bool], has: Callable[[str], bool]
) -> EscapedNames:
    def renamed(name: str, key: str) -> None:
        warn_once(
            ("mlflow names", kind),
            f"in MLflow, the {kind} {name!r:.80} is {key!r}, and others like it are respelled "
            "too: MLflow forbids the name, or this run already has that spelling",
        )

    return EscapedNames(accepts=accepts, escape=_escape, has=has, renamed=renamed)


def _is_valid_key(name: str) -> bool:
    """We ask MLflow, as its rule differs between releases and between platforms."""
    from mlflow.exceptions import MlflowException
    from mlflow.utils.validation import _validate_metric_name

    try:
        _validate_metric_name(name)
    except MlflowException:
        return False
    return len(name) <= _MAX_KEY_LENGTH


def _is_valid_path(name: str) -> bool:
    """Check an artifact's name, which may become a file name or part of a URL."""
    forbidden = set("\\#%?" + '<>:"|*' * (os.name == "nt"))
    parts = name.split("/")
    return (
        name.isprintable()
        and forbidden.isdisjoint(name)
        and not name.startswith("..")
        and not PureWindowsPath(name).is_absolute()
        and all(part not in ("", ".", "..") for part in parts)
        and all(len(part.encode()) <= _MAX_FILE_NAME_BYTES for part in parts)
        and len(name.encode()) <= _MAX_PATH_BYTES
    )


def _escape(name: str) -> str:
    return _key_of(name or "_")
