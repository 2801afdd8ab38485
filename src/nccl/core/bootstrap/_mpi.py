"""Starting MPI through mpi4py, and the channel over it."""

from __future__ import annotations

import atexit
import importlib
import json
import sys
from collections.abc import Callable
from typing import Any

from nccl._errors import NcclInvalid
from nccl.core.bootstrap._channels import Deadline, Message, raise_if_failure

# MPI cannot cancel a collective: what an unfinished one writes to must live as long as MPI does.
_unfinished: list[object] = []


class MpiChannel:
    """An exchange by MPI's non-blocking calls, on a duplicate of the caller's communicator."""

    _RECORD_BYTES = 2048

    def __init__(self, comm: Any, deadline: Deadline) -> None:
        self._deadline = deadline
        deadline.awaited = f"all {comm.size} MPI ranks to join"
        self._comm, request = comm.Idup()
        self._idle = False
        self._finish(request)

    def _finish(self, request: Any, *buffers: object) -> None:
        self._idle = False
        try:
            while not request.Test():
                self._deadline.pause()
        except BaseException:
            _unfinished.append((self._comm, request, buffers))
            raise
        self._idle = True

    def _pack(self, message: Message) -> bytes:
        return json.dumps(message).encode().ljust(self._RECORD_BYTES)

    def agree(self, report: Message, decide: Callable[[list[Message]], Message]) -> Message:
        size = self._RECORD_BYTES
        mine, everyone = self._pack(report), bytearray(size * self._comm.size)
        self._finish(self._comm.Iallgather(mine, everyone), mine, everyone)
        return decide([json.loads(everyone[i : i + size]) for i in range(0, len(everyone), size)])

    def announce(self, failure: Message) -> None:
        record = self._pack(failure)
        for peer in range(self._comm.size):
            if peer != self._comm.rank:
                _unfinished.append((self._comm.Isend(record, peer), record))
        self._idle = False

    def check(self) -> None:
        if self._comm.Iprobe():
            record = bytearray(self._RECORD_BYTES)
            self._comm.Recv(record)
            self._idle = False  # More may follow, and must not reach a recycled communicator.
            raise_if_failure(json.loads(record))

    def close(self) -> None:
        if self._idle:
            self._comm.Free()


def import_mpi(vendor: str | None = None) -> Any:
    """mpi4py's MPI module, ready for use. With `vendor`, no other maker's MPI is started."""
    started_here = "mpi4py.MPI" not in sys.modules
    try:
        settings = importlib.import_module("mpi4py").rc
        # MPICH ends the process if it is started under Open MPI's mpirun, so look first.
        look_first = vendor and started_here and settings.initialize
        if look_first:
            settings(initialize=False, finalize=settings.finalize is not False)
        mpi = importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:  # RuntimeError: it found no MPI library.
        cause = str(error).partition("\n")[0]
        raise ImportError(f"mpi4py is not usable ({cause}): pip install mpi4py") from error
    if look_first and not mpi.Is_initialized():
        if (found := mpi.get_vendor()[0]) != vendor:
            raise ImportError(f"mpi4py uses {found}, not {vendor}: start with {found}'s mpirun")
        level = settings.thread_level if settings.threads else "single"
        mpi.Init_thread(getattr(mpi, f"THREAD_{level.upper()}"))
    if not mpi.Is_initialized() or mpi.Is_finalized():
        raise NcclInvalid("MPI is not running: make this call between MPI.Init and MPI.Finalize")
    if started_here:
        atexit.register(_abort_mpi_after_traceback)
    return mpi


def _abort_mpi_after_traceback() -> None:
    # The program did not ask for MPI, so its crash must not become a wait in MPI_Finalize.
    if getattr(sys, "last_value", None) is not None and not hasattr(sys, "ps1"):
        abort_mpi_at_exit()


def abort_mpi_at_exit() -> None:
    """If MPI is running, have this process's exit end the job and not wait for the others."""
    if "mpi4py.MPI" in sys.modules:
        importlib.import_module("mpi4py.run").set_abort_status(1)
