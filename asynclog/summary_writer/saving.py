"""This module turns an event that could not be written into items that can be saved."""

import base64
import io
from typing import Any

from tensorboard.util.tensor_util import make_ndarray

from asynclog.core.batch import Item
from asynclog.replaying.saved_log import RowCheck
from asynclog.sinks.jsonl_rows import Decoder


def to_items(event: Any, prefix: str) -> list[Item]:
    """Raises ValueError for what a replay would refuse, since it would then send nothing at all."""
    row = {"step": event.step, "time": event.wall_time}
    row |= {"values": {}, "text": {}, "histogram": {}, "image": {}}
    for value in event.summary.value:
        name, plugin = prefix + value.tag, value.metadata.plugin_data.plugin_name
        if value.HasField("simple_value"):
            row["values"][name] = value.simple_value
        elif plugin == "scalars":
            row["values"][name] = make_ndarray(value.tensor).item()
        elif plugin == "text":
            text = b"\n".join(value.tensor.string_val).decode(errors="replace")
            row["text"][name.removesuffix("/text_summary")] = text
        elif value.histo.bucket_limit:
            row["histogram"][name] = _histogram(value.histo)
        elif value.image.encoded_image_string.startswith(b"\x89PNG"):  # a video is a GIF
            row["image"][name] = _image(value.image.encoded_image_string)
    RowCheck()(row)
    return list(Decoder([]).to_items([row]))


def _histogram(histo: Any) -> dict[str, Any]:
    """An event has only each bin's right edge."""
    edges = [min(histo.bucket_limit[0], histo.min), *histo.bucket_limit]
    totals = {name: getattr(histo, name) for name in ("min", "max", "sum", "sum_squares")}
    return {"edges": edges, "counts": list(histo.bucket), "finite": histo.num, **totals}


def _image(png: bytes) -> dict[str, Any]:
    from PIL import Image

    image: Any = Image.open(io.BytesIO(png))
    if image.mode not in ("L", "RGB"):
        image = image.convert("RGBA")
    shape = [image.height, image.width, len(image.getbands())]
    return {"shape": shape, "pixels": base64.b64encode(image.tobytes()).decode()}
