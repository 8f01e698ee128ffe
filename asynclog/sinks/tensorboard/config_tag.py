"""A config is shown under a tag, which the user may want for something else."""

import dataclasses

from asynclog.core.batch import Batch
from asynclog.core.media import Config, Media
from asynclog.sinks.base import WarnOnce

_USUAL = "config/text"
_SPARE = "config/text_config"
CONFIG_TAGS = (_USUAL, _SPARE)


class ConfigTag:
    """Each logger's run has one. The user's values keep their name, and the config is renamed."""

    def __init__(self, warn_once: WarnOnce) -> None:
        self._warn_once = warn_once
        self._has_config = False
        self._is_taken = False

    def note(self, batch: Batch) -> None:
        if not self._is_taken and _USUAL in batch.names:
            self._give_up()

    def tagged(self, media: Media) -> Media:
        """Give the media its tag as its name."""
        if not isinstance(media.content, Config):
            if media.name == _USUAL:
                self._give_up()
            return media
        self._has_config = True
        if self._is_taken:
            self._warn_once(
                "config tag",
                f"{_USUAL!r} names other values, so TensorBoard gets the config as {_SPARE!r}",
            )
        return dataclasses.replace(media, name=_SPARE if self._is_taken else _USUAL)

    def _give_up(self) -> None:
        if self._has_config and not self._is_taken:
            self._warn_once(
                "config tag",
                f"{_USUAL!r} already holds the config in TensorBoard, which shows only one kind of "
                "data under a tag and may hide what is now logged under it: use another name. "
                f"Later configs go to {_SPARE!r}",
            )
        self._is_taken = True
