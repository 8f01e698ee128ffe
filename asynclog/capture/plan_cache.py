"""Remembering call plans, so that only the first call of each form is checked in full."""

from operator import is_

from torch import Tensor

from asynclog.capture.flattening import Call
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
        self._by_form: dict[Key, Prepared] = {}  # by names, dtypes, devices and sizes: always right
        self.names = names
        self._ring = ring
        self._cached_columns = 0

    def learn(
        self, key: Key, given: Leaves, call: Call, leaves: Leaves, prepared: Prepared
    ) -> None:
        """Let later calls like this one skip the full check, if that changed nothing.

        `key` and `given` are its key and its leaves as the recorder saw them.
        """
        was_plain = len(given) == len(leaves) and all(map(is_, given, leaves))
        # The short way checks neither a vector's shape nor its strides.
        has_vectors = len(call.names) > len(call.leaves)
        if was_plain and not has_vectors and _is_unambiguous(key):
            self._remember(self.by_call_key, key, prepared)

    def prepare(self, names: list[str], leaves: Leaves, weight_count: int = 0) -> Prepared:
        kinds = [
            (x.dtype, x.device, x.numel()) if isinstance(x, Tensor) else type(x) for x in leaves
        ]
        form = weight_count, *names, *kinds
        prepared = self._by_form.get(form)
        if prepared is None:
            plan = make_plan(self.names.ids(names) + [WEIGHT_ID] * weight_count, leaves)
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


def _is_unambiguous(key: Key) -> bool:
    """Only strings will do as names: 1, 1.0 and True are one key to a dict, and three names."""
    name, mapping_keys = key[0], key[3:]
    return isinstance(name, str | None) and all(isinstance(each, str) for each in mapping_keys)
