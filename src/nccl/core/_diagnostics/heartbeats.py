"""Comparing calls between machines, for a `from_*` constructor's communicator and its children.

About twice a second, each rank tells a hub in rank 0's process how far it has got, with the digest
of its calls so far. The hub answers with what the slowest rank has said, which the others can
compare with their own past. It listens for UDP at the address and port in the unique id, where the
library has listened for TCP. Each datagram is signed with that id. A lost one is made up for by the
next, and if none arrives, `barrier` and the object calls still compare.
"""

from __future__ import annotations

import collections
import hmac
import json
import math
import os
import select
import socket
import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from nccl import _dumps
from nccl._waiting import Background, wait_until
from nccl.core._diagnostics import snapshots
from nccl.core._diagnostics.snapshots import SeatedHandle
from nccl.core._engine import differences
from nccl.core._engine.engine import Seat
from nccl.core._engine.records import About

_SHORTEST_PERIOD = 0.5
_MOST_PER_SECOND = 200  # for a communicator, since the hub takes the GIL from rank 0's program
_LAST_WORDS_SECONDS = 2.0
_MOST_UNANSWERED = 10  # after which a firewall is assumed, and not waited for
_CALLS_TOLD = 8
_SIGNATURE_BYTES = 32


class Beat(NamedTuple):
    about: About
    host: str
    turns: int  # how many collectives have been compared
    digest: int | None  # of those, as on the page
    last_calls: list[tuple[int, str]]
    #: Only in its last beat: its part of `differences.is_balanced`.
    balance: tuple[int, int] | None


class Message(NamedTuple):
    """From a rank, with its own beat; or from the hub, with those that are worth comparing."""

    id: str
    beats: list[Beat]
    difference: str | None
    #: From a rank: the hub is about to end. From the hub: this rank need wait no longer.
    farewell: bool


class _Socket:
    def __init__(self, secret: bytes, family: int) -> None:
        self.socket = socket.socket(family, socket.SOCK_DGRAM)
        self.socket.setblocking(False)
        self._secret = secret
        weakref.finalize(self, self.socket.close).atexit = False

    def _signed(self, text: bytes) -> bytes:
        return hmac.digest(self._secret, text, "sha256") + text

    def send(self, message: Message, address: Any) -> None:
        with suppress(OSError):
            self.socket.sendto(self._signed(json.dumps(message).encode()), address)

    def receive(self) -> Iterator[tuple[Message, Any]]:
        """What has come so far, and from where."""
        with suppress(OSError):
            for _ in range(10_000):  # a flood must not keep this thread
                datagram, address = self.socket.recvfrom(2**16)
                text = datagram[_SIGNATURE_BYTES:]
                if hmac.compare_digest(datagram, self._signed(text)):
                    comm_id, fields, *rest = json.loads(text)
                    beats = [Beat(About(*about), *others) for about, *others in fields]
                    yield Message(comm_id, beats, *rest), address


class _Hub:
    def __init__(self, secret: bytes, family: int, address: Any) -> None:
        self.stopped = False
        self._socket = _Socket(secret, family)
        self._socket.socket.bind(address)
        #: By communicator and rank, the latest message and where it came from.
        self._latest: dict[str, dict[int, tuple[Message, Any]]] = collections.defaultdict(dict)
        Background(self._serve).start(or_here=False)

    def _serve(self) -> None:
        readable = select.poll()
        readable.register(self._socket.socket, select.POLLIN)
        while not self.stopped:
            readable.poll(1000 * _SHORTEST_PERIOD)
            heard = collections.defaultdict(set)
            for message, address in self._socket.receive():
                latest, rank = self._latest[message.id], message.beats[0].about.rank
                if rank not in latest or not latest[rank][0].beats[0].balance:
                    latest[rank] = message, address
                heard[message.id].add(rank)
            for comm_id, ranks in heard.items():
                self._answer(comm_id, ranks)
            # An answer's cost grows with the job, so a large one's beats are taken in batches.
            time.sleep(min(0.25, 0.01 + sum(map(len, self._latest.values())) / 10_000))

    def _answer(self, comm_id: str, ranks: set[int]) -> None:
        latest = self._latest[comm_id]
        messages = [message for message, _ in latest.values()]
        beats = sorted((each.beats[0] for each in messages), key=lambda beat: beat.turns)
        closed = [beat for beat in beats if beat.balance]
        all_closed = len(closed) == beats[0].about.nranks
        difference = next(filter(None, (each.difference for each in messages)), None)
        if all_closed and not differences.is_balanced([b.balance for b in closed if b.balance]):
            difference = difference or differences.unbalanced(beats[0].about.name)
        slowest = [beat for beat in beats if beat.turns == beats[0].turns]
        told = [*_two_that_differ(slowest), *_two_that_differ(closed)]
        ending = any(each.farewell for each in messages)
        for rank in latest if difference or ending or all_closed else ranks:
            own, address = latest[rank]
            may_go = all_closed if own.farewell else ending or bool(own.beats[0].balance)
            self._socket.send(Message(comm_id, told, difference, may_go), address)
        if all_closed:
            del self._latest[comm_id]


