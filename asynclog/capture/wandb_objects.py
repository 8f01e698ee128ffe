"""Snapshots of wandb's own objects, which `run.log` gets only later, on the sink's thread.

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

_ATOMS = {bool, int, float, str, type(None)}
_OBJECT_BYTES, _CELL_BYTES = 2**16, 64  # guesses: most objects keep their data in files


def snapshot(value: Any) -> Any:
    """What to give `run.log` later, in place of `value` now."""
    if getattr(value, "log_mode", None) == "INCREMENTAL":
        return vars(value).setdefault("_asynclog_increments", _Increments()).snapshot(value)
    return _copy(value, {})


def size(value: Any) -> int:
    """Roughly, in bytes."""
    table = getattr(value, "table", value)  # a chart has one
    is_table = isinstance(table, sys.modules["wandb"].Table)
    return _OBJECT_BYTES + (_CELL_BYTES * len(table.data) * len(table.columns) if is_table else 0)


def _copy(value: Any, copies: dict[int, Any]) -> Any:
    """`copies` has the objects met so far, by id: linked tables refer to each other."""
    if type(value) in _ATOMS:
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
    """Scripts reuse one path, as in `wandb.Video("out.mp4")`. Give the object a file of its own,
    as `run.log` does."""
    # `_is_tmp` is read first: the sink's thread may be logging this object, and sets `_run` first.
    is_users = getattr(media, "_is_tmp", None) is False and media._run is None
    if is_users and media._artifact_source is None and os.path.isfile(media._path):
        from wandb.sdk.data_types._private import MEDIA_TMP

        name = f"{uuid.uuid4().hex}-{os.path.basename(media._path)}"
        media._path = shutil.copyfile(media._path, os.path.join(MEDIA_TMP.name, name))
        media._is_tmp = True


class _Increments:
    """The snapshots of a table that uploads only its new rows.

    Such a table notes what it has uploaded. So each snapshot must take over those notes from the
    one before, and can do so only when its own turn has come.
    """

    def __init__(self) -> None:
        self._rows: list[Any] = []  # the user's thread owns this
        self._last_logged: Any = None  # and the sink's thread this

    def snapshot(self, table: Any) -> Any:
        self._rows += _copy(table.data[len(self._rows) :], {})
        taken = copy.copy(table)
        taken.data = []
        taken = _copy(taken, {})
        taken.data = self._rows.copy()
        taken.is_bound = lambda: self._take_over(taken)  # the first thing that `run.log` asks
        return taken

    def _take_over(self, taken: Any) -> bool:
        del taken.is_bound
        if (last := self._last_logged) is not None:
            new_rows = taken.data[len(last.data) :]
            vars(taken).update(vars(last), data=last.data.copy())
            for row in new_rows:
                taken.add_data(*row)
        self._last_logged = taken
        return taken.is_bound()
