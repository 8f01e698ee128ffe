"""Quotes the commands that we print, so that the user's shell reads each word as it is."""

import re
import shlex
import sys
from collections.abc import Sequence

_PLAIN = re.compile(r"[\w./:\\+=-]+")
# Within double quotes, cmd.exe still expands %NAME%, and PowerShell acts on the others.
_ACTIVE_IN_DOUBLE_QUOTES = re.compile('%.*%|[$`"\u201c-\u201e\r\n]')
_SINGLE_QUOTE = re.compile("['\u2018-\u201b]")  # PowerShell takes the curly ones too


def command_line(words: Sequence[str]) -> str:
    """On Windows the line suits both cmd.exe and PowerShell, if such a line exists.

    Otherwise it is for PowerShell. It then starts with `&`, so that cmd.exe refuses to run it.
    """
    if sys.platform != "win32":
        return shlex.join(words)
    is_for_both = not _ACTIVE_IN_DOUBLE_QUOTES.search(" ".join(words))
    quote = _in_double_quotes if is_for_both else _in_single_quotes
    line = " ".join(word if _PLAIN.fullmatch(word) else quote(word) for word in words)
    return line if is_for_both else f"& {line}  # in PowerShell"


def _in_double_quotes(word: str) -> str:
    """Backslashes at the end are doubled, or the last would escape the closing quote."""
    return '"' + word + word[len(word.rstrip("\\")) :] + '"'


def _in_single_quotes(word: str) -> str:
    return "'" + _SINGLE_QUOTE.sub(r"\g<0>\g<0>", word) + "'"