def _two_that_differ(beats: list[Beat]) -> list[Beat]:
    """The first, and one with another digest: whoever differs from any differs from one of them."""
    return beats[:1] + [beat for beat in beats if beat.digest != beats[0].digest][:1]


class Link:
    """One rank's way to the hub. The children of the communicator `comm_id` share it."""

    def __init__(
        self, comm_id: str, rank: int, unique_id: bytes, family: int, address: Any
    ) -> None:
        self._address = address
        self._socket = _Socket(unique_id, family)
        self._heard: dict[str, Message] = {}
        self._sent_at: dict[str, float] = {}
        self._unanswered = 0
        self._serves = comm_id if rank == 0 else None
        if self._serves:
            hub = _Hub(unique_id, family, self._address)
            weakref.finalize(self, setattr, hub, "stopped", True).atexit = False

    def beat(self, handle: SeatedHandle, last: bool = False) -> None:
        """Compare with what has been heard, and send a beat if one is due."""
        page, now = handle.seat.page, time.monotonic()
        for message, _ in self._socket.receive():
            self._unanswered = 0
            if message.id in self._sent_at:
                self._heard[message.id] = message
        heard = self._heard.get(handle.id)
        if heard and (found := heard.difference or _compare(handle.seat, heard.beats)):
            page.post_difference(found)
        period = max(_SHORTEST_PERIOD, 0 if last else handle.nranks / _MOST_PER_SECOND)
        if now >= self._sent_at.get(handle.id, -math.inf) + period or page.difference:
            self._sent_at[handle.id], self._unanswered = now, self._unanswered + 1
            farewell = last and handle.id == self._serves
            own = Message(handle.id, [_beat_of(handle, last)], page.difference, farewell)
            self._socket.send(own, self._address)

    def last_beat(self, handle: SeatedHandle) -> None:
        """Before a destroy: give the ranks a moment to compare all of the handle's calls."""

        def may_go() -> bool:
            self.beat(handle, last=True)
            message = self._heard.get(handle.id)
            return bool(handle.seat.page.difference or (message and message.farewell))

        self._sent_at[handle.id] = -math.inf
        wait_until(may_go, _LAST_WORDS_SECONDS if self._unanswered < _MOST_UNANSWERED else 0)

    def forget(self, handle: SeatedHandle) -> None:
        self._sent_at.pop(handle.id, None)
        self._heard.pop(handle.id, None)

    def slowest(self, handle: SeatedHandle) -> list[_dumps.Communicator]:
        """The rank that is furthest behind, if it is behind this one and on another machine."""
        message = self._heard.get(handle.id)
        local = {about.rank for _, about in handle.seating.neighbours()} | {handle.rank}
        for beat in message.beats[:1] if message and handle.seat.counted else ():
            behind = handle.seat.turns - beat.turns
            if behind > 0 and beat.digest is not None and beat.about.rank not in local:
                return [snapshots.bare(beat.about, beat.host, handle.seat.collectives - behind)]
        return []


def _beat_of(handle: SeatedHandle, last: bool) -> Beat:
    seat, turns = handle.seat, handle.seat.turns
    calls = list(differences.collectives_of(seat, _CALLS_TOLD).items())
    digest = seat.page.digest_at(turns) if seat.counted else None
    balance = handle.part_in_balance() if last else None
    about = handle.seating.about
    return Beat(about, os.uname().nodename, turns, digest, calls, balance)


def _compare(own: Seat, beats: list[Beat]) -> str | None:
    about = About.parse(own.about)
    for beat in beats:
        comparable = beat.digest is not None and beat.turns <= own.turns
        if comparable and own.page.digest_at(beat.turns) not in (None, beat.digest):
            calls = {about.rank: differences.collectives_of(own)}
            calls[beat.about.rank] = dict(beat.last_calls)
            return differences.between(about.name, beat.turns, calls)
    return None
