"""This module snapshots wandb objects, since `run.log` gets them later, on the sink's thread.

They cannot simply be deep-copied. An image or a video is a file, which wandb moves into the run
when it is first logged, so a second copy would find it gone. Such an object is shared, and only
what the user can still change is copied: tables, charts, histograms, lists and the user's files.
"""

import copy
import dataclasses
import os
import shutil
import sys
import uuid
from typing import Any

import numpy as np
import torch

from asynclog.core.media import is_wandb_object

_IMMUTABLE = {bool, int, float, str, type(None)}
_OBJECT_BYTES, _CELL_BYTES = 2**16, 64  # guesses: most objects keep their data in files


def snapshot(value: Any) -> Any:
    """Return an object that keeps the current state of `value`, to give to `run.log` later."""
    if getattr(value, "log_mode", None) == "INCREMENTAL":
        return vars(value).setdefault("_asynclog_increments", _Increments()).snapshot(value)
    return _copy(value, {})


def size(value: Any) -> int:
    """Estimate the object's size in bytes."""
    table = getattr(value, "table", value)  # a chart has one
    is_table = isinstance(table, sys.modules["wandb"].Table)
    return _OBJECT_BYTES + (_CELL_BYTES * len(table.data) * len(table.columns) if is_table else 0)


def _copy(value: Any, copies: dict[int, Any]) -> Any:
    """`copies` has the objects met so far, by id: linked tables refer to each other."""
    if type(value) in _IMMUTABLE:
        return value
    if isinstance(value, list) or type(value) is tuple:
        return [_copy(item, copies) for item in value]
    if isinstance(value, dict):
        return {key: _copy(item, copies) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if not is_wandb_object(value):
        return value
    if not _can_change(value):
        _keep_file(value)
        return value
    if id(value) not in copies:
        copies[id(value)] = copy.copy(value)
        vars(copies[id(value)]).update(_copy(vars(value), copies))
    return copies[id(value)]


def _can_change(value: object) -> bool:
    wandb = sys.modules["wandb"]
    is_chart, is_column_type = dataclasses.is_dataclass(value), hasattr(value, "assign_type")
    holds_data = isinstance(value, wandb.Table | wandb.JoinedTable | wandb.Histogram)
    return is_chart or is_column_type or holds_data


def _keep_file(media: Any) -> None:
    """Give the object its own copy of its file, as `run.log` does.

    Scripts often reuse one path, as in `wandb.Video("out.mp4")`.
    """
    # `_is_tmp` is read first: the sink's thread may be logging this object, and sets `_run` first.
    is_user_file = getattr(media, "_is_tmp", None) is False and media._run is None
    if is_user_file and media._artifact_source is None and os.path.isfile(media._path):
        from wandb.sdk.data_types._private import MEDIA_TMP

        name = f"{uuid.uuid4().hex}-{os.path.basename(media._path)}"
        media._path = shutil.copyfile(media._path, os.path.join(MEDIA_TMP.name, name))
        media._is_tmp = True


class _Increments:
    """This makes the snapshots of a table that uploads only its new rows.

    Such a table records what it has uploaded. So each snapshot must inherit that record from the
    previous snapshot, and can do so only when it is about to be logged.
    """

    def __init__(self) -> None:
        self._rows: list[Any] = []  # the user's thread owns this
        self._last_logged: Any = None  # the sink's thread owns this

    def snapshot(self, table: Any) -> Any:
        self._rows += _copy(table.data[len(self._rows) :], {})
        copied = copy.copy(table)
        copied.data = []
        copied = _copy(copied, {})
        copied.data = self._rows.copy()
        copied.is_bound = lambda: self._inherit_upload_state(
            copied
        )  # the first thing that `run.log` asks
        return copied

    def _inherit_upload_state(self, copied: Any) -> bool:
        del copied.is_bound
        if (last := self._last_logged) is not None:
            new_rows = copied.data[len(last.data) :]
            vars(copied).update(vars(last), data=last.data.copy())
            for row in new_rows:
                copied.add_data(*row)
        self._last_logged = copied
        return copied.is_bound()
