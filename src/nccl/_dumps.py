"""The file in which a process leaves the last calls of its communicators, and of their neighbours.

A process that is killed leaves none, but the ranks that share its page then tell of it in theirs.
"""

from __future__ import annotations

import collections
import json
import os
import time
from typing import Any, TypedDict

FORMAT = "nccl4py-dump"
VERSION = 2
PREFIX, SUFFIX = "nccl4py-", ".json"
#: The state of a rank of which version 1 had only the launcher's count.
TALLIED = "tally"
_HEAD_BYTES = 4096  # a dump begins with the name of its format


class Communicator(TypedDict):
    """One rank of one communicator."""

    id: str  # the same on all its ranks
    alias: str  # another id by which some of its ranks know it, or ""
    name: str  # its config's comm_name, or else its id
    rank: int  # -1 if it is not known yet, as nranks is then 0
    nranks: int
    job_rank: int | None  # by which the launcher knows the process
    host: str
    pid: int
    time: float  # when it stood so
    own: bool  # the rank tells of itself; otherwise a neighbour has read its seat
    state: str  # of its handle or, for a neighbour, "ready" or its fate
    error: str  # the first failure, if any
    quiet: float | None  # seconds since its last call began, if that is known
    counted: bool  # it has made no call that was not counted, through its ptr or by a graph
    collectives: int  # how many this rank has begun
    transfers: list[list[int]] | None  # each a peer, and how many sends and receives have begun
    calls: list[list[Any]]  # oldest first, each with the values of the dump's `fields`


class Dump(TypedDict):
    format: str
    version: int
    time: float
    reason: str  # "timeout", "failure", "difference" or "signal"
    fields: list[str]  # those of nccl.core.CallRecord
    communicators: list[Communicator]


class UnreadableDump(ValueError):
    """A file that is cut off, is no dump, or is of a later version."""


def write(folder: str, reason: str, fields: list[str], communicators: list[Communicator]) -> None:
    """Replace this process's dump in `folder`, whole or not at all."""
    dump = Dump(
        format=FORMAT,
        version=VERSION,
        time=time.time(),
        reason=reason,
        fields=fields,
        communicators=communicators,
    )
    host = os.uname().nodename.replace("/", "_")
    path = os.path.join(folder, f"{PREFIX}{host}-{os.getpid()}{SUFFIX}")
    partial = f"{path}.{os.urandom(4).hex()}.partial"  # several threads may write at once
    os.makedirs(folder, exist_ok=True)
    with open(partial, "x", encoding="utf-8") as file:
        try:
            file.write(json.dumps(dump, separators=(",", ":")))
            file.flush()
            os.replace(partial, path)
        except BaseException:
            os.unlink(partial)
            raise


def read(path: str) -> Dump:
    with open(path, "rb") as file:
        # The folder may also hold a profiler's traces, which can be far too large to read.
        head = file.read(_HEAD_BYTES)
        if head and FORMAT.encode() not in head:
            raise UnreadableDump(f"{path} is not a dump: remove it.")
        try:
            dump: Any = json.loads(head + file.read())
        except ValueError:
            raise UnreadableDump(f"{path} is cut off or damaged: copy it again.") from None
        except MemoryError:
            raise UnreadableDump(f"{path} is too large for the memory that is free.") from None
    if not isinstance(dump, dict) or dump.get("format") != FORMAT:
        raise UnreadableDump(f"{path} is not a dump: remove it.")
    if dump.get("version") == 1:
        dump["communicators"] = [_from_version_1(dump, each) for each in dump["communicators"]]
    elif dump.get("version") != VERSION:
        raise UnreadableDump(
            f"{path} has format version {dump.get('version')}, and this nccl4py reads up to "
            f"{VERSION}: use the release that wrote it, or a later one."
        )
    return Dump(**dump)


def _from_version_1(dump: dict[str, Any], entry: dict[str, Any]) -> dict[str, Any]:
    """It told of one process. With the reason "tally", it was the launcher's count for that."""
    added = {name: dump[name] for name in ("host", "pid", "time")}
    added |= {"alias": "", "job_rank": None, "own": True, "quiet": None, "counted": True}
    if dump["reason"] == TALLIED:
        added |= {"own": False, "state": TALLIED}
    calls = [dict(zip(dump["fields"], call, strict=True)) for call in entry["calls"]]
    transfers = None
    if added["own"] and (not calls or calls[0]["sequence"] == 1):  # the history is whole
        made = collections.Counter((call["kind"], call["peer"]) for call in calls)
        peers = {peer for _, peer in made if peer is not None}
        transfers = [[peer, made["send", peer], made["recv", peer]] for peer in peers]
    return entry | added | {"transfers": transfers}
