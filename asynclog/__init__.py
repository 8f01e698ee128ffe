"""Log PyTorch training metrics at every step without waiting for the GPU."""

from importlib import import_module
from typing import TYPE_CHECKING

from asynclog._migration import add_old_modules
from asynclog.errors import AsyncLogError, AsyncLogWarning, NonFiniteError

if TYPE_CHECKING:
    from asynclog.copies import Pending, to_device, to_host
    from asynclog.epoch import Epoch
    from asynclog.graphs import Captured
    from asynclog.logger import AsyncLogger, restore_logger
    from asynclog.replaying import replay
    from asynclog.replaying.session import ReplayReport
    from asynclog.sinks.reading import read_config, read_jsonl, read_table
    from asynclog.sinks.runs import read_runs
    from asynclog.summary_writer import SummaryWriter
    from asynclog.syncs import find_syncs
    from asynclog.syncs.report import SyncReport, Wait
    from asynclog.watch.handle import Watch
    from asynclog.watch.observer import Spike

__version__ = "0.3.0"

__all__ = [
    "AsyncLogError",
    "AsyncLogWarning",
    "AsyncLogger",
    "Captured",
    "Epoch",
    "NonFiniteError",
    "Pending",
    "ReplayReport",
    "Spike",
    "SummaryWriter",
    "SyncReport",
    "Wait",
    "Watch",
    "find_syncs",
    "read_config",
    "read_jsonl",
    "read_runs",
    "read_table",
    "replay",
    "restore_logger",
    "to_device",
    "to_host",
]

add_old_modules()

for _error in (AsyncLogError, AsyncLogWarning, NonFiniteError):
    _error.__module__ = __name__  # pickles hold public names only

# Imported on first use, so that reading a log file and wandb's helper process do without torch.
_HOMES = {
    "AsyncLogger": "logger",
    "Captured": "graphs",
    "Epoch": "epoch",
    "Pending": "copies",
    "ReplayReport": "replaying.session",
    "Spike": "watch.observer",
    "SummaryWriter": "summary_writer",
    "SyncReport": "syncs.report",
    "Wait": "syncs.report",
    "Watch": "watch.handle",
    "find_syncs": "syncs",
    "read_config": "sinks.reading",
    "read_jsonl": "sinks.reading",
    "read_runs": "sinks.runs",
    "read_table": "sinks.reading",
    "replay": "replaying",
    "restore_logger": "logger",
    "to_device": "copies",
    "to_host": "copies",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "sinks":
            return import_module("asynclog.sinks")
        if name not in _HOMES:
            raise AttributeError(f"module 'asynclog' has no attribute {name!r}")
        return getattr(import_module(f"asynclog.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__", "sinks"]
