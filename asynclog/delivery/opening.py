"""Opening a logger's sinks, and giving each its backlog and its thread."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from asynclog.delivery.backlog import Backlog
from asynclog.delivery.sink_worker import SinkWorker
from asynclog.runtime.diagnostics import Diagnostics
from asynclog.sinks.base import Sink, SinkContext
from asynclog.sinks.calls import run_to_end


@contextmanager
def opening(sinks: Sequence[Sink], context: SinkContext) -> Iterator[None]:
    """Open the sinks. If one of them fails, or the block does, close those that are open."""
    with ExitStack() as opened:
        for sink in sinks:
            run_to_end(getattr(sink, "open", lambda _: None)(context))
            opened.callback(getattr(sink, "close", lambda: None))
        yield
        opened.pop_all()


def start_workers(
    sinks: Sequence[Sink], context: SinkContext, backlog_bytes: int, diagnostics: Diagnostics
) -> list[SinkWorker]:
    """Each is labelled with its sink's class, and a number if that repeats."""
    seen: Counter[str] = Counter()
    workers = []
    for sink in sinks:
        kind = type(sink).__name__
        seen[kind] += 1
        label = kind if seen[kind] == 1 else f"{kind}-{seen[kind]}"
        backlog = Backlog(backlog_bytes, drops_oldest=not diagnostics.strict)
        workers.append(SinkWorker(label, sink, context, backlog, diagnostics))
    return workers
