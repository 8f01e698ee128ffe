"""Names that a destination forbids are escaped here, so that no two names get the same key."""

import hashlib
import itertools
import re
from collections.abc import Callable, Iterator
from functools import lru_cache

from asynclog.limits import MAX_NAMES

_DIGEST_LENGTH = 16
_HASHED_START = 50  # characters. With the digest, even wide ones fit in a file name


def escaper(forbidden: str, max_length: int | None = None) -> Callable[[str], str]:
    """Return a function that writes each match of `forbidden` as `_x<its UTF-8 in hex>_`.

    Text that looks like such an escape is escaped too. A name that is then too long is
    cut, and ends in a hash of the whole.
    """
    pattern = re.compile(f"(?:{forbidden})|_(?=x(?:[0-9a-f]{{2}})*(?:_|$|{forbidden}))")

    @lru_cache(maxsize=MAX_NAMES)
    def escape(name: str) -> str:
        escaped = pattern.sub(lambda match: f"_x{match[0].encode().hex()}_", name)
        if max_length is None or len(escaped) <= max_length:
            return escaped
        return _hashed(escaped[: max_length - _DIGEST_LENGTH - 1], name)

    return escape


class EscapedNames:
    """This gives each name its key in one run: the name itself if allowed, else an escaped name.

    `has` tells whether the run already holds a key, so that a resumed run's curves continue under
    their existing keys. `renamed` is called with the name and the key whenever they differ.
    """

    def __init__(
        self,
        *,
        accepts: Callable[[str], bool],
        escape: Callable[[str], str],
        has: Callable[[str], bool],
        renamed: Callable[[str, str], None],
    ) -> None:
        self._accepts = accepts
        self._escape = escape
        self._has = has
        self._renamed = renamed
        self._keys: dict[str, str] = {}  # by name
        self._taken: set[str] = set()

    def key_of(self, name: str) -> str:
        if name not in self._keys:
            key = self._keys[name] = next(filter(self._is_free, self._candidates(name)))
            self._taken.add(key)
            if key != name:
                self._renamed(name, key)
        return self._keys[name]

    def escape_refused(self, is_refused: Callable[[str], bool]) -> bool:
        """Escape the names that the destination refused. Return False if there are none."""
        kept = [name for name, key in self._keys.items() if key == name != self._escape(name)]
        refused = list(filter(is_refused, kept))
        for name in refused:
            del self._keys[name]  # its key stays taken, so the next candidate is chosen
        return bool(refused)

    def flatten_refused(self, is_refused: Callable[[str], bool]) -> bool:
        """Replace refused keys with valid file names. Return False if no key changed."""
        changed = False
        for name, key in self._keys.items():
            flat = _hashed(self._escape(name)[:_HASHED_START].replace("/", "_"), name)
            if key != flat and is_refused(key):
                self._keys[name], changed = flat, True
                self._taken.add(flat)
                self._renamed(name, flat)
        return changed

    def _candidates(self, name: str) -> Iterator[str]:
        escaped = self._escape(name)
        # For when the escaped form is some other metric's own name, or is refused for its bytes.
        hashed = _hashed(escaped[:_HASHED_START], name)
        if escaped != name:
            yield from filter(self._has, (hashed, escaped))
        yield from filter(self._accepts, (name, escaped))
        yield hashed
        yield from (f"{hashed}-{number}" for number in itertools.count(2))

    def _is_free(self, key: str) -> bool:
        return key not in self._taken


def _hashed(start: str, name: str) -> str:
    return f"{start}-{hashlib.sha256(name.encode()).hexdigest()[:_DIGEST_LENGTH]}"
