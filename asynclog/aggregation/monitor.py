"""The monitor keeps this rank's latest values, and reports each name's first NaN or inf."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Literal

import numpy as np

from asynclog.core.entries import NO_STEP, Entries, as_dict, last_of_each, select, sort_by
from asynclog.core.exact import Number
from asynclog.core.metrics import Rule
from asynclog.core.names import ID_COUNT, Names
from asynclog.errors import NonFiniteError
from asynclog.runtime.diagnostics import Diagnostics

OnNonFinite = Literal["warn", "raise", "ignore"] | Callable[[str, int, float], object]
Case = tuple[str, int, float]  # a name, a step, and the NaN or inf


def check_on_nonfinite(policy: object) -> None:
    if not callable(policy) and policy not in ("warn", "raise", "ignore"):
        raise ValueError(
            f"on_nonfinite is {policy!r}: use 'warn', 'raise', 'ignore' "
            "or a callable(name, step, value)"
        )


class Monitor:
    """The worker owns this. Any thread may copy `latest`, and read `first_error`."""

    def __init__(
        self, names: Names, diagnostics: Diagnostics, policy: OnNonFinite, rank: int | None
    ):
        self.latest: dict[str, Number] = {}
        self.first_error: str | None = None  # with the policy "raise": the first NaN's message
        self._names = names
        self._diagnostics = diagnostics
        self._policy = policy
        self._where = "" if rank is None else f" on rank {rank}"
        self._reported = np.zeros(ID_COUNT, bool)
        self._reported_media: set[str] = set()
        self._newest_step = 0

    def restart(self) -> None:
        """Forget what was reported. Training resumes from a checkpoint from before any NaN."""
        self.first_error = None
        self._reported[:] = False
        self._reported_media.clear()

    def drop_weightless(self, entries: Entries) -> Entries:
        """Leave out the values that have no weight in their mean."""
        weights = entries["weight"]
        if weights.min() > 0 and weights.max() < np.inf:
            return entries
        usable = (weights > 0) & (weights < np.inf)
        usable |= self._names.rules[entries["name"]] != Rule.MEAN
        for bad in entries[~usable & (weights != 0)][:1]:
            self._diagnostics.warn_once(
                "weight",
                f"{self._names.table[bad['name']]!r} was logged with the weight {bad['weight']}"
                f"{self._where}, and is left out: a weight must be finite and not negative",
            )
        return select(entries, usable)

    def note_latest(self, entries: Entries) -> None:
        """Update `latest`. Counters are skipped: `latest` has their total, not their last count."""
        last = last_of_each(select(entries, entries["step"] != NO_STEP))
        self.latest.update(as_dict(select(last, ~self._names.is_count[last["name"]]), self._names))

    def check_finite(self, entries: Entries) -> None:
        finite = np.isfinite(entries["value"])
        if self._policy != "ignore" and not finite.all():
            bad = entries.copy()
            has_no_step = bad["step"] == NO_STEP  # reported at the step that training had reached
            reached = np.maximum.accumulate(np.maximum(bad["step"], self._newest_step))
            bad["step"][has_no_step] = reached[has_no_step]
            bad = bad[~finite & ~self._reported[bad["name"]]]
            self._reported[bad["name"]] = True
            firsts = sort_by(bad[np.unique(bad["name"], return_index=True)[1]], "order")
            cases = firsts[["name", "step", "value"]].tolist()
            self._report([(self._names.table[name], *rest) for name, *rest in cases], "is")
        self._newest_step = int(entries["step"].max(initial=self._newest_step))

    def check_all_ranks(self, points: Entries) -> None:
        """Another rank's NaN spoils this rank's weights too, before its own loss shows it."""
        if self._policy == "raise" and self.first_error is None:
            bad = points[["name", "step", "value"]][~np.isfinite(points["value"])]
            for id, step, value in bad[:1].tolist():
                self.first_error = (
                    f"{self._names.table[id]!r} is {value} at step {step} on another rank"
                )

    def check_media(self, cases: Iterable[Case]) -> None:
        """Report histograms and images whose tensors had a NaN or inf, once for each name."""
        found = []
        for case in cases if self._policy != "ignore" else ():
            if case[0] not in self._reported_media:
                self._reported_media.add(case[0])
                found.append(case)
        self._report(found, "contains")

    def report_origin(self, case: Case, what: str, why: str) -> None:
        """Report where a watch found that the model's first NaN or inf began."""
        if callable(self._policy):
            self._diagnostics.call_later(partial(self._policy, *case))
        elif self._policy != "ignore":
            self._warn_or_raise(f"{what}{self._where}{why}")

    def _report(self, found: list[Case], verb: str) -> None:
        if callable(self._policy):
            for case in found:
                self._diagnostics.call_later(partial(self._policy, *case))
        elif found:
            cases = [f"{name!r} {verb} {value} at step {step}" for name, step, value in found]
            more = f" and {len(cases) - 10} more" if len(cases) > 10 else ""
            self._warn_or_raise(f"{', '.join(cases[:10])}{more}{self._where}")

    def _warn_or_raise(self, message: str) -> None:
        if self._policy == "raise":
            self.first_error = self.first_error or message
            self._diagnostics.raise_later(NonFiniteError(message))
        else:
            self._diagnostics.warn(message)
