"""What a sink is opened with when it is given a saved log, and not a live run."""

from dataclasses import dataclass

from asynclog.core.state import Outcome
from asynclog.sinks.base import SinkContext


@dataclass(frozen=True)
class ReplayContext(SinkContext):
    """Its `outcome` is for a run that the sink starts. One that exists has had its own."""

    saved_outcome: Outcome | None = None  # how the logged run ended, if the user has said so
    file_prefix: str | None = None  # for event files that must sort before those of a later job
