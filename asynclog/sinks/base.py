"""The contract between a logger and a sink."""

import numbers
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Literal, Protocol, TypeVar, get_args, runtime_checkable

import numpy as np

from asynclog.core.batch import Batch, Item
from asynclog.core.exact import Number, as_x_values
from asynclog.core.media import Config, Media, is_notice
from asynclog.core.names import check_name
from asynclog.core.state import Outcome
from asynclog.limits import MAX_NAMES

SECOND_RUN_FIX = (
    "call load_state_dict() or pass resume_step= to continue it, pass distributed=True if these "
    "are ranks of one job, or use another path"
)

Layers = Literal["all", "peaks", "thinned", "none"]  # how much of a watch a sink takes
WarnOnce = Callable[[Hashable, str], None]  # takes a key for the problem, and the message
Only = str | Iterable[str] | None  # a sink's `only`, as users give it
Globs = tuple[str, ...]

AnyItem = TypeVar("AnyItem", bound=Batch | Media)


class Loop:
    """Shows the training loop's state to a sink that the loop also writes to directly.

    Any thread may use it. This base is for a sink that has no logger.
    """

    has_ranks = False  # its values are combined with other ranks', which a flush waits for
    outcome: Outcome | None = None  # set as the logger begins to close

    @property
    def step(self) -> int | None:
        """The current step, once there is one."""
        return None

    @property
    def counts_steps(self) -> bool:
        """Whether the logger counted the current step, as the user gave none."""
        return False

    def catch_up(self, names: Sequence[str] | None = None) -> None:
        """Wait until the sinks have the newest points of these names, or of all names.

        It leaves a window of `every` steps open. Never call it from a sink's own thread.
        """

    def at_next_log(self, action: Callable[[int], None]) -> None:
        """Have the next `log` call `action` with its step, once, on its own thread."""


@dataclass(frozen=True)
class SinkContext:
    """A sink's `open` gets this description of its logger."""

    resume_step: int | None  # old points from this step on are to be replaced
    warn_once: WarnOnce
    drain: Callable[[], bool]  # flushes the logger; never call it from the sink's own methods
    _loop: Loop = field(default_factory=Loop)
    _axis: str | None = field(default=None, kw_only=True)  # the logger's
    _totals: Mapping[str, Number] = field(default_factory=dict, kw_only=True)  # to resume from

    @property
    def outcome(self) -> Outcome | None:
        """How the run ended: "finished", "failed" or "killed". Known by the sink's `close`."""
        return self._loop.outcome

    def _resume_x_value(self, own_axis: str | None) -> int | None:
        """Return `resume_step` as an x value, which with an axis is a counter's total."""
        axis = own_axis or self._axis
        if axis is None or not self.resume_step:
            return self.resume_step
        return int(as_x_values(float(self._totals[axis]))) + 1 if axis in self._totals else None


@dataclass(frozen=True)
class ReplayContext(SinkContext):
    """A sink is opened with this context when it gets a saved log, and not a live run.

    Its `outcome` is only for a run that the sink starts. An existing run already has an outcome.
    """

    saved_outcome: Outcome | None = None  # how the logged run ended, if the user has said so
    file_prefix: str | None = None  # for event files that must sort before those of a later job


