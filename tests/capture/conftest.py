import pytest


@pytest.fixture
def content(logger, memory):
    """Flushes, and gives the newest media of a name."""

    def read(name):
        assert logger.flush()
        return memory.media[name][-1][1]

    return read
