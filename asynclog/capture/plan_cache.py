"""The plan cache lets a call skip the full check if an earlier call had the same signature.

A call's signature is `(name, whether the weight is a number)`. For a mapping, `OPEN` and its keys
follow. The keys of an inner mapping stand between `OPEN` and `CLOSE`:

    call                            signature                                         leaves
    log({"a": {"b": x}, "c": y})    (None, True, OPEN, "a", OPEN, "b", CLOSE, "c")    (x, y)

The extension builds the same signatures, in `c/signature.c`.
"""

from collections.abc import Mapping
from operator import is_
from typing import Any

from torch import Tensor

from asynclog.capture import extension
from asynclog.capture.flattening import flatten
from asynclog.capture.plans import CLOSE, OPEN, CallPlan, Leaves, make_plan
from asynclog.capture.snapshots import TakeSnapshot, snapshot_function
from asynclog.core.names import WEIGHT_ID, Names
from asynclog.device.ring import Ring
from asynclog.limits import MAX_NESTING, MAX_VALUES_PER_CALL

_MAX_CACHED_COLUMNS = 200_000
_COLUMNS_PER_ENTRY = 4  # an entry's own memory, counted in columns

Prepared = tuple[CallPlan, TakeSnapshot, object]  # the last is the plan in the extension's form


Signature = tuple[object, ...]

USUAL_LEAVES = (Tensor, float, int)


class PlanCache:
    """Holds the plans of one logger. The caller holds the queue's lock."""

    def __init__(self, names: Names, ring: Ring) -> None:
        # A signature has a call's names but not its dtypes, which are slow to collect. So the plan
        # found here is a guess, from the last such call, and its snapshot function checks it.
        self.by_signature: dict[Signature | None, Prepared] = {}
        self._by_types: dict[Signature, Prepared] = {}  # exact: also by dtype, device and shape
        self.names = names
        self.ring = ring
        self.uses_extension = extension.is_in_use()
        self._cached_columns = 0

    def learn(
        self, key: Signature | None, given: Leaves, leaves: Leaves, prepared: Prepared
    ) -> None:
        """Let later calls like this one skip the full check, if the check changed no leaf.

        `key` is the call's signature. `given` are its leaves before the check, and `leaves` after.
        """
        was_plain = len(given) == len(leaves) and all(map(is_, given, leaves))
        if key is not None and was_plain and is_unambiguous(key):
            self._remember(self.by_signature, key, prepared)

    def prepare(self, names: list[str], leaves: Leaves, weight_count: int = 0) -> Prepared:
        kinds = [(x.dtype, x.device, x.shape) if isinstance(x, Tensor) else type(x) for x in leaves]
        types = weight_count, *names, *kinds
        prepared = self._by_types.get(types)
        if prepared is None:
            plan = make_plan(self.names.ids(names) + [WEIGHT_ID] * weight_count, leaves)
            take_snapshot = snapshot_function(plan, leaves, self.ring)
            compiled = self.uses_extension and extension.compile_plan(plan, leaves, self.ring)
            prepared = plan, take_snapshot, compiled
            self._remember(self._by_types, types, prepared)
        return prepared

    def _remember(self, cache: dict[Any, Prepared], key: Signature, prepared: Prepared) -> None:
        plan, *_ = prepared
        if key not in cache:
            self._cached_columns += plan.size + _COLUMNS_PER_ENTRY
        if self._cached_columns > _MAX_CACHED_COLUMNS:
            self.by_signature.clear()
            self._by_types.clear()
            self._cached_columns = 0
        cache[key] = prepared


def signature_of(value: Any, name: Any, weights: Leaves) -> tuple[Signature | None, Leaves]:
    """Return a call's signature and its leaves, unchecked. A faulty call may have no signature."""
    key: list[object] = [tuple(name) if type(name) is list else name, not weights]
    leaves: list[Any] = []
    try:
        if not _is_mapping(value):
            leaves.append(value)
        elif not _add_mapping(value, key, leaves, 0):
            return None, ()
    except Exception:
        flatten(value, name)  # if a mapping is at fault, this raises a clearer error
        raise
    try:
        hash(signature := tuple(key))
    except TypeError:
        return None, ()
    return signature, (*leaves, *weights)


def is_unambiguous(key: Signature) -> bool:
    """All names must be strings: 1, 1.0 and True are one key to a dict, but three names."""
    name, _, *inside = key
    names = name if type(name) is tuple else () if name is None else (name,)
    return all(isinstance(each, str) or each is OPEN or each is CLOSE for each in (*names, *inside))


def _add_mapping(mapping: Any, key: list[object], leaves: list[Any], depth: int) -> bool:
    """Return False if the mapping is too deep or too large, as when it contains itself."""
    if depth == MAX_NESTING or len(key) > MAX_VALUES_PER_CALL:
        return False
    key.append(OPEN)
    for name, value in mapping.items():
        key.append(name)
        if _is_mapping(value):
            if not _add_mapping(value, key, leaves, depth + 1):
                return False
            key.append(CLOSE)
        else:
            leaves.append(value)
    return True


def _is_mapping(value: object) -> bool:
    return type(value) not in USUAL_LEAVES and isinstance(value, (dict, Mapping))