@runtime_checkable
class Sink(Protocol):
    """A destination. Only `write` is required. It may also have:

    - `every`: an attribute that overrides the logger's `every` for this sink;
    - `axis`: likewise. With an axis, batches have `totals` and media a `total`;
    - `takes_corrections = False`: it cannot replace a point, so each is held until it is final;
    - `layers`: how much of a watch it takes. "all" by default, "peaks", "thinned" or "none";
    - `open(context)`: called on the user's thread, and on the writing rank only;
    - `restart(context)`: `load_state_dict` has given the logger a new `resume_step`;
    - `write_media(media)`: for histograms, images, text and configs;
    - `flush()` and `close()`;
    - `terminate()`: called after `close` when a signal is about to end the process.

    A logger calls all but `open` from one thread, the sink's own, and they may block. If one
    raises `Rejected`, its data is dropped. An outage, such as a `ConnectionError`, is retried until
    `close` reaches its deadline. After any other error, the data gets a few tries.
    """

    def write(self, batch: Batch) -> Iterator[int] | None:
        """Write all of the batch or none of it.

        A sink that can fail half-way makes this a generator, and yields how many more of
        `batch.rows()` it has written. After a failure it is offered only the others.

        The built-in sinks have written when they return, so a subclass or a wrapper may ignore
        their result, return it, or yield from it.
        """


class BuiltInSink:
    """Declares what the logger may ask of the package's own sinks, beyond what `Sink` has.

    Only `Binding` and the guard use these members. They begin with `_`, so that they cannot clash
    with those of a user's subclass. Any thread may call the methods, which must not block.
    """

    _only_globs: Globs | None = None  # its `only`. None takes every name
    _keeps_steps = False  # it ignores the logger's axis
    _default_layers: Layers = "all"  # unless it has `layers`

    @property
    def _steps_only_rise(self) -> bool:
        """Whether it refuses an item at an earlier step than the last."""
        return False

    def _replay_arguments(self) -> list[str]:
        """Name its destination for `asynclog replay`, if a command can."""
        return []

    def _unconfirmed(self) -> list[Item] | None:
        """Return the items that it has taken but may not have stored. None if it cannot tell."""
        return None

    def _extent(self) -> int:
        """Measure its destination. If that shrinks between tries, an item is written again."""
        return 0


def is_second_run(key: Hashable) -> bool:
    """Whether a warning is about a destination that already holds a run."""
    return isinstance(key, tuple) and key[0] == "second run"


def ignore_warning(key: Hashable, message: str) -> None:
    """A sink uses this as its `warn_once` until it is opened."""


def check_count(count: object, what: str, least: int = 1) -> int:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral):
        raise TypeError(f"{what} must be a whole number, not {count!r}")
    if int(count) < least:
        raise ValueError(f"{what} must be at least {least}, not {count}")
    return int(count)


def check_layers(layers: Layers) -> Layers:
    if layers not in get_args(Layers):
        raise ValueError(f"layers is {layers!r:.60}: use 'all', 'peaks', 'thinned' or 'none'")
    return layers


def check_axis(axis: str | None) -> str | None:
    if not isinstance(axis, str | None):
        raise TypeError(f"axis is the name of a counter, as in 'tokens', and not {axis!r:.60}")
    return None if axis is None else check_name(axis)


def check_every(every: int | None) -> int | None:
    return None if every is None else check_count(every, "every")


def check_only(only: Only) -> Globs | None:
    if only is None:
        return None
    globs = tuple(only) if isinstance(only, Iterable) and not isinstance(only, str) else (only,)
    if not all(isinstance(glob, str) for glob in globs):
        raise TypeError(f"only takes names or globs, as in ['loss', 'val/*'], not {only!r:.80}")
    return globs


def select(item: AnyItem, globs: Globs | None) -> AnyItem | None:
    """Return the part of the item whose names match, or None. Configs and notices pass."""
    if globs is None:
        return item
    if isinstance(item, Media):
        always = isinstance(item.content, Config) or is_notice(item)
        return item if always or matches(item.name, globs) else None
    is_taken = np.bincount(item.ids).astype(bool)  # by id: first, whether the batch has it
    ids = is_taken.nonzero()[0]
    is_taken[ids] = [matches(item.names[id], globs) for id in ids.tolist()]
    return item.take(is_taken.take(item.ids)) if is_taken.any() else None


@lru_cache(maxsize=4 * MAX_NAMES)
def matches(name: str, globs: Globs) -> bool:
    return name in globs or any(fnmatchcase(name, glob) for glob in globs)
