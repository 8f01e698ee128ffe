"""What goes to disk as rows comes back as it was."""

import dataclasses
import json

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from asynclog.core.exact import split
from asynclog.sinks import Batch, Config, Histogram, Image, Media, Text
from asynclog.sinks.jsonl_rows import Decoder, to_lines

NAMES = ["loss", 'a "b"\n', "步", "NaN"]


def there_and_back(item):
    [back] = Decoder(NAMES[:]).to_items(map(json.loads, to_lines(item).splitlines()))
    return back


numbers = st.floats().map(lambda x: (x, np.nan)) | st.integers(-(2**100), 2**100).map(split)
steps = st.sampled_from([0, 1, 2**63 - 1])
points = st.tuples(st.integers(0, 3), steps, st.sampled_from([0.1, 1798189619.99]), numbers)


@given(st.lists(points, min_size=1))
def test_points_keep_their_order_times_and_types(points):
    ids, steps, times, numbers = zip(*points, strict=True)
    batch = Batch(NAMES, np.uint16(ids), np.int64(steps), np.array(times), *np.array(numbers).T)
    for ours, theirs in zip(batch.columns(), there_and_back(batch).columns(), strict=True):
        np.testing.assert_array_equal(theirs, ours, strict=True)


def test_each_kind_of_media():
    edges = np.array([-np.inf, 0.5, 1.0])
    for content in (
        Config({"a": {"b": [1, None]}}),
        Text("one\ntwo\u2028"),
        Histogram(edges, np.array([2, 3]), 0.0, 1.0, 2.5, np.inf, 5),
        Image(np.arange(24, dtype=np.uint8).reshape(2, 4, 3)),
    ):
        back = there_and_back(Media("config", 7, 1.5, content, 0))
        assert (back.name, back.step, back.time) == ("config", 7, 1.5)
        assert type(back.content) is type(content)
        np.testing.assert_equal(dataclasses.asdict(back.content), dataclasses.asdict(content))
