"""This module applies a sink's `only` option, which selects the names that the sink takes."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import TypeVar

import numpy as np

from asynclog.core.batch import Batch
from asynclog.core.media import Config, Media
from asynclog.limits import MAX_NAMES

Only = str | Iterable[str] | None  # as users give it
Globs = tuple[str, ...]

Item = TypeVar("Item", bound=Batch | Media)


def check_only(only: Only) -> Globs | None:
    if only is None:
        return None
    globs = tuple(only) if isinstance(only, Iterable) and not isinstance(only, str) else (only,)
    if not all(isinstance(glob, str) for glob in globs):
        raise TypeError(f"only takes names or globs, as in ['loss', 'val/*'], not {only!r:.80}")
    return globs


def select(item: Item, globs: Globs | None) -> Item | None:
    """Return the part of the item whose names match, or None. A config always passes."""
    if globs is None:
        return item
    if isinstance(item, Media):
        return item if isinstance(item.content, Config) or matches(item.name, globs) else None
    taken = [id for id in np.unique(item.ids).tolist() if matches(item.names[id], globs)]
    return item.take(np.isin(item.ids, taken)) if taken else None


@lru_cache(maxsize=4 * MAX_NAMES)
def matches(name: str, globs: Globs) -> bool:
    return name in globs or any(fnmatchcase(name, glob) for glob in globs)
