"""Remembering call plans, so that only the first call of each form is checked in full."""

from operator import is_
from typing import Any

from torch import Tensor

from asynclog.capture import validation
from asynclog.capture.plans import CallPlan, Leaves, make_plan
from asynclog.capture.snapshots import TakeSnapshot, snapshot_function
from asynclog.core.names import WEIGHT_ID, Names
from asynclog.device.ring import Ring

_MAX_CACHED_COLUMNS = 200_000
_COLUMNS_PER_ENTRY = 4  # an entry's own memory, counted in columns

Key = tuple[object, ...]
Prepared = tuple[CallPlan, TakeSnapshot]


class PlanCache:
    """The plans of one logger. Used under the queue's lock."""

    def __init__(self, names: Names, ring: Ring) -> None:
        # The recorder's key has a call's names but not its dtypes, which are slow to collect. So
        # this is a guess, the plan of the last such call, and its snapshot function checks it.
        self.by_call_key: dict[Key, Prepared] = {}
        self._by_form: dict[Key, Prepared] = {}  # by names, dtypes and devices: always right
        self._names = names
        self._ring = ring
        self._cached_columns = 0

    def check_call(
        self, key: Key, given: Leaves, value: Any, name: object, weights: Leaves
    ) -> tuple[Prepared, Leaves, dict[str, object]]:
        """The slow way, for any call: gives its plan, its plain leaves, and its wandb objects.

        `given` are its leaves as the recorder saw them.
        """
        names, values, wandb_objects = validation.flatten(value, name)
        leaves = (*values, *weights)
        prepared = self.prepare(names, leaves, len(weights))
        was_plain = len(given) == len(leaves) and all(map(is_, given, leaves))
        if was_plain and not isinstance(name, list | tuple):
            self._remember(self.by_call_key, key, prepared)
        return prepared, leaves, wandb_objects

    def prepare(self, names: list[str], leaves: Leaves, weight_count: int = 0) -> Prepared:
        kinds = [(x.dtype, x.device) if isinstance(x, Tensor) else type(x) for x in leaves]
        form = weight_count, *names, *kinds
        prepared = self._by_form.get(form)
        if prepared is None:
            plan = make_plan(self._names.ids(names) + [WEIGHT_ID] * weight_count, leaves)
            prepared = plan, snapshot_function(plan, leaves, self._ring)
            self._remember(self._by_form, form, prepared)
        return prepared

    def _remember(self, cache: dict[Key, Prepared], key: Key, prepared: Prepared) -> None:
        plan, _ = prepared
        if key not in cache:
            self._cached_columns += plan.size + _COLUMNS_PER_ENTRY
        if self._cached_columns > _MAX_CACHED_COLUMNS:
            self.by_call_key.clear()
            self._by_form.clear()
            self._cached_columns = 0
        cache[key] = prepared
