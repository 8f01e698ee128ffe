"""A short run of the soak test, which asserts for itself."""

from soak import soak


def test_a_short_soak():
    stats = soak(steps=30_000, seed=1, backlog_bytes=2 * 2**20)
    assert stats["Down"]["dropped"] > 0
