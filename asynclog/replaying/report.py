"""What a replay says at its end."""

from dataclasses import dataclass

from asynclog.runtime.shell import command_line


@dataclass(frozen=True)
class Report:
    """This counts what a replay did. A value is one point, config, text, histogram or image."""

    __module__, __qualname__ = "asynclog", "ReplayReport"  # for pickles

    target: str
    sent: int = 0
    skipped: int = 0  # an earlier replay has dealt with them
    left_out: int = 0  # the target does not take their kind or their name
    refused: int = 0
    unsent: int = 0
    torn: tuple[str, ...] = ()  # lines whose row was cut off
    held: int = 0  # the target has them or newer ones, or a restart in it has discarded them
    advice: str = ""  # what the user must do to see them

    def __str__(self) -> str:
        lines = [f"Sent {_values(self.sent)} to {self.target}"]
        if self.skipped:
            lines.append(f"Skipped {_values(self.skipped)}, as asked")
        if self.held:
            lines.append(
                f"Left out {_values(self.held)} that it has already, or that a later job replaced"
            )
        if self.left_out:
            lines.append(
                f"Left out {_values(self.left_out)} of a kind or name that it takes none of"
            )
        if self.torn:
            others = f", and {len(self.torn) - 1:,} more" * (len(self.torn) > 1)
            lines.append(f"Passed over a row that was cut off: {self.torn[0]}{others}")
        if self.refused:
            lines.append(f"It refused {_values(self.refused)}")
        if self.unsent:
            lines.append(f"It still lacks {_values(self.unsent)}")
        if self.advice and self.sent:
            lines.append(self.advice)
        return "\n".join(lines)


def how_to_go_on(paths: list[str], target: list[str], values: int, media: int) -> str:
    if not target:
        return f"To go on from there, pass skip=({values}, {media})"
    skip = ["--skip", f"{values},{media}"] if values or media else []
    return "To go on from there, run\n    " + command_line(
        ["asynclog", "replay", *paths, *target, *skip]
    )


def _values(count: int) -> str:
    return f"{count:,} value{'s' * (count != 1)}"
