"""This fake store behaves like `TCPStore`.

A write returns at once, and reaches the server later, but before that connection's next call. A
`multi_set` can arrive in pieces, and the server then sets its first keys again with each.
"""


class Connection:
    """`process.send` runs each piece of a write when it arrives. `process.reading` may raise."""

    def __init__(self, values, process):
        self._values = values
        self._process = process

    def clone(self):
        return self

    def set_timeout(self, timeout):
        pass

    def compare_set(self, key, expected, value):
        assert expected == ""
        self._values.setdefault(key, value)

    def multi_get(self, keys):
        values = [self._values[key] for key in keys]  # the real one would block on a missing key
        self._process.reading()
        return values

    def set(self, key, value):
        self.multi_set([key], [value])

    def multi_set(self, keys, values):
        pairs = list(zip(keys, values, strict=True))
        pieces = [pairs[: len(pairs) // 2], pairs] if len(pairs) > 1 else [pairs]
        self._process.send(*(lambda piece=piece: self._values.update(piece) for piece in pieces))

    def delete_key(self, key):
        self._values.pop(key, None)
