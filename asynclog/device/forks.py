"""These fork hooks keep a child process from freeing the device objects that it inherits.

A child aborts if it frees a CUDA event, or a tensor that was given to `record_stream`. Such objects
may be garbage already, so all objects from before the fork are hidden from the child's garbage
collector.
"""

import ctypes
import gc
import os
import sys
from threading import get_ident

import torch

_forking: dict[int, bool] = {}  # by thread: whether the collector was on before the fork


def _is_device_in_use() -> bool:
    return torch.cuda.is_initialized() or torch.xpu.is_initialized()


def _pause_collector() -> None:
    """Other libraries' hooks run in the child before ours, and could set off a collection."""
    if _is_device_in_use():
        _forking[get_ident()] = gc.isenabled() or True in _forking.values()
        gc.disable()


def _resume_collector() -> None:
    if _forking.pop(get_ident(), False) and not _forking:
        gc.enable()


def _freeze_inherited_objects() -> None:
    if _forking:
        # A child that exits normally clears our modules, and with them their pools of events.
        ours = [module for name, module in sys.modules.items() if name.startswith("asynclog.")]
        ctypes.pythonapi.Py_IncRef(ctypes.py_object([vars(module).copy() for module in ours]))
        gc.freeze()
        if True in _forking.values():
            gc.enable()
        _forking.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_pause_collector,
        after_in_parent=_resume_collector,
        after_in_child=_freeze_inherited_objects,
    )
