"""One rank's connection to the store. A round is one read and at most one write.

Every key has one writer, and every message counts exactly once, whatever the timing:

- A peer numbers its messages, and leaves each in its key until the coordinator's board says that
  it has been taken. So nothing is lost with a leader, and the coordinator can read the followers
  of a silent one at any time.
- A bundle is what stands in a key: one message, or a leader's merged with some of its followers'.
  The coordinator takes a bundle only if every message in it is the next one of its rank.
"""

import pickle
import uuid
from collections import deque
from datetime import timedelta
from typing import NamedTuple

import numpy as np

from asynclog.core.names import Names
from asynclog.device.torch_private import connect_again
from asynclog.distributed import messages
from asynclog.distributed.job import Job
from asynclog.distributed.messages import Message, Refusal, Status, SummaryResult, Verdict
from asynclog.distributed.tree import followers, leaders

_EMPTY = b"-"  # a key must exist, or reading it would block
_MAX_MESSAGE_ENTRIES = 2**15  # 2 MiB
_MAX_BUNDLE_BYTES = 7 * 2**20  # a value over 8 MiB breaks the connection
_MAX_BOARD_ENTRIES = 2**15
_SHORTEST_STORE_TIMEOUT_S = 10.0

# Of one message: its number, the last result that its rank has seen, and whether that rank is gone,
# which means that it will not touch the store again. A plain tuple is much the quickest to pickle.
Label = tuple[int, int, bool]


class _Bundle(NamedTuple):
    run: str
    labels: dict[int, Label]  # by rank
    message: bytes


class _Posted(NamedTuple):
    """A summary's result, as it stands on the board."""

    serial: int
    key: messages.Key
    entries: messages.Packed
    error: str | None
    highest_step: int


class _Board(NamedTuple):
    run: str  # new for each logger, and so for each restart
    beat: int  # rises with each round, so that the board changes while the coordinator lives
    acknowledged: bytes  # see `taken`
    verdict: Verdict
    results: list[_Posted]

    @property
    def taken(self) -> memoryview:
        """By rank, the number of its last message that the coordinator has taken."""
        return memoryview(self.acknowledged).cast("I")


def _is_next(labels: dict[int, Label], taken: memoryview) -> bool:
    return all(serial == taken[rank] + 1 for rank, (serial, _, _) in labels.items())


class _Transport:
    """Made on the user's thread. The rank's own thread then uses it, and the worker only reads."""

    def __init__(self, job: Job, names: Names) -> None:
        self.behind = True  # the next round should come soon
        self._job = job  # keeps its store alive: on the first rank, that may be the server
        timeout = timedelta(seconds=max(job.rank_timeout, _SHORTEST_STORE_TIMEOUT_S))
        self._store = connect_again(job.store, timeout)
        self._names = names
        self._created: set[str] = set()

    def _key(self, rank: int) -> str:
        """The coordinator's key holds the board."""
        return f"{self._job.prefix}/{rank}"

    def _read(self, ranks: list[int]) -> list[bytes]:
        keys = list(map(self._key, ranks))
        for key in keys:
            if key not in self._created:
                self._store.compare_set(key, "", _EMPTY)
                self._created.add(key)
        return list(self._store.multi_get(keys))

    def _write(self, value: _Bundle | _Board) -> None:
        self._store.set(self._key(self._job.index), pickle.dumps(value))

    @staticmethod
    def _new_bundle(data: bytes, run: str, taken: memoryview) -> _Bundle | None:
        """Not one of an earlier run, as keys survive a restart."""
        if data == _EMPTY:
            return None
        bundle: _Bundle = pickle.loads(data)
        return bundle if bundle.run == run and _is_next(bundle.labels, taken) else None


