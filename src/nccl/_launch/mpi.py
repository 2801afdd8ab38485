"""Starting MPI through mpi4py, and the channel over it."""

from __future__ import annotations

import atexit
import contextlib
import importlib
import json
import math
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from nccl._errors import NcclInvalid
from nccl._launch.channels import (
    SECONDS_BEFORE_NOTICE,
    Channel,
    Deadline,
    Decide,
    Message,
    raise_if_failure,
)
from nccl._waiting import resolve_timeout

# MPI cannot cancel a collective: what an unfinished one writes to must live as long as MPI does.
_unfinished: list[object] = []
# Whether mpi4py was imported here, with MPI's start held back.
_ours_to_start = False

# Its input closes if the rank ends first.
_TIMEKEEPER = """
import os, select, signal, sys
rank = os.getppid()
signal.signal(signal.SIGINT, signal.SIG_IGN)
limit, patience = min(float(sys.argv[1]), 1e9), float(sys.argv[2])
if patience < limit and not select.select([0], [], [], patience)[0]:
    limit -= patience
    os.write(2, f"{sys.argv[3]}\\n".encode())
if not select.select([0], [], [], limit)[0]:
    try:
        os.write(2, f"{sys.argv[4]}\\n".encode())
    finally:
        os.kill(rank, signal.SIGKILL)
"""


class MpiChannel(Channel):
    """An exchange by MPI's non-blocking calls, on a duplicate of the caller's communicator."""

    _RECORD_BYTES = 4096

    def __init__(self, comm: Any, deadline: Deadline) -> None:
        self._deadline = deadline
        deadline.awaited = f"all {comm.size} MPI ranks to join"
        self._comm, request = comm.Idup()
        self._idle = False
        self._finish(request)

    def _finish(self, request: Any, *buffers: object) -> None:
        self._idle = False
        try:
            self._deadline.poll(request.Test)
        except BaseException:
            _unfinished.append((self._comm, request, buffers))
            raise
        self._idle = True

    def _pack(self, message: Message) -> bytes:
        return json.dumps(message).encode().ljust(self._RECORD_BYTES)

    def agree(self, report: Message, decide: Decide) -> Message:
        size, leads = self._RECORD_BYTES, self._comm.rank == 0
        mine, reports = self._pack(report), bytearray(size * self._comm.size * leads)
        self._finish(self._comm.Igather(mine, reports if leads else None), mine, reports)
        verdicts, verdict = None, bytearray(size)
        if leads:
            decided = decide(
                [json.loads(reports[i : i + size]) for i in range(0, len(reports), size)]
            )
            verdicts = b"".join(map(self._pack, decided))
        self._finish(self._comm.Iscatter(verdicts, verdict), verdicts, verdict)
        return json.loads(verdict)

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


def import_mpi(timeout: float | None) -> Any:
    """mpi4py's MPI module, ready for use. MPI is started here unless the program sees to that."""
    global _ours_to_start
    try:
        settings = importlib.import_module("mpi4py").rc
        if "mpi4py.MPI" not in sys.modules and settings.initialize:
            _import_without_starting(settings)
            _ours_to_start = True
            atexit.register(_abort_mpi_after_traceback)
        mpi = importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:  # RuntimeError: it found no MPI library.
        cause = str(error).partition("\n")[0]
        raise ImportError(f"mpi4py is not usable ({cause}): pip install mpi4py") from error
    if _ours_to_start and not mpi.Is_initialized():
        _check_that_it_suits_the_launcher(mpi)
        level = settings.thread_level if settings.threads else "single"
        with _killed_after(timeout):
            mpi.Init_thread(getattr(mpi, f"THREAD_{level.upper()}"))
    if not mpi.Is_initialized() or mpi.Is_finalized():
        raise NcclInvalid("MPI is not running: make this call between MPI.Init and MPI.Finalize")
    return mpi


def _import_without_starting(settings: Any) -> None:
    initialize, finalize = settings.initialize, settings.finalize
    settings(initialize=False, finalize=finalize is not False)
    try:
        importlib.import_module("mpi4py.MPI")
    finally:
        settings(initialize=initialize, finalize=finalize)


def _check_that_it_suits_the_launcher(mpi: Any) -> None:
    """An MPI that cannot talk to the launcher ends the process, or takes it for the only rank."""
    name, version = mpi.get_vendor()
    if name == "Open MPI":
        by_pmi_only = "PMI_RANK" in os.environ and "PMIX_RANK" not in os.environ
        # Before version 5 it could be built for Slurm's PMI, though never for MPICH's mpirun.
        if by_pmi_only and (version[0] >= 5 or "MPI_LOCALRANKID" in os.environ):
            raise NcclInvalid(
                "mpi4py uses Open MPI, which needs PMIx: start with Open MPI's mpirun or "
                "srun --mpi=pmix"
            )
    elif "PMI_RANK" not in os.environ:
        # MPICH's version text has its build options. Under srun, others may find PMIx at run time.
        by_pmix = "OMPI_COMM_WORLD_RANK" in os.environ or (
            name == "MPICH" and "PMIX_RANK" in os.environ
        )
        build = mpi.Get_library_version().lower()
        by_pals = "cray" in build and "PALS_APINFO" in os.environ
        if by_pmix and "pmix" not in build and not by_pals:
            raise NcclInvalid(
                f"mpi4py uses {name}, which needs PMI: start with {name}'s mpirun or "
                "srun --mpi=pmi2"
            )


@contextlib.contextmanager
def _killed_after(timeout: float | None) -> Iterator[None]:
    """Limit MPI's start. It holds the GIL and cannot be left, so another process keeps time."""
    seconds = None
    with contextlib.suppress(NcclInvalid):  # The ranks hear of a bad timeout once MPI runs.
        seconds = resolve_timeout(timeout)
    seconds = math.inf if seconds is None else seconds
    notice = f"nccl4py: this rank has waited {SECONDS_BEFORE_NOTICE:g} s for all ranks to start MPI"
    message = (
        f"nccl4py: timed out after {seconds:g} s waiting for all ranks to start MPI, which only "
        "killing this rank can end. Check that every rank is running and makes this call, or "
        "allow a longer timeout"
    )
    command = [sys.executable, "-I", "-S", "-c", _TIMEKEEPER]
    command += [str(seconds), str(SECONDS_BEFORE_NOTICE), notice, message]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as timekeeper:
        try:
            yield
        finally:
            timekeeper.kill()


def _abort_mpi_after_traceback() -> None:
    # The program did not ask for MPI, so its crash must not become a wait in MPI_Finalize.
    if getattr(sys, "last_value", None) is not None and not hasattr(sys, "ps1"):
        abort_mpi_at_exit()


def abort_mpi_at_exit() -> None:
    """If MPI is running, have this process's exit end the job and not wait for the others."""
    if "mpi4py.MPI" in sys.modules:
        importlib.import_module("mpi4py.run").set_abort_status(1)
