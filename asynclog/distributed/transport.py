"""A transport is one rank's connection to the store. A round is one read and at most one write.

Each rank has one key, which only that rank writes. A peer's key holds a merged message: its own,
and on a leader also those of some followers. The coordinator's key holds the coordinator state.

Every message counts exactly once, whatever the timing:

- A peer numbers its messages, and leaves each in its key until the coordinator has acknowledged
  it. So nothing is lost when a leader dies, and the coordinator can read the followers of a silent
  leader at any time.
- The coordinator takes a merged message only if each part is the next message of its rank.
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
from asynclog.distributed.messages import (
    Answer,
    Message,
    RankSet,
    Receipt,
    Refusal,
    Status,
    followers,
    leaders,
    ranks_in,
)

_EMPTY = b"-"  # a key must exist, or reading it would block
_MAX_MESSAGE_ENTRIES = 2**15  # 2 MiB
_MAX_MERGED_BYTES = 7 * 2**20  # a value over 8 MiB breaks the connection
_MAX_ANSWER_ENTRIES = 2**15  # in one coordinator state
_SHORTEST_STORE_TIMEOUT_S = 10.0

# A message's header has its sequence number, the number of the last answer that its rank has seen,
# and whether that rank is leaving the store for good. A plain tuple is much the quickest to pickle.
Header = tuple[int, int, bool]


class _MergedMessage(NamedTuple):
    run_id: str
    headers: dict[int, Header]  # by rank
    body: bytes


class _PackedAnswer(NamedTuple):
    number: int
    key: messages.Key
    packed: messages.Packed
    error: str | None
    highest_step: int


class _CoordinatorState(NamedTuple):
    run_id: str  # is new for each logger, and so for each restart
    heartbeat: int  # rises with each round, so that the state changes while the coordinator lives
    acknowledged_bytes: bytes
    receipt: Receipt
    answers: list[_PackedAnswer]

    @property
    def acknowledged(self) -> memoryview:
        """Return, by rank, the number of the last message that the coordinator has taken."""
        return memoryview(self.acknowledged_bytes).cast("I")


def _is_next(headers: dict[int, Header], acknowledged: memoryview) -> bool:
    return all(number == acknowledged[rank] + 1 for rank, (number, _, _) in headers.items())


class _Transport:
    """The user's thread makes it. Then the store thread owns it, and the worker only reads it."""

    def __init__(self, job: Job, names: Names) -> None:
        self.behind = True  # the next round should come soon
        self._job = job  # keeps its store alive: on the first rank, that may be the server
        timeout = timedelta(seconds=max(job.rank_timeout, _SHORTEST_STORE_TIMEOUT_S))
        self._store = connect_again(job.store, timeout)
        self._names = names
        self._created: set[str] = set()

    def _key(self, rank: int) -> str:
        return f"{self._job.prefix}/{rank}"

    def _read(self, ranks: list[int]) -> list[bytes]:
        keys = list(map(self._key, ranks))
        for key in keys:
            if key not in self._created:
                self._store.compare_set(key, "", _EMPTY)
                self._created.add(key)
        return list(self._store.multi_get(keys))

    def _write(self, value: _MergedMessage | _CoordinatorState) -> None:
        self._store.set(self._key(self._job.index), pickle.dumps(value))

    @staticmethod
    def _load_if_new(data: bytes, run_id: str, acknowledged: memoryview) -> _MergedMessage | None:
        """Skip what was already taken, and what an earlier run left, as keys survive a restart."""
        if data == _EMPTY:
            return None
        merged: _MergedMessage = pickle.loads(data)
        is_new = merged.run_id == run_id and _is_next(merged.headers, acknowledged)
        return merged if is_new else None


