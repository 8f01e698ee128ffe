"""One rank's connection to the store. A round is one read and one write, whatever the job's size.

Ranks form groups of neighbours, and the first of each group is its leader. A leader merges its
followers' messages into its own. The coordinator leads the first group, and reads the other
leaders. If one leaves or goes silent, the coordinator bypasses it, and reads its followers itself.
"""

import math
import pickle
import uuid
from collections import deque
from datetime import timedelta
from typing import NamedTuple

from asynclog.core.names import Names
from asynclog.device.torch_private import connect_again
from asynclog.distributed import messages
from asynclog.distributed.job import Job
from asynclog.distributed.messages import Message, Status, SummaryResult

_EMPTY = b"-"  # a slot always exists, or reading it would block
_SMALLEST_GROUP = 16
_MAX_MESSAGE_ENTRIES = 2**15  # 2 MiB: a value over 8 MiB breaks the connection
_MAX_BOARD_ENTRIES = 2**15
_SHORTEST_STORE_TIMEOUT_S = 10.0


class _Posted(NamedTuple):
    """A summary's result, as it stands on the board."""

    serial: int
    key: messages.Key
    entries: messages.Packed
    error: str | None


class Board(NamedTuple):
    run: str  # new for each logger, and so for each restart
    beat: int  # rises with each round, so that the board changes while the coordinator lives
    bypassed: frozenset[int]  # leaders whose groups the first rank reads by itself
    results: list[_Posted]


def group_size(world: int) -> int:
    """The square root keeps both the first rank's and a leader's share of the work small."""
    return max(_SMALLEST_GROUP, math.isqrt(world - 1) + 1)


def followers(rank: int, world: int) -> range:
    size = group_size(world)
    return range(0) if rank % size else range(rank + 1, min(rank + size, world))


class _Transport:
    """Made on the user's thread, and from then on used by the rank's own thread only."""

    def __init__(self, job: Job, names: Names) -> None:
        self.rank = job.index
        self.world = job.world
        self._job = job  # keeps its store alive: on the first rank, that may be the server
        timeout = timedelta(seconds=max(job.rank_timeout, _SHORTEST_STORE_TIMEOUT_S))
        self._store = connect_again(job.store, timeout)
        self._board_key = f"{job.prefix}/board"
        self._names = names
        self._silence_s = job.rank_timeout / 4  # after this long, the first rank bypasses a leader
        self._created: set[str] = set()

    def _slot(self, rank: int) -> str:
        return f"{self._job.prefix}/{rank}"

    def _read(self, keys: list[str]) -> list[bytes]:
        for key in keys:
            if key not in self._created:
                self._store.compare_set(key, "", _EMPTY)
                self._created.add(key)
        return list(self._store.multi_get(keys))

    def _open_mail(
        self, slots: list[str], contents: list[bytes], run: str
    ) -> tuple[list[Message], list[str]]:
        """The messages, and the slots to empty."""
        filled = {slot: data for slot, data in zip(slots, contents, strict=True) if data != _EMPTY}
        mail = (messages.decode(data, run, self._names) for data in filled.values())
        return [message for message in mail if message is not None], list(filled)

    def _write(self, key: str, value: bytes, emptied: list[str]) -> None:
        """In one call, which leaves little room for a leader to die between the two."""
        self._store.multi_set([key, *emptied], [value] + [_EMPTY] * len(emptied))


class PeerTransport(_Transport):
    """Of every rank but the first."""

    def __init__(self, job: Job, names: Names) -> None:
        super().__init__(job, names)
        self.heard_at = self._job.clock()  # from the first rank
        self._unsent: Message | None = None  # the rest of one that was too large for the store
        self._board: bytes | None = None
        self._alive = False  # the coordinator has been seen to be
        self._results_seen = 0
        self._messages_sent = 0

    def round(
        self, outbox: deque[Message], watermark: int, leaving: bool
    ) -> tuple[list[SummaryResult], bool]:
        """Send what is in the outbox. Gives new results, and whether all has been sent."""
        sources = [self._slot(rank) for rank in followers(self.rank, self.world)]
        began = self._job.clock()
        own, raw_board, *contents = self._read([self._slot(self.rank), self._board_key, *sources])
        # A board that was left by an earlier run never changes, so only a change is believed.
        if self._board is not None and raw_board not in (self._board, _EMPTY):
            self._alive, self.heard_at = True, self._job.clock()
        self._board = raw_board
        if not self._alive or raw_board == _EMPTY:
            return [], False
        board: Board = pickle.loads(raw_board)
        results = [
            SummaryResult(key, messages.unpack(entries, self._names), error)
            for serial, key, entries, error in board.results
            if serial > self._results_seen
        ]
        self._results_seen = max([self._results_seen, *(result.serial for result in board.results)])
        if own != _EMPTY:
            return results, False

        mail: list[Message] = []
        emptied: list[str] = []
        if self._unsent is None and self.rank not in board.bypassed:
            mail, emptied = self._open_mail(sources, contents, board.run)
        if self._job.clock() - began > self._silence_s / 2:
            # After such a stall the coordinator may have bypassed this leader, and be reading the
            # same slots. Leave the mail where it is, or it could count twice.
            mail, emptied = [], []
        if self._unsent is None:
            mail += [outbox.popleft() for _ in range(len(outbox))]
            self._unsent = messages.merge(mail, self._names)
            self._unsent.statuses[self.rank] = Status(watermark, self._results_seen, leaving)
        # Only the status that went with the message tells whether it holds all up to `watermark`.
        fresh = self._unsent.statuses[self.rank] == Status(watermark, self._results_seen, leaving)
        message, self._unsent = self._unsent.split(_MAX_MESSAGE_ENTRIES)
        self._messages_sent += 1
        message.sender, message.serial = self.rank, self._messages_sent
        encoded = messages.encode(message, board.run, self._names)
        self._write(self._slot(self.rank), encoded, emptied)
        return results, fresh and self._unsent is None

    @property
    def behind(self) -> bool:
        """Whether the next round should come soon."""
        return self._unsent is not None or not self._alive


