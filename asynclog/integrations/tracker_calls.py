"""Reading the values out of a call that was meant for a tracker, so that they can be saved."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from asynclog.capture.flattening import flatten
from asynclog.capture.validation import check_step
from asynclog.core.batch import Item
from asynclog.sinks.jsonl_rows import Decoder


class CallReader:
    """Of calls like `log(values, step)`, in order. One without a step follows the one before."""

    def __init__(self, last_step: int) -> None:
        self._decoder = Decoder([])
        self._step = last_step

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any], when: float) -> list[Item] | None:
        """None for a call of any other form."""
        if not args and not kwargs:  # such as `save()`, which holds nothing to lose
            return []
        values = next((x for x in (*args, *kwargs.values()) if isinstance(x, Mapping)), None)
        with suppress(TypeError, ValueError):
            call = flatten(values, None)
            self._step = step_of(args, kwargs, self._step)
            leaves = (x.reshape(-1).tolist() if hasattr(x, "reshape") else [x] for x in call.leaves)
            numbers = dict(zip(call.names, (x for leaf in leaves for x in leaf), strict=True))
            texts = {name: text for name, text in call.media.items() if isinstance(text, str)}
            row = {"step": self._step, "time": when, "values": numbers, "text": texts}
            return list(self._decoder.to_items([row]))
        return None


def step_of(args: tuple[Any, ...], kwargs: dict[str, Any], last_step: int) -> int:
    """Raises TypeError or ValueError if the call has something else in the place of a step."""
    step = kwargs.get("step", args[1] if len(args) > 1 else None)
    if isinstance(step, float) and step.is_integer():  # Lightning's, from a metric named "step"
        step = int(step)
    return last_step + bool(args or kwargs) if step is None else check_step(step, "step")
