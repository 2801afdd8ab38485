"""How this process's communicators stand, and their neighbours: for dumps and for explanations."""

from __future__ import annotations

import os
import time
import weakref
from contextlib import suppress

from nccl import _dumps
from nccl.core._diagnostics.explain import findings, reading
from nccl.core._diagnostics.seating import Fate, Seating
from nccl.core._engine.differences import UNKNOWN_BALANCE
from nccl.core._engine.engine import HandleBase, Seat
from nccl.core._engine.records import About, CallRecord, partial_record
from nccl.core._engine.states import State

REPLAY = "the replay of a graph"
FEW_CALLS = 64  # of a neighbour, which is enough to place it


class SeatedHandle(HandleBase):
    """A handle as the diagnostics know it."""

    seating: Seating

    def part_in_balance(self) -> tuple[int, int]:
        """What this rank gives to `differences.is_balanced`."""
        return (self.unmatched, self.balance) if self.seat.counted else UNKNOWN_BALANCE


handles: weakref.WeakSet[SeatedHandle] = weakref.WeakSet()


def open_handles() -> list[SeatedHandle]:
    while True:
        with suppress(RuntimeError):  # another thread added a handle meanwhile
            return [handle for handle in handles if handle.state is not State.CLOSED]


def bare(about: About, host: str, collectives: int) -> _dumps.Communicator:
    """Another rank, of which little is known."""
    return _dumps.Communicator(
        id=about.id,
        alias=about.alias,
        name=about.name,
        rank=about.rank,
        nranks=about.nranks,
        job_rank=about.job_rank,
        host=host,
        pid=about.pid,
        time=time.time(),
        own=False,
        state="ready",
        error="",
        quiet=0.0,
        counted=True,
        collectives=collectives,
        transfers=[],
        calls=[],
    )


def of_seat(seat: Seat, about: About, fate: Fate, calls: list[CallRecord]) -> _dumps.Communicator:
    """A rank as its page shows it."""
    entry = bare(about, os.uname().nodename, seat.collectives)
    if seat.replaying:
        calls = [*calls, partial_record(kind=REPLAY, progress="in library")]
    if fate is not Fate.PRESENT:
        entry["state"] = fate.name.lower()
    entry["quiet"], entry["counted"], entry["calls"] = (
        seat.quiet,
        seat.counted,
        list(map(list, calls)),
    )
    entry["transfers"] = [
        [About.parse(peer.about).rank, *seat.transfers_with(peer)] for peer in seat.page.seats
    ]
    return entry


def of_handle(
    handle: SeatedHandle, error: str = "", most: int = FEW_CALLS
) -> list[_dumps.Communicator]:
    """Our own rank, and then each neighbour with its `most` last calls."""
    seating = handle.seating
    own = of_seat(handle.seat, seating.about, Fate.PRESENT, handle.history())
    own["id"], own["name"], own["own"], own["error"] = handle.id, handle.name, True, error
    own["rank"], own["nranks"], own["state"] = handle.rank, handle.nranks, handle.state.name.lower()
    own["transfers"] = [[rank, *counts] for rank, counts in handle.transfers().items()]
    neighbours = [
        of_seat(
            seat, about._replace(nranks=handle.nranks), seating.fate_of(seat), seat.history(most)
        )
        for seat, about in seating.neighbours()
    ]
    return [own, *neighbours]


def explain(stalled: SeatedHandle, remote: list[_dumps.Communicator]) -> list[str]:
    """Who keeps the handle waiting, as far as the pages and the word of `remote` ranks show."""
    entries = [*of_handle(stalled, most=1024), *remote]
    entries[0]["quiet"] = None
    for handle in open_handles():
        if handle is not stalled and handle.state is State.READY:
            entries += of_handle(handle)
    job = reading.Job()
    reading.add(job, entries)
    return findings.explain(job, live=True)
