"""Keeps passwords out of the warnings and commands that show a destination's URL."""

import re

# A password may hold a `/`, as SQLAlchemy allows. A port and a path that holds a `@` are not one,
# and neither is the `::` that chains fsspec's URLs.
_USER = re.compile(r"(?P<scheme>[\w+.-]+)://(?P<user>[^/:@\s]*)(?::(?!\d+/|:)\S*|[^/\s]*)@")
_SECRET = re.compile(
    r"(?<=[?&;])[^=&;\s]*(?:pass|pwd|secret|token|key|sig|odbc|credential|auth(?!or=))[^&;\s]*[&;]?",
    re.I,
)


def without_passwords(text: str) -> str:
    """A database's URL keeps its user. An HTTP one does not, as tokens are put there too."""

    def public(match: re.Match[str]) -> str:
        scheme = match["scheme"]
        return f"{scheme}://" if scheme.startswith("http") else f"{scheme}://{match['user']}@"

    return _SECRET.sub("", _USER.sub(public, text)).rstrip("?&") if "://" in text else text
