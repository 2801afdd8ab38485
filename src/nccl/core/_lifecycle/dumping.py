"""Writing this process's histories to NCCL4PY_DUMP_DIR."""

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
# How each link stood at its first failure, which says more than what came of that.
_at_failure: dict[tuple[str, int], Communicator] = {}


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
    """Dump, if this is the first that has gone wrong with the link."""
    if _settings.dump_folder() and (link.id, link.rank) not in _at_failure:
        _at_failure[link.id, link.rank] = _entry(link, f"{type(error).__name__}: {error}")
        for key in list(_at_failure)[:-_FAILURES_KEPT]:
            _at_failure.pop(key, None)
        kinds = {TimeoutError: "timeout", RanksDiffer: "difference", BaseException: "failure"}
        dump(next(reason for kind, reason in kinds.items() if isinstance(error, kind)))


def dump(reason: str) -> None:
    from nccl import _dumps

    folder = _settings.dump_folder()
    entries = {(link.id, link.rank): _entry(link) for link in open_links()} | _at_failure
    if folder and entries:
        try:
            _dumps.write(folder, reason, list(CallRecord._fields), list(entries.values()))
        except OSError as error:  # the failure that is being recorded matters more
            print(f"nccl4py: no dump was written to NCCL4PY_DUMP_DIR: {error}", file=sys.stderr)


os.register_at_fork(after_in_child=_at_failure.clear)
