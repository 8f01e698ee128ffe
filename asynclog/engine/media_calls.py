"""`histogram`, `image`, `text` and `config` run these functions on the caller's thread."""

from collections.abc import Callable
from functools import partial
from typing import Any

from asynclog.capture import configs, images, media
from asynclog.capture.validation import check_step
from asynclog.core.names import check_name
from asynclog.engine.pipeline import Pipeline
from asynclog.limits import MAX_BINS, MAX_STEP
from asynclog.sinks.base import check_count


def histogram(pipeline: Pipeline, name: str, value: Any, step: Any, bins: int) -> None:
    if type(bins) is not int or bins < 1:
        bins = check_count(bins, "bins")
    if bins > MAX_BINS:
        raise ValueError(f"{name!r} asks for {bins} bins, and the limit is {MAX_BINS}")
    count = media.kernel_histogram if pipeline.allows_kernels else media.histogram
    _record(pipeline, "histogram", name, step, lambda what: count(value, what, bins))


def image(
    pipeline: Pipeline,
    name: str,
    value: Any,
    step: Any,
    layout: str | None,
    value_range: tuple[float, float] | None,
) -> None:
    def draw(what: str) -> media.Draft:
        return images.image(value, what, layout, value_range, pipeline.diagnostics.warn_once)

    _record(pipeline, "image", name, step, draw)


def text(pipeline: Pipeline, name: str, value: str, step: Any) -> None:
    _record(pipeline, "text", name, step, partial(media.text, value))


def config(pipeline: Pipeline, mapping: Any) -> None:
    if pipeline.ranks.writes:
        draft = configs.config(mapping, pipeline.diagnostics.warn_once)
        pipeline.recorder.record_media("config", pipeline.recorder.steps.current_or(0), draft)


def _record(
    pipeline: Pipeline, kind: str, name: str, step: Any, draw: Callable[[str], media.Draft]
) -> None:
    name = check_name(name)
    if step is not None and (type(step) is not int or not 0 <= step <= MAX_STEP):
        step = check_step(step, f"the step of {name!r}")
    # The name is checked before any work is queued, and claimed once the value has proved good.
    if pipeline.ranks.writes and _is_granted(pipeline, pipeline.names.check_kind, name, kind):
        draft = draw(repr(name))
        if _is_granted(pipeline, pipeline.names.claim_for_media, name, kind):
            pipeline.recorder.record_media(name, step, draft)


def _is_granted(pipeline: Pipeline, ask: Callable[[str, str], None], name: str, kind: str) -> bool:
    try:
        ask(name, kind)
    except ValueError as error:
        if pipeline.ranks.rank is None:
            raise
        # Another rank's scalar may have taken the name, and only this rank would raise.
        pipeline.ranks.lost = True
        pipeline.diagnostics.fail_once(("refused", name), str(error))
        return False
    return True
