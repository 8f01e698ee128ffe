"""Encodes a config for TensorBoard's HParams tab.

Only the session's start is written. Without an experiment's record, TensorBoard makes a column of
every setting and every metric that any run has. With one, all runs would get that run's columns.
"""

import sys
import time

from asynclog.core.media import Config
from asynclog.sinks.tensorboard import records

_TAG = "_hparams_/session_start_info"


def encode(config: Config) -> bytes:
    """Make the record, at step 0 so that no restart discards it. Readers see it as a logger's."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

    data = HParamsPluginData(session_start_info={})
    for key, value in config.flat().items():
        if _can_show(value):  # older protobuf takes no dict for a map's value
            setattr(data.session_start_info.hparams[key], *_cell(value))
    metadata = {"plugin_data": {"plugin_name": "hparams", "content": data.SerializeToString()}}
    event = Event(wall_time=time.time(), summary={"value": [{"tag": _TAG, "metadata": metadata}]})
    return records.frame([event.SerializeToString() + records.LOGGERS_FIELD])


def _can_show(value: object) -> bool:
    """As text, None or NaN would keep the tab from sorting the other runs' numbers."""
    return abs(value) <= sys.float_info.max if isinstance(value, int | float) else value is not None


def _cell(value: object) -> tuple[str, object]:
    if isinstance(value, int | float):
        return "bool_value" if isinstance(value, bool) else "number_value", value
    return "string_value", str(value)
