"""Destinations, and what a sink of your own needs to know. Nothing here imports torch."""

from asynclog.core.batch import Batch, Row
from asynclog.core.media import Config, Histogram, Image, Media, Text
from asynclog.errors import Rejected
from asynclog.sinks.base import Sink, SinkContext
from asynclog.sinks.console import Console
from asynclog.sinks.jsonl import Jsonl
from asynclog.sinks.memory import Memory
from asynclog.sinks.mlflow import MLflow
from asynclog.sinks.tensorboard import TensorBoard
from asynclog.sinks.tracker import Tracker
from asynclog.sinks.wandb import Wandb

__all__ = [
    "Batch",
    "Config",
    "Console",
    "Histogram",
    "Image",
    "Jsonl",
    "MLflow",
    "Media",
    "Memory",
    "Rejected",
    "Row",
    "Sink",
    "SinkContext",
    "TensorBoard",
    "Text",
    "Tracker",
    "Wandb",
]

for _name in __all__:
    globals()[_name].__module__ = __name__  # pickles hold public names only
