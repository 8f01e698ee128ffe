"""This module handles the values of a `log` call that are not numbers, such as text."""

from typing import Any

from asynclog.capture import images, media, wandb_objects
from asynclog.capture.flattening import FlatCall
from asynclog.capture.media import Draft
from asynclog.core.media import is_wandb_object
from asynclog.core.names import Names
from asynclog.limits import MAX_VECTOR_LENGTH
from asynclog.runtime.diagnostics import Diagnostics


class Extras:
    """The caller holds the queue's lock."""

    def __init__(self, names: Names, diagnostics: Diagnostics, takes_wandb_objects: bool) -> None:
        self._names = names
        self._warn_once = diagnostics.warn_once
        self._takes_wandb_objects = takes_wandb_objects
        # Unlike other media, text does not claim its name: "n/a" may be a number at the next step.
        self._text_names: set[str] = set()

    def drafts(self, call: FlatCall, summary_only: bool) -> list[tuple[str, Draft]]:
        """Return snapshots of the call's media, with their names. Warn of what is left out."""
        for name, length in call.too_long.items():
            self._warn_once(
                ("too long", name),
                f"{name!r} is left out, as it has {length:,} elements and the limit is "
                f"{MAX_VECTOR_LENGTH:,}: log its mean, or use logger.histogram()",
            )
        if self._text_names:
            self._note_numbers(call.names)
        if not summary_only:
            return [self._draft(name, value) for name, value in call.media.items()]
        for name in call.media:
            self._warn_once(
                ("no summary", name),
                f"{name!r} is left out, as a summary holds only numbers: give it to logger.log()",
            )
        return []

    def _draft(self, name: str, value: Any) -> tuple[str, Draft]:
        if isinstance(value, str):
            return self._name_for_text(name), media.text(value, repr(name))
        if not is_wandb_object(value):
            draft = images.image(value, repr(name), None, None, self._warn_once)
            return self._claim(name, "image"), draft
        if not self._takes_wandb_objects:
            raise TypeError(
                f"{name!r} is a wandb object, which only log() with a wandb run takes: "
                "use logger.image(), histogram() or text() for other sinks"
            )
        content = wandb_objects.snapshot(value)
        return name, Draft([], lambda: content, wandb_objects.size(content))

    def _name_for_text(self, name: str) -> str:
        if self._is_taken(name):
            return self._claim(name, "text")
        self._text_names.add(name)
        return name

    def _claim(self, name: str, kind: str) -> str:
        """Return the output name. A clash is no error, as another rank may have caused it."""
        try:
            self._names.claim_for_media(name, kind)
            return name
        except ValueError:
            if not self._is_taken(name):  # it is past the limit
                raise
        self._warn_once(
            (kind, name),
            f"{name!r} is already logged as another kind, so its {kind} goes to '{name}/{kind}'",
        )
        return f"{name}/{kind}"

    def _is_taken(self, name: str) -> bool:
        return self._names.find(name) is not None or self._names.is_media(name)

    def _note_numbers(self, names: list[str]) -> None:
        for name in self._text_names.intersection(names):
            self._text_names.remove(name)
            self._warn_once(
                ("text first", name),
                f"{name!r} was text and is now a number. Both are written, but TensorBoard shows "
                "only a name's first kind: give None for a number that is missing",
            )
