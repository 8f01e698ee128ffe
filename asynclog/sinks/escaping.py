"""Names for destinations that forbid some, mapped so that no two names become one."""

import hashlib
import re
from collections.abc import Callable
from functools import lru_cache

from asynclog.limits import MAX_NAMES

_DIGEST_LENGTH = 16


def escaper(forbidden: str, max_length: int | None = None) -> Callable[[str], str]:
    """A function that writes each match of `forbidden` as `_x<its UTF-8 in hex>_`.

    Whatever could be taken for such an escape is escaped too. A name that is then too long is
    cut, and ends in a hash of the whole.
    """
    pattern = re.compile(f"(?:{forbidden})|_(?=x(?:[0-9a-f]{{2}})*(?:_|$|{forbidden}))")

    @lru_cache(maxsize=MAX_NAMES)
    def escape(name: str) -> str:
        escaped = pattern.sub(lambda match: f"_x{match[0].encode().hex()}_", name)
        if max_length is None or len(escaped) <= max_length:
            return escaped
        digest = hashlib.sha256(name.encode()).hexdigest()[:_DIGEST_LENGTH]
        return f"{escaped[: max_length - _DIGEST_LENGTH - 1]}-{digest}"

    return escape
