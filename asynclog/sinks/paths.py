"""These helpers read a destination's path or URL: they detect its format, and hide passwords."""

import os
import re

from asynclog.sinks.base import SinkContext

# Only known suffixes count, because directory names have dots too: `lr0.001`, `gpt2.small`, `v1.2`.
_JSON_LINES = {".jsonl", ".ndjson", ".jsonlines", ".ldjson"}
_TEXT = {".jl", ".json", ".log", ".txt"}  # often JSON Lines in practice
_COMPRESSED = {".7z", ".br", ".bz2", ".gz", ".lz4", ".tar", ".tgz", ".xz", ".zip", ".zst", ".zstd"}
_TABLES = {".arrow", ".csv", ".feather", ".orc", ".parquet", ".tsv", ".xls", ".xlsx"}
_STORES = {".db", ".duckdb", ".h5", ".hdf5", ".sqlite", ".sqlite3"}
_OBJECTS = {".npy", ".npz", ".pickle", ".pkl", ".pt", ".pth", ".toml", ".xml", ".yaml", ".yml"}
_OTHER_FORMATS = _COMPRESSED | _TABLES | _STORES | _OBJECTS

# A password may hold a `/`, as SQLAlchemy allows. A port followed by a path with a `@` is not a
# password, and neither is the `::` that chains fsspec's URLs.
_USER = re.compile(r"(?P<scheme>[\w+.-]+)://(?P<user>[^/:@\s]*)(?::(?!\d+/|:)\S*|[^/\s]*)@")
_SECRET = re.compile(
    r"(?<=[?&;])[^=&;\s]*(?:pass|pwd|secret|token|key|sig|odbc|credential|auth(?!or=))[^&;\s]*[&;]?",
    re.I,
)


def is_jsonl_path(path: str) -> bool:
    """Tell whether a bare path means a JSON Lines file, and not a TensorBoard directory.

    Only `.jsonl` always does. A run that is resumed may have a directory with one of the other
    suffixes, which release 0.1 made, and a URL can only be a directory.
    """
    if path.lower().endswith(".jsonl"):
        return True
    is_directory = "://" in path or os.path.isdir(os.path.expanduser(path))
    return _suffix(path) in _JSON_LINES and not is_directory


def has_jsonl_suffix(path: str) -> bool:
    return _suffix(path) in _JSON_LINES


def check_directory_name(path: str, context: SinkContext) -> None:
    suffix = _suffix(path)
    is_rotated = _suffix(os.path.splitext(path)[0]) in _JSON_LINES  # as `a.jsonl.1`
    if is_rotated or suffix in _JSON_LINES | _TEXT | _OTHER_FORMATS:
        context.warn_once(
            ("format", path),
            f"{path} is named like a {suffix} file, but it is written as a TensorBoard directory: "
            "for a file, use a local path that ends in .jsonl; for a directory, end it with /",
        )


def check_jsonl_name(path: str, context: SinkContext) -> None:
    if (suffix := _suffix(path)) in _OTHER_FORMATS:
        context.warn_once(
            ("format", path),
            f"{path} is named like a {suffix} file, but it is written as plain JSON Lines: "
            "end its name in .jsonl",
        )


def _suffix(path: str) -> str:
    """The suffix is empty if the path ends in a separator, and so plainly names a directory."""
    return os.path.splitext(path)[1].lower()


def without_passwords(text: str) -> str:
    """Remove secrets from URLs in the text. An HTTP URL also loses its user, often a token."""

    def public(match: re.Match[str]) -> str:
        scheme = match["scheme"]
        return f"{scheme}://" if scheme.startswith("http") else f"{scheme}://{match['user']}@"

    return _SECRET.sub("", _USER.sub(public, text)).rstrip("?&") if "://" in text else text
