"""The words for what `flush` and `close` could not deliver."""

from asynclog.delivery.sink_worker import SinkWorker
from asynclog.sinks.urls import without_passwords


def unwritten(sink: SinkWorker) -> str:
    stats = sink.stats(incomplete=0)
    if advice := sink.binding.upload_advice:
        return f"{sink.label} is still uploading: {advice}"
    error = f" (last error: {stats['last_error']!r})" if stats["last_error"] else ""
    return f"{sink.label} has {stats['pending']:,} values unwritten{without_passwords(error)}"


def lacking(sink: SinkWorker) -> str:
    """Once it has stopped."""
    counts = sink.backlog.counts
    dropped = f"{counts.dropped:,} of which" if counts.saved else "which"
    ending = f", {dropped} were dropped" if counts.dropped else ""
    return f"{sink.label} lacks {counts.dropped + counts.saved:,} values{ending}"


def with_advice(fact: str, sink: SinkWorker) -> str:
    advice = sink.rescue.advice()
    return f"{fact}. {advice}\n" if advice else fact


def ahead_of_sinks(calls: int, has_ranks: bool) -> str:
    if calls or not has_ranks:
        return f"{calls:,} calls wait for the device"
    return "values wait for other ranks"


def stuck_call(calls: int) -> str:
    fact = (
        "a call on another thread has not returned, so the last values of timers, counters and "
        "watches may be missing"
    )
    return f"{ahead_of_sinks(calls, has_ranks=False)}; {fact}" if calls else fact


def deadline(what: str, ahead: str | None, late: dict[SinkWorker, str]) -> str:
    facts = [ahead, *(with_advice(fact, sink) for sink, fact in late.items())]
    listed = "; ".join(filter(None, facts)).replace("\n; ", "\n")  # a command ends its line
    return f"{what} reached its deadline: {listed.rstrip() or 'a sink was slow'}"
