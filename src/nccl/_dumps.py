"""The file in which a process leaves the last calls of its communicators."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable
from typing import Any, TypedDict

FORMAT = "nccl4py-dump"
VERSION = 1
PREFIX, SUFFIX = "nccl4py-", ".json"


class Communicator(TypedDict):
    """One rank of one communicator."""

    id: str  # the same on all its ranks
    name: str  # its config's comm_name, or else its id
    rank: int  # -1 if it is not known yet, as nranks is then 0
    nranks: int
    state: str
    error: str  # the first failure, if any
    collectives: int  # how many this rank has begun
    calls: list[list[Any]]  # oldest first, each with the values of the dump's `fields`


class Dump(TypedDict):
    format: str
    version: int
    host: str
    pid: int
    time: float
    reason: str  # "timeout", "failure", "difference" or "signal"
    fields: list[str]  # those of nccl.core.CallRecord
    communicators: list[Communicator]


class UnreadableDump(ValueError):
    """A file that is cut off, is no dump, or is of a later version."""


def write(folder: str, reason: str, fields: list[str], communicators: list[Communicator]) -> str:
    """Replace this process's dump in `folder`, whole or not at all, and return its path."""
    host, pid = os.uname().nodename, os.getpid()
    dump = Dump(
        format=FORMAT,
        version=VERSION,
        host=host,
        pid=pid,
        time=time.time(),
        reason=reason,
        fields=fields,
        communicators=communicators,
    )
    path = os.path.join(folder, f"{PREFIX}{host.replace('/', '_')}-{pid}{SUFFIX}")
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
    return path


def read(path: str, parse: Callable[[bytes], Any] = json.loads) -> Dump:
    with open(path, "rb") as file:
        text = file.read()
    try:
        dump: Any = parse(text)
    except ValueError:
        ours = FORMAT.encode() in text[:40] or not text
        problem = "is cut off or damaged: copy it again" if ours else "is not a dump: remove it"
        raise UnreadableDump(f"{path} {problem}.") from None
    if not isinstance(dump, dict) or dump.get("format") != FORMAT:
        raise UnreadableDump(f"{path} is not a dump: remove it.")
    if dump.get("version") != VERSION:
        raise UnreadableDump(
            f"{path} has format version {dump.get('version')}, and this nccl4py reads {VERSION}: "
            "use the release that wrote it, or a later one."
        )
    return Dump(**dump)
