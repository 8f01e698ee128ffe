"""This module warns of the names and globs in a logger's options that never matched."""

from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches

from asynclog.core.metrics import Kind, amount_of
from asynclog.core.names import Names
from asynclog.runtime.diagnostics import Diagnostics
from asynclog.sinks.base import Globs, matches


class UnusedOptions:
    """The user's threads add to `shown`, and the worker to `other_names`, until `close`."""

    def __init__(self, names: Names, totals: Iterable[str], diagnostics: Diagnostics) -> None:
        self.shown: dict[str, None] = {}  # all that `track` was given as `only`
        self.other_names: set[str] = set()  # the output names of media
        self._names = names
        self._totals = list(totals)
        self._diagnostics = diagnostics

    def warn(self, only_by_sink: Mapping[str, Globs]) -> None:
        names = self._names
        counters = names.sources(Kind.COUNT)
        amounts = {amount_of(counter).source for counter in counters}
        outputs = zip(names.table, names.metrics, strict=False)  # another thread may be adding one
        scalars = {name for name, metric in outputs if metric.kind != Kind.SIGNAL} - amounts
        if written := {*scalars, *names.summary_names, *self.other_names}:
            self._warn("totals", self._totals, counters, "counter that was counted")
            self._warn("reduce", names.given_patterns, set(names.sources(Kind.LOGGED)) - amounts)
            self._warn("track's only", self.shown, written)
            for label, only in only_by_sink.items():
                self._warn(f"{label}'s only", only, written)

    def _warn(
        self,
        option: str,
        globs: Iterable[str],
        names: Collection[str],
        what: str = "name that was logged",
    ) -> None:
        for glob in globs:
            if glob not in names and not any(matches(name, (glob,)) for name in names):
                message = f"{glob!r} in {option} matches no {what}{_guess(glob, names)}"
                self._diagnostics.warn_once((option, glob), message)


def _guess(glob: str, names: Collection[str]) -> str:
    names = sorted(names)
    near = [name for name in names if name.endswith(f"/{glob}")] or get_close_matches(glob, names)
    return f": did you mean {near[0]!r}?" if near else ""
