"""Fourth stage: reduce entries to points, and carry those to each sink, with retries."""

from asynclog.delivery.outbox import SinkStats

__all__ = ["SinkStats"]
