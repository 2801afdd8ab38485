"""Phrases that several messages share."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

#: Follows advice to pass a copy, which would otherwise lose what is received into it.
COPY_BACK = "If the call writes to it, keep that copy and assign it back afterwards."

_SPELLED_OUT = 4
_MOST_RUNS = 8


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 1', 'ranks 1, 2' or 'ranks 0-6, 9', cut short in a large job."""
    numbers = sorted(ranks)
    runs = [[number] for number in numbers]
    if len(numbers) > _SPELLED_OUT:
        grouped = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
        runs = [[number for _, number in run] for _, run in grouped]
    names = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs[:_MOST_RUNS]]
    more = sum(map(len, runs[_MOST_RUNS:]))
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(names)}{f' and {more:,} more' * bool(more)}"


def printable(line: str) -> str:
    """Another process's text, made safe for a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)
