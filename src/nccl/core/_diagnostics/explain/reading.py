"""Reducing what is known of each rank to the little that an explanation needs."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nccl import _dumps
from nccl.core._engine.records import CallRecord, partial_record

#: A collective's number, and what all ranks must agree on.
Signature = tuple[Any, ...]
SIGNATURE = ("collective", "kind", "count", "dtype", "op", "root")
#: A rank is certainly held up in such a call. Of one that is "queued", nobody may have looked.
HELD = ("in library", "failed")
# A rank can finish these only if every rank has begun them.
_MEETINGS = ("allreduce", "allgather", "reduce_scatter", "alltoall", "allreduce_with_bias", "split")
_MEETINGS += ("barrier", "allgather_object", "allreduce_scalar")
_MOST_RANKS = 2**20
# Which fields of a call are numbers. The others are text.
_NUMBERS = ("sequence", "collective", "count", "root", "peer")

#: By its state, what became of a rank that tells nothing of itself any more.
FATES = {
    "died": "died",
    "exited": "exited",
    "destroyed": "destroyed its communicator",
    "aborted": "aborted its communicator",
    _dumps.TALLIED: "left no dump, and stopped",
}
WRAPPED = "wrapped"

Process = tuple[str, int]


@dataclass
class Member:
    """One rank of one communicator."""

    process: Process
    time: float
    rank: int
    job_rank: int | None
    own: bool
    fate: str | None
    error: str
    quiet: float | None
    counted: bool
    begun: int  # collectives
    #: Of its last collectives. Ranks that agree share one tuple. That of a call which was refused,
    #: and after which the rank went on, is its number alone.
    signatures: tuple[Signature, ...]
    last: CallRecord | None
    #: The first collective that it is held up in.
    held_in: CallRecord | None
    #: The last collective that it is known to have finished, and the last such meeting.
    finished: int
    met: int
    #: The last unfinished call of each kind and peer, among those that are not collectives.
    others: dict[tuple[str, int | None], CallRecord]
    #: By peer, how many sends and receives it has begun, if that is known.
    transfers: dict[int, tuple[int, int]] | None

    def transfers_with(self, peer: int) -> tuple[int, int] | None:
        if self.transfers is None or not self.counted:
            return None
        return self.transfers.get(peer, (0, 0) if self.own else None)

    def collective(self, number: int) -> CallRecord | None:
        for known in (self.held_in, self.last):  # These have the program's line too.
            if known and known.collective == number:
                return known
        index = number - self.signatures[0][0] if self.signatures else -1
        if not 0 <= index < len(self.signatures) or len(self.signatures[index]) == 1:
            return None
        return partial_record(**dict(zip(SIGNATURE, self.signatures[index], strict=True)))


@dataclass
class Communicator:
    name: str
    nranks: int
    members: dict[int, Member] = field(default_factory=dict)

    def add(self, member: Member) -> None:
        """Keep the better of two accounts of a rank."""
        known = self.members.setdefault(member.rank, member)
        if known.own == member.own:
            better = max(known, member, key=lambda each: each.time)
        else:
            own, seen = (known, member) if known.own else (member, known)
            # A dump of a failure says more than that the rank went on, perhaps to clean up.
            better = seen if seen.begun > own.begun and not own.error else own
        self.members[member.rank] = better


@dataclass
class Job:
    communicators: dict[str, Communicator] = field(default_factory=dict)
    times: list[float] = field(default_factory=list)
    #: For an id that only some ranks of a grown communicator have, the one that the others have.
    aliases: dict[str, str] = field(default_factory=dict)
    #: Wrapped communicators that are known to be several, since two processes have one rank.
    mixed: dict[str, list[Member]] = field(default_factory=dict)


def add(
    job: Job, entries: list[_dumps.Communicator], fields: Sequence[str] = CallRecord._fields
) -> None:
    """Add all of the entries or, if one is impossible, raise and add none."""
    # One whose rank is not known yet shows as a call of its parent's.
    entries = [each for each in entries if 0 <= each["rank"] < each["nranks"]]
    for entry, member in [(each, _member(each, list(fields))) for each in entries]:
        comm_id = str(entry["id"])
        new = Communicator(str(entry["name"]), entry["nranks"])
        communicator = job.communicators.setdefault(comm_id, new)
        if entry["alias"]:
            job.aliases[str(entry["alias"])] = comm_id
        rival = communicator.members.get(member.rank, member)
        if comm_id.startswith(WRAPPED) and rival.process != member.process:
            job.mixed.setdefault(comm_id, []).append(member)
        else:
            communicator.add(member)


def settle_ids(job: Job) -> None:
    """Join what is one communicator under two ids, and part what is several under one."""
    for alias, comm_id in sorted(job.aliases.items(), key=lambda pair: -len(pair[0])):
        for other in [each for each in job.communicators if f"{each}/".startswith(f"{alias}/")]:
            part = job.communicators.pop(other)
            whole = job.communicators.setdefault(comm_id + other.removeprefix(alias), part)
            for member in list(part.members.values()):
                whole.add(member)
    for comm_id, rivals in job.mixed.items():
        mixed = job.communicators.pop(comm_id)
        for member in [*mixed.members.values(), *rivals]:
            alone = Communicator(mixed.name, mixed.nranks, {member.rank: member})
            job.communicators[f"{comm_id} in {member.process}"] = alone


def separate(job: Job) -> list[Job]:
    """The sets of ranks that share no communicator, as those of two jobs do, the latest first."""
    leaders: dict[object, object] = {}

    def leader(key: object) -> object:
        while (above := leaders.setdefault(key, key)) != key:
            leaders[key] = key = leaders[above]
        return key

    for comm_id, communicator in job.communicators.items():
        # A child's id begins with that of the communicator from which it descends.
        origin = comm_id.partition("/")[0] or comm_id
        for key in (origin, *(member.process for member in communicator.members.values())):
            leaders[leader(key)] = leader(comm_id)
    jobs: dict[object, Job] = collections.defaultdict(Job)
    for comm_id, communicator in job.communicators.items():
        part = jobs[leader(comm_id)]
        part.communicators[comm_id] = communicator
        part.times += [member.time for member in communicator.members.values()]
    return sorted(jobs.values(), key=lambda part: -max(part.times, default=0))


def lost_a_peer(job: Job) -> set[int]:
    """The processes whose only failures were the library's, and so may follow from another's."""
    errors = collections.defaultdict(list)
    for communicator in job.communicators.values():
        for member in communicator.members.values():
            if member.own and member.error:
                errors[member.process[1]].append(member.error.partition(":")[0])
    return {pid for pid, kinds in errors.items() if set(kinds) <= {"NCCLError", "PeerFailure"}}


def _member(entry: _dumps.Communicator, fields: list[str]) -> Member:
    index, job_rank, quiet = operator.index, entry["job_rank"], entry["quiet"]
    # No date could be made of a later time.
    if index(entry["nranks"]) > _MOST_RANKS or not 0 <= entry["time"] < 2**35:
        raise ValueError
    transfers = entry["transfers"]
    member = Member(
        process=(str(entry["host"]), index(entry["pid"])),
        time=float(entry["time"]),
        rank=index(entry["rank"]),
        job_rank=None if job_rank is None else index(job_rank),
        own=bool(entry["own"]),
        fate=None if entry["own"] else FATES.get(entry["state"]),
        error=str(entry["error"]),
        quiet=None if quiet is None else float(quiet),
        counted=bool(entry["counted"]),
        begun=index(entry["collectives"]),
        transfers=None
        if transfers is None
        else {peer: (index(sent), index(received)) for peer, sent, received in transfers},
        **_summary(fields, entry["calls"]),
    )
    if member.fate:  # it waits no longer
        member.held_in, member.others = None, {}
    return member


@functools.lru_cache(256)
def _one_copy(signatures: tuple[Signature, ...]) -> tuple[Signature, ...]:
    return signatures


def _summary(fields: list[str], calls: list[list[Any]]) -> dict[str, Any]:
    """The fields of `Member` that follow from its calls."""

    def columns(*names: str) -> Any:
        return operator.itemgetter(*map(fields.index, names))

    number, kind, progress = map(columns, ("collective", "kind", "progress"))
    whole, kind_and_peer = columns(*CallRecord._fields), columns("kind", "peer")
    for name, values in zip(CallRecord._fields, zip(*map(whole, calls), strict=True), strict=False):
        if not set(map(type, values)) <= {int if name in _NUMBERS else str, type(None)}:
            raise TypeError(name)
    collectives = list(filter(number, calls))
    others = [call for call in calls if not number(call)] if len(calls) > len(collectives) else []

    held_in, finished, met = None, 0, 0
    for call in reversed(collectives):
        if progress(call) == "finished":
            finished = finished or number(call)
            if kind(call) in _MEETINGS:
                met = number(call)
                break
        elif progress(call) in HELD and not finished:
            held_in = call
    signature = columns(*SIGNATURE)
    signatures = tuple(
        (number(call),)
        if progress(call) == "failed" and number(call) < finished
        else signature(call)
        for call in collectives
    )
    return dict(
        signatures=_one_copy(signatures),
        last=CallRecord(*whole(collectives[-1])) if collectives else None,
        held_in=CallRecord(*whole(held_in)) if held_in else None,
        finished=finished,
        met=met,
        others={
            key: CallRecord(*whole(call))
            for key, call in dict(zip(map(kind_and_peer, others), others, strict=True)).items()
            if progress(call) in (*HELD, "queued")
        },
    )
