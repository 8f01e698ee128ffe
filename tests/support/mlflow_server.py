"""A loopback server that speaks enough of MLflow's protocol for one run, and fails on demand."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4


class MLflowServer(ThreadingHTTPServer):
    """`refuse(path, body)` gives the status to fail a request with, or None."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.uri = f"http://127.0.0.1:{self.server_port}"
        self.run_id = uuid4().hex
        self.status = "RUNNING"
        self.retry_after = None
        self.refuse = lambda path, body: None
        self.refusals, self.metrics, self.parameters, self.artifacts = [], [], [], []

    def answer(self, path, body):
        if status := self.refuse(path, body):
            self.refusals.append(path)
            return status, "the server's reason"
        if "/artifacts/" in path:
            self.artifacts.append(path.rpartition("/artifacts/")[2])
        elif path.endswith("log-batch"):
            metrics = json.loads(body).get("metrics", [])
            self.metrics += [(m["key"], int(m["step"]), m["value"]) for m in metrics]
            self.parameters += [(p["key"], p["value"]) for p in json.loads(body).get("params", [])]
        elif path.endswith("update"):
            self.status = json.loads(body)["status"]
        info = {"run_id": self.run_id, "experiment_id": "0", "status": self.status}
        info["lifecycle_stage"] = "active"
        info["artifact_uri"] = f"{self.uri}/api/2.0/mlflow-artifacts/artifacts/0/artifacts"
        return 200, json.dumps({"run": {"info": info}, "run_info": info})


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, reply = self.server.answer(self.path, body)
        self.send_response(status)
        self.send_header("Content-Length", str(len(reply)))
        if self.server.retry_after is not None:
            self.send_header("Retry-After", str(self.server.retry_after))
        self.end_headers()
        self.wfile.write(reply.encode())

    do_POST = do_PUT = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serve():
    with MLflowServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
