"""Reading wandb runs back: from an offline run's file, or as a backend on loopback."""

import gzip
import json
import os
import re
import threading
from collections import defaultdict
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import wandb
from wandb.proto.wandb_internal_pb2 import Record
from wandb.sdk import wandb_watch

from .waiting import eventually  # the benchmarks import this as tests.support.wandb

_BLOCK, _HEADER = 32768, 7
_ENDS_A_RECORD = (1, 4)


def records(directory, kind, has_ended=True):
    """The records of one kind in the only run under `directory`."""
    (path,) = {path.resolve() for path in Path(directory).rglob("*.wandb")}
    if has_ended:
        eventually(lambda: list(_read(path, "exit")))  # wandb 0.19 writes the end after `finish()`
    return _read(path, kind)


def _read(path, kind):
    """The file is a log in LevelDB's framing."""
    data, pending = path.read_bytes(), b""
    for start in range(0, len(data), _BLOCK):
        block = data[start or _HEADER : start + _BLOCK]
        while len(block) >= _HEADER:
            end = _HEADER + int.from_bytes(block[4:6], "little")
            if end > len(block):  # its service died in this piece
                return
            pending += block[_HEADER:end]
            if block[6] in _ENDS_A_RECORD:
                record, pending = Record.FromString(pending), b""
                if record.HasField(kind):
                    yield getattr(record, kind)
            block = block[end:]


def _key(item):
    return item.key or ".".join(item.nested_key)


def rows(directory, has_ended=True):
    return [
        {"_step": record.step.num, **{_key(i): json.loads(i.value_json) for i in record.item}}
        for record in records(directory, "history", has_ended)
    ]


def config(directory):
    updates = [item for record in records(directory, "config") for item in record.update]
    return {_key(item): json.loads(item.value_json) for item in updates}


def exit_code(directory):
    (record,) = records(directory, "exit")
    return record.exit_code


def axes(directory):
    return {m.name or m.glob_name: m.step_metric for m in records(directory, "metric")}


def curve(rows, name, axis="global_step"):
    return [(row[axis], row[name]) for row in rows if name in row]


def _is_wandbs(key):
    return key.startswith("_")


def _flat(row, prefix=""):
    for key, value in row.items():
        if isinstance(value, dict) and "_type" not in value:
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _timeless(value):
    """Without the row's number in a file's name, and the random ids of artifacts."""
    if isinstance(value, dict):
        return {key: _timeless(x) for key, x in value.items() if "artifact" not in key}
    if isinstance(value, list):
        return list(map(_timeless, value))
    return re.sub(r"_\d+_(?=[0-9a-f]{20})", "_", value) if isinstance(value, str) else value


