"""All of a writer's events pass through one queue, whichever method made them.

torch's file writers stay, and create the files. But each gets a `QueuedEventWriter` in place of its
event writer, whose own thread would write out of order with ours, and dies at the first disk error.
"""

import base64
import io
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.util.tensor_util import make_ndarray

from asynclog.capture.media import Draft
from asynclog.capture.torch_compile import uncompiled
from asynclog.core.batch import Batch, Item
from asynclog.core.media import Media, is_notice
from asynclog.core.state import CloseReason, State
from asynclog.engine.pipeline import Options, Pipeline
from asynclog.errors import AsyncLogError, Rejected
from asynclog.outbox.queued import DeferredCall
from asynclog.points.windows import UNMERGED
from asynclog.replaying.saved_log import RowCheck
from asynclog.sinks.base import BuiltInSink
from asynclog.sinks.jsonl_rows import Decoder
from asynclog.sinks.paths import without_passwords
from asynclog.sinks.tensorboard import records
from asynclog.sinks.tensorboard.given import WritersFile


def new_event(step: int, walltime: Any) -> Any:
    """Like `tag_text`, it raises whatever protobuf would raise in torch's call."""
    event = Event(step=step)
    event.wall_time = time.time() if walltime is None else walltime
    return event


def tag_text(tag: Any) -> str:
    return tag if type(tag) is str and tag.isascii() else Summary.Value(tag=tag).tag


class EventQueue:
    """Any thread may use it. It closes when no writer refers to it any more."""

    def __init__(self, file_writer: Any) -> None:
        self._sink = _Sink()
        self.pipeline = Pipeline([self._sink], Options(every=UNMERGED, is_proxy=True))
        self.recorder = self.pipeline.recorder
        self.record = self.recorder.record  # its scalars go to this first file writer
        self.scalar_tags: set[str] = set()  # those that are known to be fit for the recorder
        self.adopt(file_writer)

    @property
    def is_orphaned(self) -> bool:
        return self.pipeline.state is State.ORPHANED

    def adopt(self, file_writer: Any) -> None:
        file_writer.flush()  # the events of `purge_step` must come before any of ours
        file = WritersFile(file_writer)
        prefix = os.path.basename(file.directory) + "/" if self._sink.files else ""
        self._sink.files.append(file)
        file_writer.event_writer = QueuedEventWriter(self, file_writer.event_writer, file, prefix)

    def put(self, draft: Draft) -> bool:
        """Return False if the queue has closed, as it has for code that runs late in the exit."""
        try:
            self.recorder.record_media("", 0, draft)
        except AsyncLogError:
            if not self.recorder.queue.closed:
                raise
            return False
        return True

    def close(self) -> None:
        self.pipeline.close(CloseReason.REQUESTED)

    def __del__(self) -> None:
        if hasattr(self, "pipeline"):
            self.pipeline.close_in_background()


class QueuedEventWriter:
    """Replaces TensorBoard's `EventFileWriter`."""

    def __init__(self, queue: EventQueue, stock: Any, file: WritersFile, prefix: str) -> None:
        self.queue = queue
        self._stock = stock
        self._file = file
        self._prefix = prefix

    @uncompiled
    def add_event(self, event: Any) -> None:
        if not isinstance(event, Event):
            raise TypeError(f"add_event takes an event_pb2.Event, not {type(event).__name__}")
        data = event.SerializeToString()
        write = _Write(self._file, self._prefix, lambda: data)
        if not self.queue.put(Draft([], lambda: write, len(data))):
            write.run()
            self._file.flush()

    def add_draft(self, event: Any, draft: Draft, tag: object) -> bool:
        """Queue an event whose summary the draft will give. That is made on the sink's thread."""

        def serialize(*arrived: Any) -> bytes:
            try:
                event.summary.CopyFrom(draft.finish(*arrived))
            except Exception as error:
                raise Rejected(f"{tag!r} at step {event.step}: {error}") from error
            return event.SerializeToString()

        def finish(*arrived: Any) -> _Write:
            return _Write(self._file, self._prefix, partial(serialize, *arrived))

        return self.queue.put(draft._replace(finish=finish))

    @uncompiled
    def flush(self) -> None:
        self.queue.pipeline.flush()

    def close(self) -> None:
        self.flush()
        if not self.queue.is_orphaned:  # it would wait for a thread that the fork left behind
            self._stock.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stock"), name)


@dataclass
class _Write(DeferredCall):
    file: WritersFile
    prefix: str  # of its saved names. For a curve of `add_scalars`, this is its directory's name
    serialize: Callable[[], bytes]

    def run(self, item: Item | None = None) -> None:
        self.file.append(records.frame([self.serialize()]), item)

    def to_items(self, time: float) -> list[Item] | None:
        try:
            return to_items(Event.FromString(self.serialize()), self.prefix) or None
        except (Rejected, ValueError, OSError):  # the last is Pillow's, for a damaged image
            return None


class _Sink(BuiltInSink):
    """The user's threads append to `files`. The rest is the sink's thread's."""

    def __init__(self) -> None:
        self.files: list[WritersFile] = []
        self._encoder = records.ScalarEncoder(event_for_each=True)

    def write(self, batch: Batch) -> None:
        self.files[0].append(self._encoder.encode(batch), batch)
        self.files[0].publish()

    def write_media(self, media: Media) -> None:
        if is_notice(media):
            self.files[0].append(records.encode_media(media), media)
            self.files[0].publish()
        else:
            cast(_Write, media.content).run(media)

    def flush(self) -> None:
        for file in list(self.files):
            file.flush()

    def _unconfirmed(self) -> list[Item]:
        return [item for file in list(self.files) for item in file.unconfirmed()]

    def _replay_arguments(self) -> list[str]:
        return [without_passwords(self.files[0].directory)]


_Sink.__name__ = "SummaryWriter"  # what warnings and `stats` call it


def to_items(event: Any, prefix: str) -> list[Item]:
    """Convert an unwritten event for saving. Raises ValueError if a replay would refuse it."""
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
            row["histogram"][name] = _histogram_row(value.histo)
        elif value.image.encoded_image_string.startswith(b"\x89PNG"):  # a video is a GIF
            row["image"][name] = _image_row(value.image.encoded_image_string)
    RowCheck()(row)
    return list(Decoder([]).to_items([row]))


def _histogram_row(histo: Any) -> dict[str, Any]:
    """An event has only each bin's right edge."""
    edges = [min(histo.bucket_limit[0], histo.min), *histo.bucket_limit]
    totals = {name: getattr(histo, name) for name in ("min", "max", "sum", "sum_squares")}
    return {"edges": edges, "counts": list(histo.bucket), "finite": histo.num, **totals}


def _image_row(png: bytes) -> dict[str, Any]:
    from PIL import Image

    image: Any = Image.open(io.BytesIO(png))
    if image.mode not in ("L", "RGB"):
        image = image.convert("RGBA")
    shape = [image.height, image.width, len(image.getbands())]
    return {"shape": shape, "pixels": base64.b64encode(image.tobytes()).decode()}
