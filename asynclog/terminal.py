"""Writing the user's names and text to a terminal, as text and beside progress bars."""

from typing import TextIO

from tqdm import tqdm


def printable(text: str) -> str:
    """Spell out control characters, which could otherwise move the cursor or forge a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def pair(name: str, value: float) -> str:
    return f"{printable(name)}={value if isinstance(value, int) else format(value, '.4g')}"


def write(line: str, stream: TextIO | None) -> None:
    if stream is not None:
        encoding = getattr(stream, "encoding", None) or "utf-8"
        tqdm.write(line.encode(encoding, "backslashreplace").decode(encoding), file=stream)
        stream.flush()
