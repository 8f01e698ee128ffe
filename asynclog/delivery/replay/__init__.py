"""Sending a saved JSON Lines log to any sink."""

from asynclog.delivery.replay.session import replay

__all__ = ["replay"]
