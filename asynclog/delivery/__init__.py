"""Fourth stage: reduce entries to points, and see that each sink gets each of them once."""

from asynclog.delivery.backlog import SinkStats

__all__ = ["SinkStats"]
