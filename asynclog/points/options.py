"""This module reads from a sink which items it takes, and in what form."""

from collections.abc import Sequence
from typing import NamedTuple, get_args

from asynclog.core.batch import Batch, Item
from asynclog.sinks.base import Layers
from asynclog.sinks.selection import Globs, globs_of, select


class SinkOptions(NamedTuple):
    every: int
    axis: str | None
    only: Globs | None
    layers: str  # one of `Layers`
    takes_corrections: bool
    takes_media: bool
    keeps_steps: bool  # it ignores the axis
    steps_only_rise: bool  # it refuses an item at an earlier step than the last

    def select(self, items: list[Item]) -> list[Item]:
        """Return the parts of the items that the sink takes."""
        if not self.takes_media:
            items = [item for item in items if isinstance(item, Batch)]
        return [part for item in items if (part := select(item, self.only)) is not None]


def read_options(sinks: Sequence[object], every: int, axis: str | None) -> SinkOptions:
    """`sinks` has a target, and then the sinks beneath it. `every` and `axis` are the logger's."""
    target = sinks[0]
    # The sinks beneath a wrapper get the same items, and so share the first axis among them.
    axes = (getattr(sink, "axis", None) for sink in sinks)
    return SinkOptions(
        every=getattr(target, "every", None) or every,
        axis=next((each for each in axes if isinstance(each, str)), None) or axis,
        only=globs_of(target),
        layers=_layers_of(target) or _common_layers(sinks[1:]),
        takes_corrections=all(getattr(sink, "takes_corrections", True) for sink in sinks),
        takes_media=hasattr(target, "write_media"),
        keeps_steps=getattr(type(target), "_keeps_steps", False),
        steps_only_rise=any(getattr(sink, "_steps_only_rise", False) for sink in sinks),
    )


def _layers_of(sink: object) -> str | None:
    """A user's sink may mean something else by `layers`, so other values are ignored."""
    layers = getattr(sink, "layers", None)
    return layers if isinstance(layers, str) and layers in get_args(Layers) else None


def _common_layers(sinks: Sequence[object]) -> str:
    """A wrapper without `layers` gets the least that serves all of its sinks."""
    wanted = {_layers_of(sink) or "all" for sink in sinks}
    return "thinned" if "thinned" in wanted else "none" if wanted == {"none"} else "all"
