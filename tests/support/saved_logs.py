"""JSON Lines logs to replay."""

import base64
import json
import math
from pathlib import Path

import numpy as np


def row(step, values=None, **others):
    return {"step": step, "time": 1000.5 + step, "values": values or {}, **others}


def curve_rows(steps):
    return [row(step, {"loss": step}) for step in range(steps)]


def write_log(rows, path="log.jsonl"):
    Path(path).write_text("".join(json.dumps(each) + "\n" for each in rows))
    return path


PIXELS = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
_HISTOGRAM = {"edges": [0, 2, 4], "counts": [2, 1], "finite": 3}
_HISTOGRAM |= {"min": 0, "max": 4, "sum": 5, "sum_squares": "Infinity"}
_IMAGE = {"shape": PIXELS.shape, "pixels": base64.b64encode(PIXELS.tobytes()).decode()}
EVERYTHING = [
    each | {"time": 1000.5 + index}
    for index, each in enumerate(
        [
            row(0, {"loss": 2.5, "tokens": 2**60 + 1}, serial=7),
            row(1, {"loss": 1.0}),
            row(1, {"loss": 1.25, "norm": "Infinity"}),
            row(2, {"loss": 9.0}),
            row(3, {"loss": 9.0}, config={"lr": 0.1}),
            row(3, text={"note": "void"}),
            row(2, resume=True),
            row(2, {"loss": 0.5}),
            row(2, text={"note": "hello"}),
            row(2, histogram={"weights": _HISTOGRAM}),
            row(2, image={"sample": _IMAGE}),
        ]
    )
]
IN_EVERYTHING = {
    "loss": [(0, 2.5), (1, 1.25), (2, 0.5)],
    "tokens": [(0, 2**60 + 1)],
    "norm": [(1, math.inf)],
}
