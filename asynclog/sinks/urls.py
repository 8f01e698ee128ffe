"""Keeps passwords out of the warnings and commands that show a destination's URL."""

import re

# A password may hold a `/`, as SQLAlchemy allows. A port followed by a path with a `@` is not a
# password, and neither is the `::` that chains fsspec's URLs.
_USER = re.compile(r"(?P<scheme>[\w+.-]+)://(?P<user>[^/:@\s]*)(?::(?!\d+/|:)\S*|[^/\s]*)@")
_SECRET = re.compile(
    r"(?<=[?&;])[^=&;\s]*(?:pass|pwd|secret|token|key|sig|odbc|credential|auth(?!or=))[^&;\s]*[&;]?",
    re.I,
)


def without_passwords(text: str) -> str:
    """Remove secrets from URLs in the text. An HTTP URL also loses its user, often a token."""

    def public(match: re.Match[str]) -> str:
        scheme = match["scheme"]
        return f"{scheme}://" if scheme.startswith("http") else f"{scheme}://{match['user']}@"

    return _SECRET.sub("", _USER.sub(public, text)).rstrip("?&") if "://" in text else text
