"""Tracing the waits to their cause, and the words for it."""

from __future__ import annotations

import collections
import graphlib
from collections.abc import Iterable
from dataclasses import replace

from nccl._wording import name_ranks
from nccl.core._diagnostics.explain import waits
from nccl.core._diagnostics.explain.reading import Communicator, Job, Member, Process
from nccl.core._diagnostics.explain.waits import Wait

_MOST_LINES = 6
_MOST_CLAUSES = 4
_SECONDS_TO_GO_ON = 0.5  # one cause can fail several communicators within this


def explain(job: Job, live: bool = False) -> list[str]:
    """A few lines, the cause first. There are none if nobody waits and nothing differs.

    With `live`, the job is only what one machine can see, so a wait for nobody in it is left out.
    """
    lines: list[str] = []
    found: list[Wait] = []
    for communicator in job.communicators.values():
        if difference := _difference(communicator):
            lines.append(difference)
        else:
            found += filter(None, [waits.collective_wait(communicator)])
            found += waits.other_waits(communicator)
    found = [wait for wait in found if wait.is_stuck()]
    if live:
        found = [replace(wait, without_dump=[]) for wait in found if wait.absent or wait.gone]
    earlier = _got_over(found)
    found = [wait for wait in found if wait not in earlier]

    held: dict[Process, Wait] = {}
    for wait in reversed(found):
        held |= {member.process: wait for member, _ in wait.waiting}
    # What holds up each wait's absent ranks.
    causes = {
        wait: list({held[each.process]: None for each in wait.absent if each.process in held})
        for wait in found
    }
    circle = _circle({wait: [c for c in causes[wait] if c is not wait] for wait in found})
    if circle:
        names = list(dict.fromkeys(f'"{wait.communicator.name}"' for wait in circle))
        lines.append(
            f"Ranks wait for each other on {' and '.join(names[:_MOST_CLAUSES])}. Make these calls "
            "in an order that lets each be matched, or put them in one group."
        )
    in_circle = set(circle)
    found.sort(
        key=lambda w: (w not in in_circle, bool(causes[w]), not (w.absent or w.without_dump))
    )
    lines += [_describe(wait, held) for wait in found[:_MOST_LINES]]
    lines += [f"Earlier, {_describe(wait, {})}" for wait in list(earlier)[:_MOST_LINES]]
    if more := len(lines[_MOST_LINES:]) + len(found[_MOST_LINES:]):
        lines[_MOST_LINES:] = [f"There are {more:,} more such findings."]
    return lines


def _got_over(found: list[Wait]) -> dict[Wait, None]:
    """The waits that ended in errors, after which the same processes came to wait elsewhere."""
    latest: dict[Process, float] = collections.defaultdict(float)
    for wait in found:
        for member, _ in wait.waiting:
            latest[member.process] = max(latest[member.process], member.time)

    def is_over(wait: Wait) -> bool:
        failed = [member for member, _ in wait.waiting if member.error]
        return any(latest[each.process] > each.time + _SECONDS_TO_GO_ON for each in failed)

    return dict.fromkeys(filter(is_over, found))


def _circle(causes: dict[Wait, list[Wait]]) -> list[Wait]:
    try:
        graphlib.TopologicalSorter(causes).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def _name(communicator: Communicator, ranks: list[int]) -> str:
    """The ranks, with the numbers that their labels and logs have if those are others."""
    members = [communicator.members.get(rank) for rank in sorted(ranks)]
    in_job = [each.job_rank for each in members if each and each.job_rank is not None]
    if len(in_job) < len(ranks) or in_job == sorted(ranks):
        return name_ranks(ranks)
    return f"{name_ranks(ranks)} (job {name_ranks(set(in_job))})"


def _clauses(communicator: Communicator, said: Iterable[tuple[int, str]]) -> list[str]:
    """Each thing said of ranks, the commonest first. In "wait{s}", the s is for a single rank."""
    ranks_of = collections.defaultdict(list)
    for rank, words in said:
        ranks_of[words].append(rank)
    groups = sorted(ranks_of.items(), key=lambda group: (-len(group[1]), min(group[1])))
    clauses = [
        f"{_name(communicator, ranks)} {words.replace('{s}', 's' * (len(ranks) == 1), 1)}"
        for words, ranks in groups[:_MOST_CLAUSES]
    ]
    if rest := [rank for _, ranks in groups[_MOST_CLAUSES:] for rank in ranks]:
        clauses.append(f"others: {_name(communicator, rest)}")
    return clauses


def _place(communicator: Communicator, number: int | None) -> str:
    return f'{f"call {number:,} " if number else ""}on "{communicator.name}"'


def _first_line(error: str) -> str:
    return error.partition("\n")[0][:300].rstrip(".")


def _difference(communicator: Communicator) -> str | None:
    members = communicator.members.values()
    if number := waits.first_difference(communicator):
        calls = [(each.rank, call) for each in members if (call := each.collective(number))]
        sides = _clauses(communicator, ((rank, f"call{{s}} {call}") for rank, call in calls))
        return f"{_place(communicator, number)}: the ranks differ: {'; '.join(sides)}."
    # The check compares more than a history holds.
    refusal = next((each.error for each in members if each.error.startswith("RanksDiffer")), None)
    return refusal and " ".join(refusal.partition(": ")[2].split())


def _describe(wait: Wait, held: dict[Process, Wait]) -> str:
    missing = wait.absent + wait.gone
    said = [(member.rank, f"wait{{s}} in {call}") for member, call in wait.waiting]
    clauses = _clauses(wait.communicator, said)
    said = [(member.rank, _whereabouts(member, wait, held)) for member in missing]
    clauses += _clauses(wait.communicator, said)
    if len(missing) == 1:
        clauses[-1] += " (pid {1} on {0})".format(*missing[0].process)
    if wait.without_dump:
        clauses.append(f"{name_ranks(wait.without_dump)} left no dump")
    elif not missing:
        failed = [member for member, _ in wait.waiting if member.error]
        clauses.append("no rank is missing")
        # A timeout is a cause, and may say who was late. Most other errors are echoes.
        failed.sort(key=lambda member: ("Timeout" not in member.error[:20], member.time))
        for first in failed[:1]:
            clauses.append(f"rank {first.rank} got {_first_line(first.error)}")
    return f"{_place(wait.communicator, wait.number)}: {'; '.join(clauses)}."


def _whereabouts(member: Member, wait: Wait, held: dict[Process, Wait]) -> str:
    if member.held_in:
        return f"got no further than call {member.held_in.collective:,}"
    if (other := held.get(member.process)) and not member.fate:
        kind = other.waiting[0][1].kind
        return f"wait{{s}} instead in {kind}, {_place(other.communicator, other.number)}"
    if wait.number is None:
        words = f"{member.fate} without making" if member.fate else "did not make"
        words += " the matching call"
    elif member.begun:
        where, when = member.last and member.last.where, "in or " * (member.begun >= wait.number)
        words = f"{member.fate or 'stopped'} {when}after call {member.begun:,}"
        words += f" at {where}" * bool(where)
    else:
        words = f"{member.fate} before any collective" if member.fate else "made no collective"
    if wait.number is not None and not member.counted:
        words += ", not counting graphs and calls through its ptr"
    return f"{words}, with {_first_line(member.error)}" if member.error else words
