"""Running something at each point in turn at which Python may run a signal's handler.

Those are the entry to a function, the return from one in C, and the jump back in a loop.
"""

import dis
import gc
import itertools
import sys

_JUMPS_BACK = {code for name, code in dis.opmap.items() if "JUMP_BACKWARD" in name}
_JUMPS_BACK.discard(dis.opmap["JUMP_BACKWARD_NO_INTERRUPT"])
# Python would only print what these raise: finalizers, and the fake driver's substitutes for C.
_UNRAISABLE = ("__del__", "remove", "_remove", "driver_function")


def ctrl_c():
    raise KeyboardInterrupt


class Point:
    """Has `handler` called at the nth point of `run`'s action, on this thread."""

    def __init__(self, index, handler):
        self.where = None  # until it is reached
        self._left = index
        self._handler = handler

    def run(self, action):
        """Whether the action got to its end."""
        gc.disable()  # or other tests' finalizers would add points, and swallow the interrupt
        try:
            try:
                sys.settrace(self._trace)
                sys.setprofile(self._profile)
                action()
            finally:
                sys.setprofile(None)
                sys.settrace(None)
                gc.enable()
        except KeyboardInterrupt:
            assert self.where
            return False
        return True

    def _profile(self, frame, event, _):
        if event in ("call", "c_return") and frame.f_code is not Point.run.__code__:
            self._count(frame, event)

    def _trace(self, frame, event, _):
        frame.f_trace_opcodes, frame.f_trace_lines = True, False
        if event == "opcode" and frame.f_code.co_code[frame.f_lasti] in _JUMPS_BACK:
            self._count(frame, "jump")
        return self._trace

    def _count(self, frame, event):
        self._left -= 1
        if self._left < 0 and self.where is None and not _cannot_raise(frame):
            self.where = f"{event} in {frame.f_code.co_qualname}, line {frame.f_lineno}"
            self._handler()


def each_point(handler=ctrl_c, stride=1):
    """Gives points until the action that one is run on has none left."""
    for index in itertools.count(0, stride):
        point = Point(index, handler)
        yield point
        if point.where is None:
            assert index, "the action has no points"
            return


def _cannot_raise(frame):
    while frame is not None and frame.f_code.co_name not in _UNRAISABLE:
        frame = frame.f_back
    return frame is not None
