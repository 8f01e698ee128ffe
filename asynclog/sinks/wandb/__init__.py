"""The wandb sink."""

from asynclog.sinks.wandb.sink import Wandb

__all__ = ["Wandb"]
