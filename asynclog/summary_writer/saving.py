"""The scalars and the text of an event that could not be written, in the form that is saved."""

from typing import Any

from tensorboard.util.tensor_util import make_ndarray

from asynclog.core.batch import Item
from asynclog.sinks.jsonl_rows import Decoder


def to_items(event: Any, prefix: str) -> list[Item]:
    numbers, texts = {}, {}
    for value in event.summary.value:
        plugin = value.metadata.plugin_data.plugin_name
        if value.HasField("simple_value"):
            numbers[prefix + value.tag] = value.simple_value
        elif plugin == "scalars":
            numbers[prefix + value.tag] = make_ndarray(value.tensor).item()
        elif plugin == "text":
            text = b"\n".join(value.tensor.string_val).decode(errors="replace")
            texts[prefix + value.tag.removesuffix("/text_summary")] = text
    row = {"step": event.step, "time": event.wall_time, "values": numbers, "text": texts}
    return list(Decoder([]).to_items([row]))