class Backend(ThreadingHTTPServer):
    """Answers as much of wandb's API as a run in online mode needs."""

    daemon_threads = True
    request_queue_size = 128  # files are uploaded all at once

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Request)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lines = {}  # of the history file, by offset
        self.summary, self.config, self.files = {}, {}, set()
        self.exit_code = None
        self.stream_status = 200  # what uploads of rows are answered with
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        super().__exit__(*error)

    def environment(self):
        return {"WANDB_MODE": "online", "WANDB_BASE_URL": self.url, "WANDB_API_KEY": "k" * 40}

    def shown(self):
        """All that the site has of the run, but for times and the numbers of rows."""
        summary = {key: _timeless(x) for key, x in self.summary.items() if not _is_wandbs(key)}
        config = {key: entry["value"] for key, entry in self.config.items() if key != "_wandb"}
        files = sorted(_timeless(name) for name in self.files if name.startswith("media/"))
        return {"charts": self.charts(), "summary": summary, "config": config, "files": files}

    def charts(self):
        """Each metric against its own axis."""
        charts, definition = defaultdict(list), cache(self.definition)
        for row in self.rows():
            for key, value in _flat(row):
                if not _is_wandbs(key):
                    axis = definition(key)["axis"] or "_step"
                    charts[key].append((row.get(axis), _timeless(value)))
        return dict(charts)

    def definition(self, key):
        """The axis and the summary that a metric has, by its name or else by a glob."""
        name, glob, axis, summary = "1", "2", "5", "7"  # protobuf's field numbers
        metrics = self.config["_wandb"]["value"].get("m", [])
        exact = [m for m in metrics if m.get(name, "").replace("\\.", ".") == key]
        found, *_ = *exact, *(m for m in metrics if fnmatchcase(key, m.get(glob, ""))), {}
        index = found.get(axis)
        return {"axis": index and metrics[index - 1][name], "summary": found.get(summary) or None}

    def rows(self):
        return [json.loads(self.lines[offset]) for offset in sorted(self.lines)]

    def answer(self, path, request):
        if path.endswith("file_stream"):
            if history := (request.get("files") or {}).get("wandb-history.jsonl"):
                self.lines.update(enumerate(history["content"], history["offset"]))
            if summary := (request.get("files") or {}).get("wandb-summary.json"):
                self.summary = json.loads(summary["content"][-1])
            self.exit_code = request.get("exitcode", self.exit_code)
            return {}
        name = re.search(r"(?:query|mutation) (\w+)", request.get("query", ""))
        return {"data": self._answer_query(name and name[1], request.get("variables") or {})}

    def _answer_query(self, name, given):
        match name:
            case "UpsertBucket":
                self.config = json.loads(given.get("config") or "null") or self.config
                project = {"id": "1", "name": "tests", "entity": {"id": "1", "name": "team"}}
                run = {"id": "1", "name": given.get("name"), "displayName": "run"}
                return {"upsertBucket": {"bucket": run | {"project": project}, "inserted": True}}
            case "RunResumeStatus" if self.lines:
                tail = json.dumps([self.lines[max(self.lines)]])
                counts = {"historyLineCount": len(self.lines), "eventsLineCount": 0}
                state = {"summaryMetrics": json.dumps(self.summary), "historyTail": tail}
                config = {"config": "{}", "wandbConfig": '{"t": 1}', "eventsTail": "[]"}
                run = {"id": "1", "name": given["name"], "logLineCount": 0}
                return {"model": {"id": "1", "bucket": run | counts | state | config}}
            case "CreateRunFiles":
                self.files.update(given["files"])
                files = [{"name": name, "uploadUrl": f"{self.url}/file"} for name in given["files"]]
                return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
            case "Viewer" | "GetViewer":
                viewer = {"id": "1", "entity": "team", "username": "tests"}
                server = {"cliVersionInfo": {"max_cli_version": wandb.__version__}}
                return {"viewer": viewer, "serverInfo": server}
            case "InputFields":  # this and the rest are for tables
                return {"TypeInfo": {"inputFields": []}}
            case "ProbeServerCapabilities":
                query, info = ({"fields": [{"name": x}]} for x in ("serverInfo", "cliVersionInfo"))
                return {"QueryType": query, "ServerInfoType": info}
            case "ArtifactType":
                return {"project": None}
            case "CreateArtifact":
                artifact = {"id": "1", "state": "COMMITTED", "artifactSequence": {"id": "1"}}
                return {"createArtifact": {"artifact": artifact}}
        return {}


@contextmanager
def online():
    """A backend for the runs that this process starts within the block."""
    folders = dict.fromkeys(["WANDB_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"], str(Path.cwd()))
    wandb.teardown()  # it reads the environment only once
    wandb_watch._global_watch_idx = 0  # or a second run's gradients have a prefix
    with Backend() as backend, mock.patch.dict(os.environ, backend.environment() | folders):
        os.environ["WANDB_X_DISABLE_META"] = "true"
        try:
            yield backend
        finally:
            wandb.teardown()


class _Request(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self._body() or "{}")
        status = self.server.stream_status if self.path.endswith("file_stream") else 200
        self._reply(self.server.answer(self.path, request) if status == 200 else {}, status)

    def do_PUT(self):
        self._body()
        self._reply({})

    def log_message(self, *_):
        pass

    def _body(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        return gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body

    def _reply(self, answer, status=200):
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
