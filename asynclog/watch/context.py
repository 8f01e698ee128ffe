"""The context holds what the parts of one watch need from their logger."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from asynclog.capture.recorder import Recorder
from asynclog.core.names import Names
from asynclog.core.state import State
from asynclog.errors import AsyncLogError
from asynclog.runtime.diagnostics import Diagnostics
from asynclog.watch.kernel import Tensors
from asynclog.watch.pieces import to_piece
from asynclog.watch.sums import LayerNumbers, Sums

# This sends what a graph has measured. It takes the replay's number, and its step if that is known.
Replay = Callable[[int, int | None], None]


class Graph:
    """This represents the CUDA graph that is being captured under `logger.capture()`."""

    parts: list[Replay] | None = None  # None outside that block

    def check(self) -> list[Replay]:
        if self.parts is None:
            raise AsyncLogError(
                "cannot watch during this CUDA graph capture, as a replay would send nothing: put "
                "it inside `with logger.capture() as captured`, and call captured.log() after each"
            )
        return self.parts


@dataclass(frozen=True)
class Context:
    recorder: Recorder
    names: Names
    diagnostics: Diagnostics
    has_ranks: bool
    allows_kernel: bool
    graph: Graph
    scope: str = ""  # a part of the watch's names, if the logger has several watches
    logger: object = None  # this reference keeps the logger from closing

    @property
    def is_open(self) -> bool:
        return self.recorder.queue.state is State.OPEN

    @property
    def shared_step(self) -> int | None:
        """This is the loop's step, or None if the ranks could see it change at different times."""
        steps = self.recorder.steps
        return steps.fixed if self.has_ranks or steps.fixed is not None else steps.current

    def warn_once(self, key: object, message: str) -> None:
        self.diagnostics.warn_once(("watch", self.scope, key), message)

    def measure(
        self, sums: Sums, layers: LayerNumbers, tensors: Tensors, layer_names: Sequence[str]
    ) -> None:
        """Add each tensor that exists. An unreadable one must not end the training."""
        pieces = []
        for at in sums.add_usual(layers, tensors):
            try:
                if (piece := to_piece(tensors[at], layers[at])) is not None:
                    pieces.append(piece)
            except (TypeError, ValueError) as error:
                what = sums.source.replace("grad", "gradient")
                self.warn_once(
                    ("unreadable", what),
                    f"watch leaves out the {what} of {layer_names[layers[at]]!r}, and any like it, "
                    f"so {'grad_norm/total and ' * (what == 'gradient')}the search for NaN must do "
                    f"without them: {str(error).partition(':')[0]}",
                )
        if pieces:
            sums.add(pieces)
