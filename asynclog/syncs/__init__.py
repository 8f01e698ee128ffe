"""The sync finder tells which lines of a program make it wait for the GPU."""

from asynclog.syncs.finder import find_syncs

__all__ = ["find_syncs"]
