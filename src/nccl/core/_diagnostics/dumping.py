"""Leaving this process's histories in NCCL4PY_DUMP_DIR."""

from __future__ import annotations

import os
import weakref

from nccl import _dumps, _settings
from nccl._errors import RanksDiffer
from nccl._waiting import say
from nccl.core._diagnostics import snapshots
from nccl.core._diagnostics.snapshots import SeatedHandle
from nccl.core._engine.records import CallRecord

_FAILURES_KEPT = 64

# How many calls each handle had begun at its failure, and how it stood then.
_at_failure: dict[weakref.ref[SeatedHandle], tuple[int, list[_dumps.Communicator]]] = {}


def after(handle: SeatedHandle, error: BaseException) -> None:
    """Dump, unless this only follows from the handle's last failure."""
    key = weakref.ref(handle)
    if _settings.dump_folder() and _at_failure.get(key, (-1,))[0] != handle.begun:
        words = f"{type(error).__name__}: {error}"
        _at_failure[key] = handle.begun, snapshots.of_handle(handle, words)
        for old in list(_at_failure)[:-_FAILURES_KEPT]:
            _at_failure.pop(old, None)
        kinds = {TimeoutError: "timeout", RanksDiffer: "difference", BaseException: "failure"}
        dump(next(reason for kind, reason in kinds.items() if isinstance(error, kind)))


def dump(reason: str) -> None:
    folder = _settings.dump_folder()
    failures = dict(_at_failure)
    by_handle = {key: entries for key, (_, entries) in failures.items()}
    for handle in snapshots.open_handles():
        if failures.get(key := weakref.ref(handle), (-1,))[0] != handle.begun:
            by_handle[key] = snapshots.of_handle(handle)
    if folder and (entries := [entry for each in by_handle.values() for entry in each]):
        try:
            _dumps.write(folder, reason, list(CallRecord._fields), entries)
        except OSError as error:  # the failure that is being recorded matters more
            say(f"no dump was written to NCCL4PY_DUMP_DIR: {error}")


os.register_at_fork(after_in_child=_at_failure.clear)