class CoordinatorTransport(_Transport):
    """Of the first rank."""

    def __init__(self, job: Job, names: Names) -> None:
        super().__init__(job, names)
        self.behind = True  # the next round should come soon
        self._began = self._job.clock()
        self._run = uuid.uuid4().hex
        self._beat = 0
        self._leaders = range(group_size(self.world), self.world, group_size(self.world))
        self._heard_at = dict.fromkeys(self._leaders, self._began)
        self._bypassed_from: dict[int, float] = {}  # when it is safe to read the leader's group
        self._statuses: dict[int, Status] = {}
        self._results: deque[_Posted] = deque()
        self._serial = 0  # of the last result
        self._last_read: dict[int, int] = {}  # by sender: the serial of its last message

    def round(self, results: list[SummaryResult], listening: list[int]) -> Message:
        """Collect the mail, and keep results on the board until all `listening` have seen them."""
        now = self._job.clock()
        sources = [*followers(0, self.world), *self._leaders]
        for leader, safe_at in self._bypassed_from.items():
            if now >= safe_at:
                sources += followers(leader, self.world)
        slots = [self._slot(rank) for rank in sources]
        mail, emptied = self._open_mail(slots, self._read(slots), self._run)
        message = messages.merge(self._without_repeats(mail), self._names)
        self._statuses.update(message.statuses)
        self._watch_leaders(message, now)
        self._beat += 1
        posted = self._post(results, listening)
        board = Board(self._run, self._beat, frozenset(self._bypassed_from), posted)
        self._write(self._board_key, pickle.dumps(board), emptied)
        starting = len(self._statuses) < self.world - 1 and now - self._began < self._silence_s
        self.behind = starting or any(each.more for each in mail)
        return message

    def delete_keys(self) -> None:
        """Only once all peers have left: one that reads a missing key would block."""
        gone = [rank for rank, status in self._statuses.items() if status.gone]
        if len(gone) == self.world - 1:
            for key in (self._board_key, *map(self._slot, gone)):
                self._store.delete_key(key)

    def _without_repeats(self, mail: list[Message]) -> list[Message]:
        """A leader's message can come back to a slot that has been read and emptied.

        When a `multi_set` arrives in pieces, the store's server sets its first keys with each.
        """
        new = [each for each in mail if each.serial != self._last_read.get(each.sender)]
        self._last_read.update((each.sender, each.serial) for each in new)
        return new

    def _watch_leaders(self, message: Message, now: float) -> None:
        for leader in self._leaders:
            status = message.statuses.get(leader)
            if status is not None and status.gone:
                self._bypassed_from[leader] = now
            elif status is not None:
                self._heard_at[leader] = now
                self._bypassed_from.pop(leader, None)
            elif now - self._heard_at[leader] > self._silence_s:
                # The leader may be half-way through a round, and gets time to finish it first.
                self._bypassed_from.setdefault(leader, now + self._silence_s / 2)

    def _post(self, results: list[SummaryResult], listening: list[int]) -> list[_Posted]:
        for key, entries, error in results:
            self._serial += 1
            self._results.append(
                _Posted(self._serial, key, messages.pack(entries, self._names), error)
            )
        if self._results:
            seen = [self._statuses[r].results_seen if r in self._statuses else 0 for r in listening]
            seen_by_all = min(seen, default=self._serial)
            while self._results and self._results[0].serial <= seen_by_all:
                self._results.popleft()
        posted: list[_Posted] = []
        room = _MAX_BOARD_ENTRIES
        for result in self._results:
            room -= len(result.entries.names) + 1
            if room < 0 and posted:
                break
            posted.append(result)
        return posted
