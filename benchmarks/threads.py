"""The CPU time of single threads."""

import math
import threading
import time


def thread_seconds(threads: set[threading.Thread]) -> float:
    if not hasattr(time, "pthread_getcpuclockid"):
        return math.nan
    alive = filter(threading.Thread.is_alive, threads)
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in alive)


def threads_named(prefix: str) -> set[threading.Thread]:
    return {thread for thread in threading.enumerate() if thread.name.startswith(prefix)}
