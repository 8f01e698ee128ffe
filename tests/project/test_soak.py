"""A short run of the soak test, which asserts for itself."""

from soak import soak


def test_a_short_soak(tmp_path):
    soak(steps=30_000, seed=1, directory=tmp_path)
