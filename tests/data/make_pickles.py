"""Writes pickles-<release>.pickle. Run it with that release and then today's tests/ on the path.

Epochs, captures and a sink's context are missing because no release can pickle them.
"""

import os
import pickle
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from support.offline import OFFLINE
from support.released import objects

os.environ.update(OFFLINE)
with TemporaryDirectory() as directory, chdir(directory):
    each = objects.pickles_of_values() | objects.pickles_of_integrations()
    each |= objects.pickles_of_sinks()
release = "0.1" if objects.IS_FIRST_RELEASE else "0.2"
Path(__file__).with_name(f"pickles-{release}.pickle").write_bytes(pickle.dumps(each))
