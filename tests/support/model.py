"""The rules in plain Python, over `(value, weight, rank)` in the order of the calls."""

from hypothesis import strategies as st


def _mean(calls):
    if len(calls) == 1:
        return calls[0][0]
    return sum(value * weight for value, weight, _ in calls) / sum(w for _, w, _ in calls)


RULES = {
    "mean": _mean,
    "sum": lambda calls: sum(value for value, _, _ in calls),
    "min": lambda calls: min(value for value, _, _ in calls),
    "max": lambda calls: max(value for value, _, _ in calls),
    "last": lambda calls: min(reversed(calls), key=lambda call: call[2])[0],
    "max_rank": lambda calls: min(calls, key=lambda call: (-call[0], call[2]))[2],
}

_rules = st.sampled_from(list(RULES))
rule_tuples = _rules | st.lists(_rules, min_size=1, max_size=3, unique=True).map(tuple)


def curves_of(name, rules):
    """The rule of each curve that a name gives."""
    first, *further = [rules] if isinstance(rules, str) else rules
    return {name: first} | {f"{name}_{rule}": rule for rule in further}


def without_rates(by_name):
    return {name: x for name, x in by_name.items() if not name.endswith("_per_second")}
