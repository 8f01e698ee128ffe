"""Writes curves-0.2.txt. Run it with release 0.2 and then today's tests/ on the path."""

import os
from contextlib import chdir
from tempfile import TemporaryDirectory

from support.offline import OFFLINE

os.environ.update(OFFLINE)

import mlflow

from support.released import curves
from support.released.programs import FOR_TRACKERS, PROGRAMS

blocks = ["What the seeded programs wrote under release 0.2: name | step=value ... | sinks"]
with TemporaryDirectory() as store:
    mlflow.set_tracking_uri(f"sqlite:///{store}/store.db")
    experiment = mlflow.create_experiment("tests", artifact_location=f"{store}/artifacts")
    for name in PROGRAMS:
        with TemporaryDirectory() as directory, chdir(directory):
            result = curves.run_locally(name)
            if name in FOR_TRACKERS:
                result |= curves.run_with_trackers(name, mlflow.MlflowClient(), experiment)
        blocks.append("\n  ".join([name, *curves.to_lines(result)]))
curves.RECORD.write_text("\n\n".join(blocks) + "\n")
