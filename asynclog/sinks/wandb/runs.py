"""Finding or starting the run to log to, and finishing a started one after its last sink."""

import threading
from collections import Counter
from typing import Any

from asynclog.errors import needs_extra

# wandb.init() gives back the live run if there is one, so a logger that replaces another shares
# the run that the other started, and is still closing.
_lock = threading.RLock()
_sinks: Counter[int] = Counter()  # by the id of the run
_started: set[int] = set()


def acquire(given: Any, init: dict[str, Any]) -> Any:
    with needs_extra("wandb"):
        import wandb
    with _lock:
        run = given or (None if init else wandb.run)
        if run is None:
            live = wandb.run
            run = wandb.init(**init)
            if run is not live:
                _started.add(id(run))
        _sinks[id(run)] += 1
        return run


def release(run: Any) -> None:
    with _lock:
        _sinks[id(run)] -= 1
        if _sinks[id(run)] <= 0:
            del _sinks[id(run)]
            if id(run) in _started:
                _started.remove(id(run))
                run.finish()
