"""Log PyTorch training metrics at every step without waiting for the GPU."""

from importlib import import_module
from typing import TYPE_CHECKING

from asynclog._moved import register_old_modules
from asynclog.errors import AsyncLogError, AsyncLogWarning, NonFiniteError

if TYPE_CHECKING:
    from asynclog.copies import Pending, to_device, to_host
    from asynclog.delivery.replay import replay
    from asynclog.epoch import Epoch
    from asynclog.graphs import Captured
    from asynclog.logger import AsyncLogger
    from asynclog.sinks.reading import read_config, read_jsonl, read_table
    from asynclog.summary_writer import SummaryWriter
    from asynclog.syncs import find_syncs
    from asynclog.watch.handle import Watch

__version__ = "0.2.0"

__all__ = [
    "AsyncLogError",
    "AsyncLogWarning",
    "AsyncLogger",
    "Captured",
    "Epoch",
    "NonFiniteError",
    "Pending",
    "SummaryWriter",
    "Watch",
    "find_syncs",
    "read_config",
    "read_jsonl",
    "read_table",
    "replay",
    "to_device",
    "to_host",
]

register_old_modules()

# Imported on first use, so that reading a log file and wandb's helper process do without torch.
_HOMES = {
    "AsyncLogger": "logger",
    "Captured": "graphs",
    "Epoch": "epoch",
    "Pending": "copies",
    "SummaryWriter": "summary_writer",
    "Watch": "watch.handle",
    "find_syncs": "syncs",
    "read_config": "sinks.reading",
    "read_jsonl": "sinks.reading",
    "read_table": "sinks.reading",
    "replay": "delivery.replay",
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
