"""Watching, with no timeout, what a handle's other ranks are doing. The watchdog does the looking.

A rank that differs or has died is an error for those who wait for it. Any other long wait is only
explained, once.
"""

from __future__ import annotations

import math
import time
import weakref
from contextlib import suppress
from typing import TYPE_CHECKING, cast

from nccl import _waiting
from nccl._errors import REMOTE_ERROR, NCCLError, RanksDiffer
from nccl._wording import name_ranks, printable
from nccl.core._diagnostics import snapshots
from nccl.core._diagnostics.explain.reading import FATES
from nccl.core._diagnostics.heartbeats import Link
from nccl.core._diagnostics.seating import Fate
from nccl.core._engine import engine
from nccl.core._engine.records import About, in_words
from nccl.core._engine.states import State
from nccl.core._handle.timeouts import GRACE

if TYPE_CHECKING:
    from nccl.core._handle.handle import CommHandle

# Calls leave no event, so the GPU must be asked whether they have finished. That waits until it
# matters: until a sixth of the time to a notice has passed, or something is wrong.
_PART_BEFORE_ASKING = 6
_ANSWER_SECONDS = 0.5


class Lookout:
    def __init__(self, handle: CommHandle) -> None:
        self._weak_handle = weakref.ref(handle)
        self.link: Link | None = None
        self._awaited: object = None  # changes whenever the wait gets anywhere
        self._waited = self._in_own_call = self._in_replay = 0.0
        self._asked_about, self._since_asking = 0, 0.0  # the last call at that time
        self._has_failed = self._has_spoken = False
        self.broken = False

    @property
    def _handle(self) -> CommHandle:
        return cast("CommHandle", self._weak_handle())

    # Other machines.

    def link_to_other_machines(self, unique_id: bytes, family: int, address: object) -> None:
        with suppress(OSError):  # `barrier` and the object calls still compare
            self.link = Link(self._handle.id, self._handle.rank, unique_id, family, address)

    def _needed_link(self) -> Link | None:
        handle = self._handle
        return self.link if handle.identified and not handle.has_all_ranks_on_page else None

    def tell_other_machines(self) -> None:
        if link := self._needed_link():
            link.beat(self._handle)

    def compare_last_calls(self) -> None:
        if link := self._needed_link():
            link.last_beat(self._handle)
            self._handle.timekeeper.note_difference()

    def close(self) -> None:
        if link := self.link:
            self.link = None
            link.forget(self._handle)

    # What the others are doing.

    def absent_ranks(self) -> list[int]:
        return [About.parse(seat.about).rank for seat in self._handle.seating.laggards()]

    def stuck_call(self) -> int:
        """The number of the call to blame for a wait."""
        handle = self._handle
        with suppress(IndexError):
            last = handle.pending_work[0].last if handle.pending_work else handle.begun
            call = handle.seating.first_call_without(handle.seating.laggards()[0])
            if call and handle.finished < call.sequence <= last:
                return call.sequence
        return handle.oldest_unfinished

    def explanation(self) -> list[str]:
        handle, link = self._handle, self._needed_link()
        if not handle.identified:
            return []
        return list(map(printable, snapshots.explain(handle, link.slowest(handle) if link else [])))

    # Looking.

    def look(self, passed: float) -> None:
        handle = self._handle
        if self.broken or not handle.identified or handle.state >= State.ABORTING:
            return
        handle.seat.page.note_time()
        if handle.first_without_event:
            handle.ask_for_end()
        if not handle.closed:
            self.tell_other_machines()
        if handle.replays:
            handle.seat.replaying = handle.replays.is_in_same_replay()
            self._in_replay = self._in_replay + passed if handle.seat.replaying else 0.0
            handle.timekeeper.tick_replay(self._in_replay)
        if self._waits_for_nothing():
            self._awaited = None
        else:
            self._follow_wait(passed)

    def _waits_for_nothing(self) -> bool:
        handle = self._handle
        if handle.timekeeper.reported or handle.was_cut_short or handle.held_by_open_group:
            return True
        if handle.in_library:  # a shrink is the way out of a wait
            return any(call.kind == "shrink" for call in handle.history(handle.begun))
        on_gpu = handle.device >= 0 and handle.nranks > 1
        return not (on_gpu and (handle.launched > handle.finished or handle.seat.replaying))

    def _follow_wait(self, passed: float) -> None:
        handle, patience = self._handle, _waiting.SECONDS_BEFORE_NOTICE
        laggards = handle.seating.laggards()
        awaited = [(s.number, s.turns, s.transfers_with(handle.seat)) for s in laggards[:1]]
        awaited = awaited or handle.begun
        if awaited != self._awaited or (self._asked_about and not self._is_unfinished()):
            self._awaited, self._waited, self._asked_about = awaited, 0.0, 0
            self._has_failed = self._has_spoken = False
            self._in_own_call = 0.0
        else:
            self._in_own_call = self._in_own_call + passed if self._waits_in_own_call() else 0.0
            self._waited += passed
            self._since_asking += passed
        if handle.seat.replaying:
            self._waited = max(self._waited, self._in_replay)

        gone = self._gone({seat.number for seat in laggards}, self._in_own_call >= patience)
        if not self._asked_about:
            is_wrong = gone or handle.seat.page.difference
            if is_wrong or self._waited >= patience / _PART_BEFORE_ASKING:
                self._asked_about, self._since_asking = handle.begun, 0.0
                handle.ask_for_end()
        elif self._since_asking >= _ANSWER_SECONDS and not handle.hidden_by_capture:
            self._has_failed = self._has_failed or self._fail(gone)
            if self._waited >= patience and not (self._has_spoken or handle.pending_error):
                self._has_spoken = True
                _waiting.Background(self._speak).start()  # a full pipe must not keep the watchdog

    def _gone(self, laggards: set[int], at_length: bool) -> list[tuple[About, Fate]]:
        """The neighbours that have left, and without which our calls cannot finish."""
        seating = self._handle.seating
        if self._handle.device < 0:  # the host backend notices that by itself
            return []
        fates = [(seat, about, seating.fate_of(seat)) for seat, about in seating.neighbours()]
        gone = [(about, fate) for seat, about, fate in fates if fate and seat.number in laggards]
        if at_length and not laggards:
            # One that made all our calls may have been killed before they finished.
            peers = [call.peer for call in self._handle.history(self.stuck_call())[:1]]
            gone = [
                (about, fate)
                for _, about, fate in fates
                if fate not in (Fate.PRESENT, Fate.DESTROYED) and peers in ([None], [about.rank])
            ]
        return sorted(gone, key=lambda each: -each[1])  # a death is why others have left

    def _waits_in_own_call(self) -> bool:
        """If not, our calls may have finished long ago, and the GPU be busy with other work."""
        handle = self._handle
        with suppress(IndexError):
            if handle.pending_work[0].exact:
                return True
        return handle.in_library or handle.has_waiter or handle.state is State.DESTROYING

    def _fail(self, gone: list[tuple[About, Fate]]) -> bool:
        """Fail the handle, whose work is stuck, if that will stay so."""
        handle, timekeeper, asked_about = self._handle, self._handle.timekeeper, self._asked_about
        timekeeper.note_difference()
        if isinstance(handle.pending_error, RanksDiffer):
            timekeeper.fail(handle.pending_error, GRACE, bool)
            return True
        if handle.pending_error is not None or handle.device < 0:
            return False
        calls = handle.history(self.stuck_call())[:1]
        error = None if handle.in_library else handle.library_failure(calls)
        for about, fate in gone[:1]:
            who = f"rank {about.rank} (pid {about.pid}) {FATES[fate.name.lower()]}"
            error = handle.locate(NCCLError(REMOTE_ERROR, f"A call cannot finish: {who}."), calls)
            error.peer = about.rank
        if error:
            # Nothing wrong can be read meanwhile, so the program gets long to come and hear of it.
            patience = min(handle.timeout or math.inf, _waiting.SECONDS_BEFORE_NOTICE)
            weak = self._weak_handle
            timekeeper.fail(
                error, patience, lambda: cast("CommHandle", weak()).finished >= asked_about
            )
        return bool(error)

    def _speak(self) -> None:
        """Explain the wait, unless a neighbour has done so."""
        handle = self._handle
        # Ranks that wait for each other across communicators would all say the same.
        stalled = [
            each for each in snapshots.open_handles() if each is handle or _is_uneven(each.seat)
        ]
        first, *others = (each.seat.page for each in sorted(stalled, key=lambda each: each.id))
        if not first.claim_stall():
            time.sleep(_ANSWER_SECONDS)  # in which the rank that has it claims the others too
            if not handle.seat.page.claim_stall():
                return
        for page in others:
            page.claim_stall()
        lines = "\n  ".join(self.explanation() or [self._own_account()])
        _waiting.say(f"still waiting after {self._waited:.0f} s: {lines}")

    def _own_account(self) -> str:
        handle = self._handle
        call = in_words(handle.history(self.stuck_call())[:1])
        seen = {handle.rank, *(about.rank for _, about in handle.seating.neighbours())}
        hint = "Look for two communicators that are used in different orders, or a slow GPU"
        if unseen := set(range(handle.nranks)) - seen:
            hint = f"{name_ranks(unseen)} cannot be seen from this machine".capitalize()
        return printable(f"this is {handle.title}{call}. No rank is seen to be behind. {hint}.")

    def _is_unfinished(self) -> bool:
        """Whether something shows that the calls which were asked about are still under way."""
        handle = self._handle
        if handle.returned < self._asked_about or handle.seat.replaying or handle.wants_end:
            return True
        if handle.in_flight:  # only one who waits asks the library whether that is still so
            return handle.has_waiter
        awaited = min(self._asked_about, handle.launched)
        return bool(handle.pending_work) and handle.finished < awaited


def _is_uneven(own: engine.Seat) -> bool:
    return any(seat.turns != own.turns and seat.quiet > GRACE for seat in own.page.seats)
