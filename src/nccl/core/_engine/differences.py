"""The words for how the ranks' calls differ, from what each has left on the page."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

from nccl._wording import name_ranks
from nccl.core._engine.records import About, CallRecord

SAME_CALLS = "Make the same calls, in the same order, on every rank."
_SAME_ARRAYS = (
    "Give both sides arrays of one size, dtype and layout: pass a transposed one as its "
    ".contiguous() or ascontiguousarray(), and view() one of another dtype."
)
#: The part in `is_balanced` of a rank whose calls are not all counted.
UNKNOWN_BALANCE = 2**40, 0
_LOST = "a call that its history has lost"
_MOST_SIDES = 8


class Page(Protocol):
    @property
    def seats(self) -> Sequence[Seat]: ...


class Seat(Protocol):
    @property
    def page(self) -> Page: ...
    @property
    def about(self) -> str: ...
    def entries(self, most: int = ...) -> list[tuple[CallRecord, int, str]]: ...


def words_for(call: CallRecord, manner: str) -> str:
    """All that the ranks must agree on."""
    return f"{call._replace(where=None)}{manner}"


def collectives_of(seat: Seat, most: int = 1024) -> dict[int, str]:
    """The seat's last collectives that were compared, by turn."""
    entries = seat.entries(most)
    return {
        turn: words_for(call, manner) for call, turn, manner in entries if turn and call.collective
    }


def between(name: str, turn: int, calls: Mapping[int, Mapping[int, str]]) -> str:
    """For ranks whose digests differ at `turn`. `calls` has each rank's `collectives_of`."""
    turns = sorted({each for known in calls.values() for each in known if each <= turn})
    for each in turns:
        ranks_by_call = collections.defaultdict(list)
        for rank, known in calls.items():
            if each in known:
                ranks_by_call[known[each]].append(rank)
        if len(ranks_by_call) > 1:
            sides = sorted(ranks_by_call.items(), key=lambda side: (-len(side[1]), min(side[1])))
            lines = [f"  {name_ranks(ranks)}: {call}" for call, ranks in sides[:_MOST_SIDES]]
            remedy = _SAME_ARRAYS if any("(layout" in line for line in lines) else SAME_CALLS
            return "\n".join([f'the ranks differ on call {each:,} on "{name}":', *lines, remedy])
    own = next((known[turn] for known in calls.values() if turn in known), _LOST)
    return (
        f'the ranks differ on call {turn:,} on "{name}" ({own}): in its counts, or else in an '
        f"earlier call.\n{SAME_CALLS} NCCL4PY_CHECK=1 shows each rank's call and line."
    )


def in_collective(own: Seat, turn: int) -> str:
    ranks = [(About.parse(seat.about).rank, seat) for seat in own.page.seats]
    calls = {rank: collectives_of(seat) for rank, seat in ranks}
    return between(About.parse(own.about).name, turn, calls)


def in_transfer(own: Seat, peer: Seat, kind: str, turn: int) -> str:
    sender, receiver = (own, peer) if kind == "send" else (peer, own)
    source, dest = (About.parse(seat.about).rank for seat in (sender, receiver))

    def side(seat: Seat, kind: str, peer: int) -> str:
        for call, its_turn, manner in seat.entries():
            if its_turn == turn and call.peer == peer and call.kind.startswith(kind):
                return words_for(call, manner)
        return _LOST

    sent, received = side(sender, "send", dest), side(receiver, "recv", source)
    return (
        f"the ranks differ on send {turn:,} from rank {source} to rank {dest} on "
        f'"{About.parse(own.about).name}":\n  rank {source}: {sent}\n  rank {dest}: {received}\n'
        + _SAME_ARRAYS
    )


def in_pair(own: Seat, sender: tuple[int, int], receiver: tuple[int, int]) -> str:
    """For a call that is made of sends. Each side is a rank and its count."""
    (source, sent), (dest, expected) = sender, receiver
    call = own.entries(1)[0][0]
    place = f'the ranks differ on {call.kind} of {call.dtype} on "{About.parse(own.about).name}"'
    if sent == expected:
        return (
            f"{place}: either ranks {source} and {dest} have different layouts, or one has put a "
            f"send from {source} to {dest} before this call, and the other after it.\nPass arrays "
            "in C order, and make a send and its receive on the same side of this call."
        )
    return (
        f"{place}: rank {source} sends {sent:,} elements to rank {dest}, which expects "
        f"{expected:,}.\nMake each count that a rank expects equal to what it is sent."
    )


def is_balanced(parts: Iterable[Sequence[int]]) -> bool:
    """Whether the ranks' `unmatched` and `balance` leave no sign that a send differs from its recv.

    Nothing can be told while some send has yet to be received.
    """
    unmatched, balance = (sum(column) % 2**64 for column in zip(*parts, strict=True))
    return bool(unmatched) or not balance


def somewhere(name: str, turn: int) -> str:
    return (
        f'the ranks differ on "{name}": between two machines, on some collective before call '
        f"{turn:,}.\n{SAME_CALLS} NCCL4PY_CHECK=1 finds the call, and its line."
    )


def unbalanced(name: str) -> str:
    return (
        f'the ranks differ on "{name}": between two machines, what one rank has sent by send or '
        f"a call with counts is not what the other has received.\n{_SAME_ARRAYS}"
    )
