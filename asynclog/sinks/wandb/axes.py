"""Sets each metric's x axis: the user's if they define one, or else a counter or `global_step`."""

from collections.abc import Collection, Mapping

from asynclog.core.exact import Number
from asynclog.sinks.base import WarnOnce
from asynclog.sinks.wandb.hooks import Message, Send, messages
from asynclog.sinks.wandb.rows import AXIS, can_be_filled_in


class Axes:
    """Keeps the definitions of one run. Callers hold SharedRun's lock.

    We define metrics by exact name, as a glob would also catch the user's others. In wandb an exact
    definition hides every glob, so ours repeat what the user's glob says for that name.
    """

    def __init__(self, send: Send, warn_once: WarnOnce) -> None:
        # The frameworks' names for the same axis, such as `trainer/global_step`, that the user's
        # definitions give to our metrics. Our rows carry them too, or wandb would fill in old ones.
        self.aliases: tuple[str, ...] = ()
        self.earlier: Collection[str] = ()  # the keys that have rows without `global_step`
        self.totals: dict[str, Number] = {}  # the newest, of the axes that wandb cannot fill in
        self._send = send
        self._warn_once = warn_once
        self._definitions: dict[str, Message] = {}  # the user's, by name or glob
        self._seen: dict[str, str] = {}  # the keys that have been given to `add`, with our axis
        self._defined: set[str] = set()  # those among them that we have put on our axis
        self._comes_from_us: dict[str, bool] = {}  # for each of the user's axes: who logged it last

    def note(self, definition: Message) -> None:
        """Learn one of the user's definitions, which wandb already has."""
        pattern = definition.name or definition.glob_name
        if pattern not in self._definitions or definition._control.overwrite:
            self._definitions[pattern] = messages().MetricRecord()
        self._definitions[pattern].MergeFrom(definition)
        for key in [key for key in self._defined if _matches(key, pattern)]:
            self._define(key, self._seen.get(key, AXIS))

    def add(self, keys: Collection[str], axes: Mapping[str, str] | None = None) -> None:
        """Define these keys, which are about to come in rows that have `global_step`.

        The user's own rows give no `axes`, and leave a key on the one that it has.
        """
        if not self._seen and AXIS not in self._definitions:
            options = {"defined": True, "hidden": True}
            self._send(messages().MetricRecord(name=AXIS, options=options))
        self._seen[AXIS] = AXIS
        for key in keys:
            axis = axes[key] if axes else self._seen.get(key, AXIS)
            if self._seen.get(key) != axis:
                self._define(key, axis)
                self._seen[key] = axis
                self._check_curve(key)

    def totals_for(self, keys: Collection[str]) -> dict[str, Number]:
        """Return the totals that a row of the user's needs for these keys to be charted."""
        axes = {self._seen.get(key) for key in keys if key in self._defined} - set(keys)
        return {axis: total for axis, total in self.totals.items() if axis in axes}

    def check_row(self, keys: Collection[str], *, is_ours: bool) -> None:
        """If a row lacks a metric's axis, wandb takes the newest value, and our rows come late."""
        axes = {each.step_metric for each in self._definitions.values()}
        for axis in axes - {"", AXIS, *self.aliases}:
            if axis in keys:
                self._comes_from_us[axis] = is_ours
            elif self._comes_from_us.get(axis, is_ours) != is_ours:
                charted = [key for key in keys if self._users_definition(key).step_metric == axis]
                for key in charted[:1]:
                    self._warn_once(
                        "wandb axis apart",
                        f"{key!r} is charted against {axis!r}, but one goes through the logger and "
                        "the other through run.log, so wandb may pair the wrong values: "
                        "log both in one call",
                    )

    def _check_curve(self, key: str) -> None:
        if key in self.earlier and key in self._defined:
            self._warn_once(
                "wandb earlier",
                f"{key!r} has rows from before the logger was made, which lack {AXIS}: to see "
                "them, choose Step as the chart's axis, or pass native_step=True",
            )
        dotted = key.replace("/", ".")
        if dotted != key and (dotted in self._definitions or dotted in self._seen):
            self._warn_once(
                "wandb dots",
                f"{key!r} is not the run's {dotted!r}: wandb joins nested keys with a dot, and "
                f"the logger with a slash, so give it the flat key {dotted!r}",
            )

    def _define(self, key: str, axis: str) -> None:
        definition = self._users_definition(key)
        if not definition.step_metric:
            definition.step_metric, definition.options.step_sync = axis, can_be_filled_in(axis)
            definition._control.overwrite = not can_be_filled_in(axis)  # or step_sync stays on
            self._send(definition)
            self._defined.add(key)
            return
        if key in self._defined:
            self._send(definition)
            self._defined.remove(key)
        if definition.step_metric.endswith(f"/{AXIS}"):
            self.aliases = tuple(dict.fromkeys((*self.aliases, definition.step_metric)))

    def _users_definition(self, key: str) -> Message:
        """Return all that the user has defined for the key, as a definition by its exact name."""
        definition = messages().MetricRecord()
        if patterns := [pattern for pattern in self._definitions if _matches(key, pattern)]:
            definition.CopyFrom(
                self._definitions[key if key in patterns else max(patterns, key=len)]
            )
        definition.name, definition.glob_name, definition.options.defined = key, "", True
        definition.ClearField("_control")
        return definition


def _matches(key: str, pattern: str) -> bool:
    return key.startswith(pattern[:-1]) if pattern.endswith("*") else key == pattern
