"""Finding, in one communicator, the calls that ranks wait in and the ranks that they wait for."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from dataclasses import dataclass

from nccl.core._diagnostics.explain.reading import HELD, Communicator, Member
from nccl.core._engine.records import CallRecord, partial_record

_PARTNERS = {"send": "recv", "recv": "send"}
_PARTNERS |= {f"{kind}_object": f"{other}_object" for kind, other in _PARTNERS.items()}
# In a healthy job, ranks are a few calls apart at any moment, but not for this many seconds.
_STUCK_SECONDS = 2
# On a GPU, a rank can queue more calls behind the one that is stuck than its history holds.
_FORGOTTEN = partial_record(kind="a call that its history has lost")


@dataclass(eq=False)
class Wait:
    communicator: Communicator
    #: The collective's number; None for any other call.
    number: int | None
    waiting: list[tuple[Member, CallRecord]]
    #: Ranks that have not made their part of the call, and those of which nothing is known.
    absent: list[Member]
    without_dump: list[int]

    def is_stuck(self) -> bool:
        """Whether this is more than the snapshot of a job that is getting on."""
        involved = [member for member, _ in self.waiting] + self.absent + self.gone
        return any(
            each.error or each.fate or each.quiet is None or each.quiet >= _STUCK_SECONDS
            for each in involved
        )

    @property
    def gone(self) -> list[Member]:
        """Ranks that began their part of a collective, and may not have lived to finish it."""
        number, members = self.number, self.communicator.members.values()
        if number is None or self.absent:
            return []
        return [each for each in members if each.fate and each.finished < number <= each.begun]


def first_difference(communicator: Communicator) -> int | None:
    """The number of the first collective that two ranks made differently."""
    counted = [each for each in communicator.members.values() if each.counted]
    histories = {id(each.signatures): each.signatures for each in counted}
    forms = collections.Counter(form[0] for form in set().union(*histories.values()) if form[1:])
    return min((number for number, count in forms.items() if count > 1), default=None)


def _without_dump(communicator: Communicator) -> list[int]:
    return [rank for rank in range(communicator.nranks) if rank not in communicator.members]


def collective_wait(communicator: Communicator) -> Wait | None:
    """The first collective that cannot end."""
    members, without_dump = communicator.members.values(), _without_dump(communicator)
    furthest = max((each.begun for each in members), default=0)
    numbers = [each.begun + 1 for each in members if not each.held_in and each.begun < furthest]
    if without_dump or not numbers:
        # A rank can fail in a call that others have finished, when it hears of a later failure.
        met = max((each.met for each in members), default=0)
        held = [each.held_in.collective or 0 for each in members if each.held_in]
        numbers += [number for number in held if number > met] or held
    if not numbers and (without_dump or any(each.fate for each in members)):
        numbers = [furthest]
    number = min(numbers, default=0)
    waiting = [
        (each, each.collective(number) or _FORGOTTEN)
        for each in members
        if each.begun >= number > each.finished and each.last and each.last.progress != "captured"
        if not each.fate
    ]
    # Some calls let a rank run ahead, so that it is held up only in a later one.
    waiting = waiting or [(each, each.held_in) for each in members if each.held_in]
    waiting = waiting or [
        (each, each.last)
        for each in members
        if each.begun > number > 0
        and each.last
        and each.last.progress == "queued"
        and not each.fate
    ]
    absent = [each for each in members if each.begun < number]
    return Wait(communicator, number, waiting, absent, without_dump) if waiting else None


def other_waits(communicator: Communicator) -> Iterator[Wait]:
    """Sends and receives that their peers have not matched, and steps such as init."""
    steps = collections.defaultdict(list)
    for member in communicator.members.values():
        for (kind, peer), call in member.others.items():
            if kind not in _PARTNERS or peer is None:
                if call.progress in HELD:
                    steps[kind].append((member, call))
            elif (partner := communicator.members.get(peer)) is None:
                if call.progress in HELD:
                    yield Wait(communicator, None, [(member, call)], [], [peer])
            elif not _is_matched(member, call, partner):
                yield Wait(communicator, None, [(member, call)], [partner], [])
            elif kind == "send" and call.progress in HELD:
                other = partner.others.get(("recv", member.rank))
                if other and (call.count, call.dtype) != (other.count, other.dtype):
                    yield Wait(communicator, None, [(member, call), (partner, other)], [], [])
    for waiting in steps.values():
        there = {member.rank for member, _ in waiting}
        absent = [each for each in communicator.members.values() if each.rank not in there]
        yield Wait(communicator, None, waiting, absent, _without_dump(communicator))


def _is_matched(member: Member, call: CallRecord, partner: Member) -> bool:
    own, theirs = member.transfers_with(partner.rank), partner.transfers_with(member.rank)
    if own and theirs:
        return theirs[1] >= own[0] if call.kind.startswith("send") else theirs[0] >= own[1]
    return (_PARTNERS[call.kind], member.rank) in partner.others or call.progress not in HELD