class PeerTransport(_Transport):
    """Of every rank but the first."""

    def __init__(self, job: Job, names: Names) -> None:
        super().__init__(job, names)
        self.beat = 0  # the coordinator's
        self.verdict = Verdict()
        self.delivered = Status()  # the last one that the coordinator has taken
        self.has_left = False
        self._sources = [0, *followers(job.index, job.world)]
        self._first_board: bytes | None = None
        self._run: str | None = None
        self._results_seen = 0
        self._serial = 0
        self._message = Message()  # the one with that number
        self._unsent: Message | None = None  # the rest of one that was too large for the store
        self._labels: dict[int, Label] = {}  # of the bundle in this rank's key

    def round(
        self, outbox: deque[Message], leaving: bool, refusals: list[Refusal]
    ) -> list[SummaryResult]:
        """Send what is in the outbox or, if `leaving`, a last word. Gives the new results."""
        raw_board, *contents = self._read(self._sources)
        board = self._believe(raw_board)
        if board is None:
            return []
        results = [
            SummaryResult(key, messages.unpack(entries, self._names, refusals), error, step)
            for serial, key, entries, error, step in board.results
            if serial > self._results_seen
        ]
        self._results_seen = max([self._results_seen, *(each.serial for each in board.results)])
        rank, taken = self._job.index, board.taken
        if taken[rank] == self._serial:
            self.delivered = self._message.statuses.get(rank, self.delivered)
            self._next_message(outbox)
            # Nobody acknowledges the last word, so it goes alone, where nothing can spoil it.
            mail = (
                [] if leaving else [self._new_bundle(each, board.run, taken) for each in contents]
            )
            self._send(board.run, leaving, [bundle for bundle in mail if bundle])
            self.has_left = leaving
        elif not _is_next(self._labels, taken):
            # The coordinator has read a follower itself, and so will never take this bundle.
            self._send(board.run, False, [])
        self.beat, self.verdict = board.beat, board.verdict
        return results

    def _believe(self, raw_board: bytes) -> _Board | None:
        """A board that was left by an earlier run never changes, so only a change is believed."""
        self._first_board = self._first_board or raw_board
        if raw_board == self._first_board:
            return None
        board: _Board = pickle.loads(raw_board)
        if self._run is None and not board.taken[self._job.index]:
            self._run = board.run
        return board if board.run == self._run else None

    def _next_message(self, outbox: deque[Message]) -> None:
        """An empty one still shows that this rank is alive."""
        whole = self._unsent or messages.merge(
            [outbox.popleft() for _ in range(len(outbox))], self._names
        )
        # Names can be long, so the entries alone do not tell the size. Two messages fit any bundle.
        max_entries = _MAX_MESSAGE_ENTRIES
        while max_entries:
            self._message, self._unsent = whole.split(max_entries)
            if len(messages.encode(self._message, self._names)) <= _MAX_BUNDLE_BYTES // 2:
                break
            max_entries //= 2
        self._serial += 1

    def _send(self, run: str, gone: bool, mail: list[_Bundle]) -> None:
        """This rank's message, with as much of the mail as fits. The followers take turns."""
        turn = self._serial % max(len(mail), 1)
        opened = [
            (bundle.labels, messages.decode(bundle.message, self._names))
            for bundle in mail[turn:] + mail[:turn]
        ]
        while True:
            parts = [self._message, *(message for _, message in opened)]
            merged = messages.merge(parts, self._names) if opened else self._message
            encoded = messages.encode(merged, self._names)
            if len(encoded) <= _MAX_BUNDLE_BYTES or not opened:
                break
            del opened[len(opened) // 2 :]
        self._labels = {self._job.index: (self._serial, self._results_seen, gone)}
        for labels, _ in opened:
            self._labels.update(labels)
        self.behind = merged.more or len(opened) < len(mail)
        self._write(_Bundle(run, self._labels, encoded))


class Mail(NamedTuple):
    """What one round has brought the coordinator."""

    messages: list[Message]
    heard: list[int]  # the ranks that they are from
    gone: list[int]


class CoordinatorTransport(_Transport):
    """Of the first rank."""

    def __init__(self, job: Job, names: Names) -> None:
        super().__init__(job, names)
        self._began = job.clock()
        self._silence_s = job.rank_timeout / 4  # after this long, a leader's group is read directly
        self._run = uuid.uuid4().hex
        self._beat = 0
        self._taken = np.zeros(job.world, np.uint32).data
        self._heard_at = dict.fromkeys(leaders(job.world), self._began)
        self._gone: set[int] = set()
        self._results_seen: dict[int, int] = {}  # by rank, for all that have been heard from
        self._results: deque[_Posted] = deque()
        self._serial = 0  # of the last result

    def round(self, results: list[SummaryResult], verdict: Verdict, listening: list[int]) -> Mail:
        """Collect the mail, and keep results on the board until all `listening` have seen them."""
        now, world = self._job.clock(), self._job.world
        sources = [*followers(0, world), *self._heard_at]
        for leader, heard_at in self._heard_at.items():
            if leader in self._gone or now - heard_at > self._silence_s:
                sources += followers(leader, world)
        mail = Mail([], [], [])
        for source, data in zip(sources, self._read(sources), strict=True):
            if bundle := self._new_bundle(data, self._run, self._taken):
                self._take(bundle, mail)
                if source in self._heard_at:
                    self._heard_at[source] = now
        self._gone.update(mail.gone)
        self._beat += 1
        posted = self._post(results, listening)
        self._write(_Board(self._run, self._beat, self._taken.tobytes(), verdict, posted))
        starting = len(self._results_seen) < world - 1 and now - self._began < self._silence_s
        self.behind = starting or any(each.more for each in mail.messages)
        return mail

    def delete_keys(self) -> None:
        """Only once all peers have left: one that reads a missing key would block."""
        if len(self._gone) == self._job.world - 1:
            for rank in range(self._job.world):
                self._store.delete_key(self._key(rank))

    def _take(self, bundle: _Bundle, mail: Mail) -> None:
        mail.messages.append(messages.decode(bundle.message, self._names))
        mail.heard.extend(bundle.labels)
        for rank, (serial, results_seen, gone) in bundle.labels.items():
            self._taken[rank], self._results_seen[rank] = serial, results_seen
            if gone:
                mail.gone.append(rank)

    def _post(self, results: list[SummaryResult], listening: list[int]) -> list[_Posted]:
        for key, entries, error, step in results:
            self._serial += 1
            self._results.append(
                _Posted(self._serial, key, messages.pack(entries, self._names), error, step)
            )
        if self._results:
            seen = (self._results_seen.get(rank, 0) for rank in listening)
            seen_by_all = min(seen, default=self._serial)
            while self._results and self._results[0].serial <= seen_by_all:
                self._results.popleft()
        posted: list[_Posted] = []
        room = _MAX_BOARD_ENTRIES
        for result in self._results:
            room -= result.entries.size + 1
            if room < 0 and posted:
                break
            posted.append(result)
        return posted
