"""Reading event files back with TensorBoard itself."""

import json
import re
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

from tensorboard.backend.event_processing.event_accumulator import (
    STORE_EVERYTHING_SIZE_GUIDANCE,
    EventAccumulator,
)

from support.waiting import eventually


def accumulate(directory):
    return EventAccumulator(str(directory), STORE_EVERYTHING_SIZE_GUIDANCE).Reload()


def scalars(directory):
    events = accumulate(directory)
    return {
        tag: [(event.step, event.value) for event in events.Scalars(tag)]
        for tag in events.Tags()["scalars"]
    }


def distinct(curves):
    """Without repeats of a point: the frameworks write `epoch` with every report of a step."""
    return {name: list(dict.fromkeys(points)) for name, points in curves.items()}


class Server:
    def __init__(self, url):
        self.url = url

    def get(self, path, **query):
        with build_opener(ProxyHandler({})).open(f"{self.url}{path}?{urlencode(query)}") as reply:
            return json.load(reply)

    def scalars(self, run="."):
        tags = self.get("data/plugin/scalars/tags").get(run, {})
        points = {tag: self.get("data/plugin/scalars/scalars", run=run, tag=tag) for tag in tags}
        return {tag: [(step, value) for _, step, value in rows] for tag, rows in points.items()}

    def hparams(self, sorted_by=None):
        """The HParams tab's rows: each run's settings, and its last value of each metric."""
        request = {"allowedStatuses": ["STATUS_UNKNOWN", "STATUS_SUCCESS"], "sliceSize": 100}
        if sorted_by:
            request["colParams"] = [{"hparam": sorted_by, "order": "ORDER_DESC"}]
        reply = self.get("data/plugin/hparams/session_groups", request=json.dumps(request))
        return {
            row["name"]: (
                row["hparams"],
                {x["name"]["tag"]: x["value"] for x in row["metricValues"]},
            )
            for row in reply["sessionGroups"]
        }

    def shows(self, expected, run="."):
        """Whether it comes to show exactly these points for these tags."""
        return eventually(lambda: expected.items() <= self.scalars(run).items())


@contextmanager
def serve(directory, fast, options=("--samples_per_plugin=scalars=1000000",)):
    """The real server, on loopback, with its Rust loader (`fast`) or its Python one."""
    command = [sys.executable, "-m", "tensorboard.main", f"--logdir={directory}", "--port=0"]
    command += ["--host=127.0.0.1", f"--load_fast={str(fast).lower()}", "--reload_interval=1"]
    command += options
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            found = (re.search(r"http://127\.0\.0\.1:\d+/", line) for line in process.stderr)
            yield Server(next(filter(None, found))[0])
        finally:
            process.kill()  # it sometimes swallows SIGTERM; its data server follows by itself
