"""One rank's seat on its communicator's page, and what it can see of its neighbours from there."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from typing import Any

from nccl import _pages
from nccl._waiting import wait_until
from nccl.core._engine.engine import HandleBase, Page, Seat, page_size
from nccl.core._engine.records import About, CallRecord

_PATIENCE = 10.0  # for a rank that is certain to answer, unless its process has stopped


class Fate(IntEnum):
    PRESENT = 0
    DESTROYED = 1
    ABORTED = 2
    EXITED = 3  # its process has ended by itself, with the communicator open
    DIED = 4


def fate_of(seat: Seat, descriptor: int) -> Fate:
    """`descriptor` is an opening of the seat's page, other than the one that holds its lock."""
    alive = not About.parse(seat.about).locks or _pages.is_held(descriptor, seat.number)
    fate = Fate(seat.fate)  # read second, since a rank writes it before it lets go of the lock
    if fate is Fate.PRESENT:
        return fate if alive else Fate.DIED
    # Other exit handlers than ours may still make calls.
    return Fate.PRESENT if fate is Fate.EXITED and alive else fate


class Seating:
    def __init__(self) -> None:
        #: Finds the page, and is the same on all ranks. With none, this rank shares no page.
        self.key: str | None = None
        #: The most ranks that may come.
        self.seats = 1
        self.about = About(pid=os.getpid())
        self._seat: Seat | None = None
        self._server: _pages.Server | None = None
        self._locks: list[int] = []  # one descriptor, or none; a list, since popping is atomic

    def take(self, handle: HandleBase) -> None:
        """Give the handle a seat. Where no page can be shared, that is on one of its own."""
        seat = None
        with suppress(OSError, ValueError):
            seat = self._take_shared(lambda: handle.closed)
        self._seat = seat = seat or Page(-1, 1).take_seat()
        assert seat
        handle.sit(seat)
        if handle.lent:
            handle.stop_counting()
        self.publish(id=handle.id, name=handle.name, rank=handle.rank, locks=bool(self._locks))

    def _take_shared(self, given_up: Callable[[], bool]) -> Seat | None:
        found: list[tuple[Page, int]] = []

        def found_page() -> bool:
            found.extend(filter(None, [self._fetch() or self._make()]))
            return bool(found) or given_up()

        wait_until(found_page, _PATIENCE)
        for page, descriptor in found:
            try:
                if seat := page.take_seat():
                    with suppress(OSError):  # its death will then go unnoticed
                        self._locks.append(_pages.hold(descriptor, seat.number))
                return seat
            finally:
                os.close(descriptor)
        return None

    def _fetch(self) -> tuple[Page, int] | None:
        if not self.key or (descriptor := _pages.fetch(self.key)) is None:
            return None
        page = None
        try:
            page = None if (mapped := Page(descriptor)).sealed else mapped
        finally:
            if page is None:
                os.close(descriptor)
        return page and (page, descriptor)

    def _make(self) -> tuple[Page, int] | None:
        """None if another rank has been quicker."""
        seats = self.seats if self.key else 1
        descriptor = _pages.create(page_size(seats))
        try:
            page = Page(descriptor, seats)
            self._server = _pages.Server(self.key, descriptor) if self.key and seats > 1 else None
        except OSError as error:
            os.close(descriptor)
            if error.errno == errno.EADDRINUSE:
                return None
            raise
        return page, descriptor

    def end_creation(self, made: bool) -> None:
        if made and self._seat:
            self._seat.page.seal()
        if server := self._server:
            self._server = None
            server.close()

    def publish(self, **facts: Any) -> None:
        self.about = self.about._replace(**facts)
        if self._seat:
            self._seat.about = self.about.text()

    def leave(self, fate: Fate) -> None:
        if self._seat:
            self._seat.fate = fate

    def release(self) -> None:
        """Give up the lock. The page stays mapped, for the handle's history."""
        with suppress(IndexError):
            os.close(self._locks.pop())

    def forget_in_child(self) -> None:
        """A child that kept the lock would make a dead rank look alive."""
        self.release()
        if self._seat:
            self._seat.page.forget()

    def neighbours(self) -> list[tuple[Seat, About]]:
        """The other ranks on the page."""
        own = self._seat
        seats = [seat for seat in own.page.seats if seat.number != own.number] if own else []
        return [(seat, About.parse(seat.about)) for seat in seats]

    def fate_of(self, seat: Seat) -> Fate:
        with suppress(IndexError, OSError):  # we have no lock, or have just let go of it
            return fate_of(seat, self._locks[0])
        return Fate.PRESENT

    def seats_by_rank(self) -> dict[int, Seat]:
        # After a split, a neighbour may learn its rank a moment later than we do.
        wait_until(
            lambda: all(a.rank >= 0 or self.fate_of(seat) for seat, a in self.neighbours()),
            _PATIENCE,
        )
        seats = {about.rank: seat for seat, about in self.neighbours()}
        return seats | {self.about.rank: self._seat} if self._seat else seats

    def laggards(self) -> list[Seat]:
        """The neighbours that have yet to make their part of some call of ours, slowest first."""
        own = self._seat
        if not (own and own.counted):
            return []

        def lags(seat: Seat) -> bool:
            (sent, received), theirs = own.transfers_with(seat), seat.transfers_with(own)
            return seat.turns < own.turns or theirs[1] < sent or theirs[0] < received

        others = [seat for seat in own.page.seats if seat.number != own.number and seat.counted]
        return sorted(filter(lags, others), key=lambda seat: seat.turns)

    def first_call_without(self, laggard: Seat) -> CallRecord | None:
        """Our first call of which that neighbour has not made its part, if the history has it."""
        assert self._seat
        rank, (sent, received) = About.parse(laggard.about).rank, laggard.transfers_with(self._seat)
        for call, turn, _ in self._seat.entries():
            if call.collective and turn > laggard.turns:
                return call
            if call.peer == rank and turn > (received if call.kind.startswith("send") else sent):
                return call
        return None

    def key_of_grown(self, given_up: Callable[[], bool]) -> str:
        """The key that the member with the unique id has published for the latest grow, or "".

        Every member comes to a grow, so we wait for that one, or for all who are on the page.
        """

        def keys() -> list[str | None]:
            """Each member's, or None for one that has yet to come."""
            # One whose ptr is lent may grow through that.
            others = [a for seat, a in self.neighbours() if seat.counted and not self.fate_of(seat)]
            grows = self.about.grows
            return [
                each.grown_key if each.grows == grows else None for each in (self.about, *others)
            ]

        wait_until(lambda: any(known := keys()) or None not in known or given_up(), None)
        return next(filter(None, keys()), "")