class PeerTransport(_Transport):
    def __init__(self, job: Job, names: Names) -> None:
        super().__init__(job, names)
        self.heartbeat = 0  # the coordinator's
        self.receipt = Receipt()
        self.delivered = Status()  # the last status that the coordinator has acknowledged
        self.has_left = False
        self._sources = [0, *followers(job.index, job.world)]
        self._first_state: bytes | None = None
        self._run_id: str | None = None
        self._answers_seen = 0
        self._message = Message()  # is in this rank's key
        self._number = 0  # of that message
        self._headers: dict[int, Header] = {}  # of all messages in this rank's key
        self._unsent: Message | None = None  # the rest of a message that was too large

    def round(self, queue: deque[Message], leaving: bool, refusals: list[Refusal]) -> list[Answer]:
        """Send the queued messages or, if `leaving`, the final message. Return the new answers."""
        raw_state, *raw_followers = self._read(self._sources)
        state = self._load_if_current(raw_state)
        if state is None:
            return []
        answers = [
            Answer(key, messages.unpack(packed, self._names, refusals), error, step)
            for number, key, packed, error, step in state.answers
            if number > self._answers_seen
        ]
        self._answers_seen = max([self._answers_seen, *(each.number for each in state.answers)])
        rank, run_id, acknowledged = self._job.index, state.run_id, state.acknowledged
        if acknowledged[rank] == self._number:
            self.delivered = self._message.statuses.get(rank, self.delivered)
            self._take_next_message(queue)
            # The final message is never sent again. It goes alone, so that it cannot be rejected.
            loaded = (self._load_if_new(data, run_id, acknowledged) for data in raw_followers)
            self._send(run_id, leaving, [] if leaving else [each for each in loaded if each])
            self.has_left = leaving
        elif not _is_next(self._headers, acknowledged):
            # The coordinator has read a follower directly, and so rejects this merged message.
            self._send(run_id, False, [])
        self.heartbeat, self.receipt = state.heartbeat, state.receipt
        return answers

    def _load_if_current(self, raw_state: bytes) -> _CoordinatorState | None:
        """Trust the state only after it has changed, as the state of an earlier run never does."""
        self._first_state = self._first_state or raw_state
        if raw_state == self._first_state:
            return None
        state: _CoordinatorState = pickle.loads(raw_state)
        if self._run_id is None and not state.acknowledged[self._job.index]:
            self._run_id = state.run_id
        return state if state.run_id == self._run_id else None

    def _take_next_message(self, queue: deque[Message]) -> None:
        """Make one message of the queue. Even an empty message shows that this rank is alive."""
        whole = self._unsent or messages.merge(
            [queue.popleft() for _ in range(len(queue))], self._names
        )
        # Names can be long, so the number of entries does not tell the size. A message takes at
        # most half of a key, so that a leader can always pass on one follower's beside its own.
        max_entries = _MAX_MESSAGE_ENTRIES
        while max_entries:
            self._message, self._unsent = whole.split(max_entries)
            if len(messages.encode(self._message, self._names)) <= _MAX_MERGED_BYTES // 2:
                break
            max_entries //= 2
        self._number += 1

    def _send(self, run_id: str, leaving: bool, from_followers: list[_MergedMessage]) -> None:
        """Write this rank's message, merged with as many followers' as fit. They take turns."""
        first = self._number % max(len(from_followers), 1)
        included = [
            (each.headers, messages.decode(each.body, self._names))
            for each in from_followers[first:] + from_followers[:first]
        ]
        while True:
            parts = [self._message, *(message for _, message in included)]
            merged = messages.merge(parts, self._names) if included else self._message
            body = messages.encode(merged, self._names)
            if len(body) <= _MAX_MERGED_BYTES or not included:
                break
            del included[len(included) // 2 :]
        self._headers = {self._job.index: (self._number, self._answers_seen, leaving)}
        for headers, _ in included:
            self._headers.update(headers)
        self.behind = merged.more or len(included) < len(from_followers)
        self._write(_MergedMessage(run_id, self._headers, body))


class Received(NamedTuple):
    """The coordinator has read this in one round."""

    messages: list[Message]
    senders: list[int]
    leaving: list[int]  # these ranks have sent their final message


class CoordinatorTransport(_Transport):
    def __init__(self, job: Job, names: Names) -> None:
        super().__init__(job, names)
        self._began = job.clock()
        self._silence_s = job.rank_timeout / 4  # after this long, a leader's group is read directly
        self._run_id = uuid.uuid4().hex
        self._heartbeat = 0
        self._acknowledged = np.zeros(job.world, np.uint32).data
        self._leader_heard_at = dict.fromkeys(leaders(job.world), self._began)
        self._left: set[int] = set()
        self._answers_seen: dict[int, int] = {}  # by rank, for all that have been heard from
        self._answers: deque[_PackedAnswer] = deque()
        self._answers_made = 0

    def round(self, answers: list[Answer], receipt: Receipt, listening: RankSet) -> Received:
        """Read the new messages, and write the coordinator state."""
        now, world = self._job.clock(), self._job.world
        sources = [*followers(0, world), *self._leader_heard_at]
        for leader, heard_at in self._leader_heard_at.items():
            if leader in self._left or now - heard_at > self._silence_s:
                sources += followers(leader, world)
        received = Received([], [], [])
        for source, data in zip(sources, self._read(sources), strict=True):
            if merged := self._load_if_new(data, self._run_id, self._acknowledged):
                self._take(merged, received)
                if source in self._leader_heard_at:
                    self._leader_heard_at[source] = now
        self._left.update(received.leaving)
        self._heartbeat += 1
        acknowledged, unseen = self._acknowledged.tobytes(), self._unseen(answers, listening)
        self._write(_CoordinatorState(self._run_id, self._heartbeat, acknowledged, receipt, unseen))
        starting = len(self._answers_seen) < world - 1 and now - self._began < self._silence_s
        self.behind = starting or any(each.more for each in received.messages)
        return received

    def delete_keys(self) -> None:
        """Delete the keys only if all peers have left, since reading a missing key blocks."""
        if len(self._left) == self._job.world - 1:
            for rank in range(self._job.world):
                self._store.delete_key(self._key(rank))

    def _take(self, merged: _MergedMessage, received: Received) -> None:
        received.messages.append(messages.decode(merged.body, self._names))
        received.senders.extend(merged.headers)
        for rank, (number, answers_seen, leaving) in merged.headers.items():
            self._acknowledged[rank], self._answers_seen[rank] = number, answers_seen
            if leaving:
                received.leaving.append(rank)

    def _unseen(self, new: list[Answer], listening: RankSet) -> list[_PackedAnswer]:
        """Add the new answers. Return those that a listening rank has not seen, as many as fit."""
        for key, entries, error, step in new:
            self._answers_made += 1
            packed = messages.pack(entries, self._names)
            self._answers.append(_PackedAnswer(self._answers_made, key, packed, error, step))
        if self._answers:
            seen = (self._answers_seen.get(rank, 0) for rank in ranks_in(listening))
            seen_by_all = min(seen, default=self._answers_made)
            while self._answers and self._answers[0].number <= seen_by_all:
                self._answers.popleft()
        unseen: list[_PackedAnswer] = []
        room = _MAX_ANSWER_ENTRIES
        for answer in self._answers:
            room -= answer.packed.size + 1
            if room < 0 and unseen:
                break
            unseen.append(answer)
        return unseen
