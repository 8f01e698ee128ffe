"""wandb names a media file after its key, and not every key can be a file's name."""

import hashlib
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from asynclog.sinks.foreign import rejecting_bad_file_names
from asynclog.sinks.wandb import hooks

_PART_BYTES = 200  # of 255: wandb adds the step, a hash and an extension
_KEY_BYTES = 500  # some systems limit a whole path to 1,024
_FORBIDDEN = re.compile(r'[\x00-\x1f\\:*?"<>|]' if os.name == "nt" else r"\x00")


@contextmanager
def safe_file_names() -> Iterator[None]:
    """Around a `run.log` of media. The row keeps its key, and only the file is named otherwise."""
    thread = threading.get_ident()

    def name_file(go_on: Callable[..., object], key: object, *rest: object) -> object:
        return go_on(_stem_for(str(key)) if threading.get_ident() == thread else key, *rest)

    undo = hooks.intercept_file_names(name_file)
    try:
        with rejecting_bad_file_names():  # a file system may be stricter than we are
            yield
    finally:
        undo()


def _stem_for(key: str) -> str:
    encoded = key.encode()
    parts = encoded.split(b"/")  # each becomes a directory, which must lie within the run's
    is_path = all(part not in (b"", b".", b"..") and len(part) <= _PART_BYTES for part in parts)
    if is_path and len(encoded) <= _KEY_BYTES and not _FORBIDDEN.search(key):
        return key
    start = re.sub(r"\W", "_", key[:40])
    return f"{start}-{hashlib.sha256(encoded).hexdigest()[:16]}"
