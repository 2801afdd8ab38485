"""What is remembered of a call, and the words for it."""

import json
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

_OPS = ("SUM", "PROD", "MAX", "MIN", "AVG")
_lines: dict[str, str] = {}


class CallRecord(NamedTuple):
    """One call in `Communicator.history`. A field that does not apply to its kind is None."""

    #: Its number among this rank's calls on the communicator, from 1.
    sequence: int
    #: Its number among the collectives, which is the same on every rank.
    collective: int | None
    #: The method's name. An object call is several collectives, each of which has its name.
    kind: str
    #: The elements in the buffer or, where that is split among the ranks, in one rank's block.
    count: int | None  # pyright: ignore[reportIncompatibleMethodOverride]
    dtype: str | None
    #: "SUM" and the like, or "custom".
    op: str | None
    root: int | None
    peer: int | None
    #: "in library", "queued" on a stream, "captured" in a graph, "finished" or "failed".
    progress: str
    #: The program's file and line, with NCCL4PY_CHECK=1.
    where: str | None

    def __str__(self) -> str:
        words = self.kind
        if self.dtype:
            words += f" of {'' if self.count is None else f'{self.count:,} '}{self.dtype}"
        if self.op:
            words += f", op {self.op}"
        if self.root is not None:
            words += f", root {self.root}"
        if self.peer is not None:
            words += f", peer {self.peer}"
        return f"{words}, at {self.where}" if self.where else words


def partial_record(**known: Any) -> CallRecord:
    return CallRecord._make(map(known.get, CallRecord._fields))


class About(NamedTuple):
    """Who sits in a seat of the page."""

    id: str = ""  # of the communicator, and the same on all its ranks
    name: str = ""
    rank: int = -1
    nranks: int = 0  # 0 until the communicator has been made
    pid: int = 0
    job_rank: int | None = None
    #: Its process holds the seat's lock, which so shows whether that is alive.
    locks: bool = False
    #: An id by which only some of its ranks know it, after a grow.
    alias: str = ""
    #: How many grows it has begun, and the new one's key if it knows that.
    grows: int = 0
    grown_key: str = ""

    def text(self) -> str:
        return json.dumps(self._replace(name=self.name[:100]), ensure_ascii=False)

    @classmethod
    def parse(cls, text: str) -> "About":
        """A blank one if the seat's rank has yet to write it, or is doing so."""
        try:
            return cls(*json.loads(text))
        except (ValueError, TypeError):
            return cls()


def op_name(code: int) -> str:
    return _OPS[code] if 0 <= code < len(_OPS) else "custom"


def calling_line() -> str:
    """The program's own line, as a string that lives for ever."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("nccl."):
        frame = frame.f_back
    line = f"{frame.f_code.co_filename}:{frame.f_lineno}"
    return _lines.setdefault(line, line)


def in_words(calls: Sequence[CallRecord], place: tuple[int, int] | None = None) -> str:
    """The end of a sentence on the `calls` in which an error came, at `place` in their group."""
    if place:
        return f", in call {place[0]:,} of its group's {place[1]:,}: {calls[0]}"
    if len(calls) > 1:
        more = "; and so on" if len(calls) > 3 else ""
        return f", in a group of {len(calls):,} calls: {'; '.join(map(str, calls[:3]))}{more}"
    return f", in call {calls[0].sequence:,}: {calls[0]}" if calls and calls[0].sequence else ""
