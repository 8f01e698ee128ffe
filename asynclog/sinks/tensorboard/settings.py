"""Decodes a run's settings from its events, as a logger or another writer put them there."""

import html
import json
from contextlib import suppress
from typing import Any

EXPERIMENT_TAG, SESSION_TAG = "_hparams_/experiment", "_hparams_/session_start_info"
# Hugging Face's Trainer writes its settings as JSON text, and not as hparams.
_ARGUMENTS_TAG, _MODEL_TAG = "args/text_summary", "model_config/text_summary"
OTHERS_TAGS = frozenset({SESSION_TAG, _ARGUMENTS_TAG, _MODEL_TAG})


def of_logger(shown: bytes) -> dict[str, Any] | None:
    """The user's own text may have the same tag, so only a config's exact layout counts."""
    with suppress(ValueError):
        if shown.startswith(b"<pre>"):
            text = html.unescape(shown.decode().removeprefix("<pre>").removesuffix("</pre>"))
            values = json.loads(text)
            if type(values) is dict and text == json.dumps(values, indent=2, ensure_ascii=False):
                return values
    return None


def of_other_writer(value: Any) -> dict[str, Any]:
    """Decode a value with one of `OTHERS_TAGS`. The user's own data under that tag gives `{}`."""
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

    with suppress(ValueError, IndexError, DecodeError):
        if value.tag == SESSION_TAG:
            content = HParamsPluginData.FromString(value.metadata.plugin_data.content)
            cells = content.session_start_info.hparams
            return {key: _from_cell(cells[key]) for key in sorted(cells)}
        if type(values := json.loads(value.tensor.string_val[0])) is dict:
            return values if value.tag == _ARGUMENTS_TAG else {"model_config": values}
    return {}


def _from_cell(cell: Any) -> Any:
    """The plugin stores every number as a float, so a batch size needs turning back."""
    if cell.HasField("number_value"):
        number = cell.number_value
        return int(number) if number.is_integer() and abs(number) <= 2**53 else number
    kind = cell.WhichOneof("kind")
    return getattr(cell, kind) if kind in ("string_value", "bool_value") else None
