"""The short cuts for tables give what the plain definitions do."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from asynclog.core.entries import ENTRY, last_of_each, names_in, row_width, table_width

rows = st.lists(st.sampled_from([0, 1, 2, 256, 257]), max_size=4)
near_tables = st.builds(lambda row, count, rest: row * count + rest, rows, st.integers(0, 3), rows)


def entries_of(ids, steps=0, orders=None):
    entries = np.zeros(len(ids), ENTRY)
    entries["name"], entries["step"], entries["order"] = ids, steps, orders or range(len(ids))
    return entries


@given(near_tables)
def test_names_and_their_last_entries(ids):
    entries, row = entries_of(ids), list(dict.fromkeys(ids))
    repeats = any(ids == row * count for count in range(len(ids) + 1))
    assert row_width(entries["name"]) == (len(row) if repeats else 0)
    assert names_in(entries["name"]) == sorted(row)
    last = {name: place for place, name in enumerate(ids)}
    assert last_of_each(entries)[["name", "order"]].tolist() == sorted(last.items())


def test_a_table_has_rising_steps_and_is_in_the_order_of_the_calls():
    ids = [3, 1, 3, 1]
    assert table_width(entries_of(ids, [5, 5, 6, 6])) == 2
    assert table_width(entries_of(ids, [5, 5, 6, 5])) == 0
    assert table_width(entries_of(ids, [5, 5, 4, 6])) == 0
    assert table_width(entries_of(ids, [5, 5, 6, 6], orders=[0, 2, 1, 3])) == 0
