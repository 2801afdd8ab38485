"""Leaving this process's histories in NCCL4PY_DUMP_DIR, and its tallies with the launcher."""

from __future__ import annotations

import os
import sys
import weakref
from contextlib import suppress
from typing import TYPE_CHECKING

from nccl import _settings
from nccl._errors import RanksDiffer
from nccl.core._calls.records import CallRecord
from nccl.core._lifecycle.owner import Owned
from nccl.core._states import State

if TYPE_CHECKING:
    from nccl._dumps import Communicator

_FAILURES_KEPT = 64

links: weakref.WeakSet[Owned] = weakref.WeakSet()
# How many calls each link had begun at its failure, and how it stood then.
_at_failure: dict[weakref.ref[Owned], tuple[int, Communicator]] = {}


def open_links() -> list[Owned]:
    while True:
        with suppress(RuntimeError):  # another thread added a link meanwhile
            return [link for link in links if link.state is not State.CLOSED]


def _entry(link: Owned, error: str = "") -> Communicator:
    return {
        "id": link.id,
        "name": link.name,
        "rank": link.rank,
        "nranks": link.nranks,
        "state": link.state.name.lower(),
        "error": error,
        "collectives": link.collectives,
        "calls": [list(call) for call in link.history()],
    }


def after(link: Owned, error: BaseException) -> None:
    """Dump, unless this only follows from the link's last failure."""
    key = weakref.ref(link)
    if _settings.dump_folder() and _at_failure.get(key, (-1,))[0] != link.begun:
        _at_failure[key] = link.begun, _entry(link, f"{type(error).__name__}: {error}")
        for old in list(_at_failure)[:-_FAILURES_KEPT]:
            _at_failure.pop(old, None)
        kinds = {TimeoutError: "timeout", RanksDiffer: "difference", BaseException: "failure"}
        dump(next(reason for kind, reason in kinds.items() if isinstance(error, kind)))


def dump(reason: str) -> None:
    from nccl import _dumps

    folder = _settings.dump_folder()
    failures = dict(_at_failure)
    entries = {key: entry for key, (_, entry) in failures.items()}
    for link in open_links():
        if failures.get(key := weakref.ref(link), (-1,))[0] != link.begun:
            entries[key] = _entry(link)
    if folder and entries:
        try:
            fields = list(CallRecord._fields)
            _dumps.write(folder, _dumps.make(reason, os.getpid(), fields, list(entries.values())))
        except OSError as error:  # the failure that is being recorded matters more
            print(f"nccl4py: no dump was written to NCCL4PY_DUMP_DIR: {error}", file=sys.stderr)


def start_tally(link: Owned) -> None:
    """Have the launcher, if it asks, know the link's last collective however this process ends."""
    if folder := os.environ.get(_settings.TALLY_FOLDER):
        from nccl import _dumps

        with suppress(OSError):  # the job can do without
            path = _dumps.start_tally(folder, _entry(link), link.tally_in)
            weakref.finalize(link, _remove_tally, path, os.getpid()).atexit = False


def _remove_tally(path: str, maker: int) -> None:
    if os.getpid() == maker:
        with suppress(OSError):
            os.unlink(path)


os.register_at_fork(after_in_child=_at_failure.clear)
