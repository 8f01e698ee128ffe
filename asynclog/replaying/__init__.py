"""Sending a saved JSON Lines log to any sink."""

from asynclog.replaying.session import replay

__all__ = ["replay"]
