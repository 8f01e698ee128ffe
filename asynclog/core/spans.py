"""A span is the part of a run that one summary covers: the inside of a `with logger.epoch()`."""

from dataclasses import dataclass, field

from asynclog.core.entries import NO_ENTRIES, Entries

NO_SPAN = 0  # the span id of a value logged outside every epoch


@dataclass(eq=False)
class Span:
    """This accumulates one epoch. The worker replaces `entries`; any thread may read them."""

    id: int
    name: str
    entries: Entries = field(default_factory=lambda: NO_ENTRIES)
    incomplete: bool = False  # values that belong in it may have been lost


@dataclass(frozen=True)
class Summary:
    """A summary holds a span's values, reduced over all ranks and ready to be written."""

    epoch_name: str
    step: int
    time: float
    entries: Entries
    corrects: bool = False  # it replaces an earlier summary that lacked some ranks
