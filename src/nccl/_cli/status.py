"""``status``: show this user's running communicators on this machine, from their pages."""

from __future__ import annotations

import argparse
import contextlib
import os

from nccl import _dumps, _pages
from nccl._wording import printable
from nccl.core._diagnostics import seating, snapshots
from nccl.core._diagnostics.explain import findings, reading
from nccl.core._engine.engine import Page
from nccl.core._engine.records import About, CallRecord


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def main(args: argparse.Namespace) -> int:
    entries, unreadable = [], 0
    for descriptor in _pages.of_this_user():
        try:
            entries += _ranks_on(descriptor)
        except OSError:  # it is still being made
            pass
        except ValueError:
            unreadable += 1
        finally:
            os.close(descriptor)
    everything = reading.Job()
    reading.add(everything, entries)
    reading.settle_ids(everything)
    read = {(each["pid"], each["rank"], each["time"]): each for each in entries}
    lines = []
    for number, job in enumerate(reading.separate(everything), 1):
        lines.append(f"Job {number}")
        for communicator in job.communicators.values():
            members = sorted(communicator.members.items())
            ranks = [read[member.process[1], rank, member.time] for rank, member in members]
            lines += _table(communicator, ranks)
        lines += [f"  {line}" for line in findings.explain(job, live=True)]
    if unreadable:
        lines.append(f"Communicators of another release of nccl4py, not shown: {unreadable}.")
    print("\n".join(map(printable, lines)) or "You have no communicator open on this machine.")
    return 0


def _ranks_on(descriptor: int) -> list[_dumps.Communicator]:
    seats = [(seat, About.parse(seat.about)) for seat in Page(descriptor, writable=False).seats]
    return [
        snapshots.of_seat(seat, about, seating.fate_of(seat, descriptor), seat.history())
        for seat, about in seats
    ]


def _table(communicator: reading.Communicator, ranks: list[_dumps.Communicator]) -> list[str]:
    size, furthest = communicator.nranks, max(each["collectives"] for each in ranks)
    rows = [["rank", "job rank", "pid", "collectives", "behind", "last call"]]
    for each in ranks:
        behind = furthest - each["collectives"] if each["counted"] else 0
        numbers = each["rank"], each["job_rank"], each["pid"], f"{each['collectives']:,}"
        cells = ("-" if number is None else str(number) for number in numbers)
        rows.append([*cells, f"{behind:,}" if behind else "", _last_call(each)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    here = f", {len(ranks)} of them seen here" * (len(ranks) < size)
    return [
        f'  "{communicator.name}": {size:,} rank{"s" * (size > 1)}{here}',
        *("    " + "  ".join([*map(str.rjust, row[:-1], widths), row[-1]]) for row in rows),
    ]


def _last_call(entry: _dumps.Communicator) -> str:
    words = "none"
    with contextlib.suppress(IndexError):
        call = CallRecord(*entry["calls"][-1])
        words = f"{call}: {call.progress}"
    if fate := reading.FATES.get(entry["state"]):
        return f"{words}; the rank {fate}"
    return f"{words}, {entry['quiet']:.0f} s ago" if entry["calls"] else words
