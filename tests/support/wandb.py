"""Reading wandb runs back: from an offline run's file, or as a backend on loopback."""

import gzip
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record

_BLOCK, _HEADER = 32768, 7
_ENDS_A_RECORD = (1, 4)


def records(directory, kind):
    """The records of one kind in the only run under `directory`, a log in LevelDB's framing."""
    (path,) = {path.resolve() for path in Path(directory).rglob("*.wandb")}
    data, pending = path.read_bytes(), b""
    for start in range(0, len(data), _BLOCK):
        block = data[start or _HEADER : start + _BLOCK]
        while len(block) >= _HEADER:
            end = _HEADER + int.from_bytes(block[4:6], "little")
            pending += block[_HEADER:end]
            if block[6] in _ENDS_A_RECORD:
                record, pending = Record.FromString(pending), b""
                if record.HasField(kind):
                    yield getattr(record, kind)
            block = block[end:]


def _key(item):
    return item.key or ".".join(item.nested_key)


def rows(directory):
    return [
        {"_step": record.step.num, **{_key(i): json.loads(i.value_json) for i in record.item}}
        for record in records(directory, "history")
    ]


def config(directory):
    updates = [item for record in records(directory, "config") for item in record.update]
    return {_key(item): json.loads(item.value_json) for item in updates}


def axes(directory):
    return {m.name or m.glob_name: m.step_metric for m in records(directory, "metric")}


def curve(rows, name, axis="global_step"):
    return [(row[axis], row[name]) for row in rows if name in row]


class Backend(ThreadingHTTPServer):
    """Answers as much of wandb's API as a run in online mode needs."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Request)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lines = {}  # of the history file, by offset
        self.summary, self.config, self.files = {}, {}, set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        super().__exit__(*error)

    def environment(self):
        return {"WANDB_MODE": "online", "WANDB_BASE_URL": self.url, "WANDB_API_KEY": "k" * 40}

    def init_arguments(self):
        """For `wandb.init` in this process."""
        settings = {"base_url": self.url, "api_key": "k" * 40, "x_disable_meta": True}
        return {"mode": "online", "settings": settings}

    def definitions(self):
        """Each metric's definition as the site gets it, with the axis under "axis"."""
        metrics = self.config.get("_wandb", {}).get("value", {}).get("m", [])
        named = {"axis": "5", "options": "6", "summary": "7"}  # protobuf's field numbers
        found = {
            metric["1"].replace("\\.", "."): {
                word: metric.get(field) for word, field in named.items()
            }
            for metric in metrics
            if "1" in metric
        }
        for definition in found.values():
            definition["axis"] = definition["axis"] and metrics[definition["axis"] - 1]["1"]
        return found

    def settings(self):
        return {key: entry["value"] for key, entry in self.config.items() if key != "_wandb"}

    def media_files(self):
        """Without the row number that wandb puts in a name, before the content's hash."""
        names = (name for name in self.files if name.startswith("media/"))
        return sorted(re.sub(r"_\d+_(?=[0-9a-f]{20})", "_", name) for name in names)

    def rows(self):
        return [json.loads(self.lines[offset]) for offset in sorted(self.lines)]

    def answer(self, path, request):
        if path.endswith("file_stream"):
            if history := (request.get("files") or {}).get("wandb-history.jsonl"):
                self.lines.update(enumerate(history["content"], history["offset"]))
            if summary := (request.get("files") or {}).get("wandb-summary.json"):
                self.summary = json.loads(summary["content"][-1])
            return {}
        query, given = request.get("query", ""), request.get("variables") or {}
        if "mutation UpsertBucket" in query:
            self.config = json.loads(given.get("config") or "null") or self.config
            project = {"id": "1", "name": "tests", "entity": {"id": "1", "name": "team"}}
            run = {"id": "1", "name": given.get("name"), "displayName": "run", "project": project}
            return {"data": {"upsertBucket": {"bucket": run}}}
        if "mutation CreateRunFiles" in query:
            self.files.update(given["files"])
            files = [{"name": name, "uploadUrl": f"{self.url}/file"} for name in given["files"]]
            return {"data": {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}}
        return {"data": {}}


class _Request(BaseHTTPRequestHandler):
    def do_POST(self):
        self._reply(self.server.answer(self.path, json.loads(self._body() or "{}")))

    def do_PUT(self):
        self._body()
        self._reply({})

    def log_message(self, *_):
        pass

    def _body(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        return gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body

    def _reply(self, answer):
        body = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
