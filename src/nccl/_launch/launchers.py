"""What the launchers' environment variables say about this process."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nccl._errors import NcclInvalid

FOLDER_VARIABLE = "NCCL4PY_RENDEZVOUS_DIR"


class Launcher(NamedTuple):
    """A launcher's variables. Of several names for one value, the first that is set counts."""

    name: str
    rank: str
    nranks: tuple[str, ...]
    local_rank: tuple[str, ...]
    #: Together these name the job, and all its ranks have the same.
    job: tuple[str, ...] = ()
    #: Set by the launcher itself, but not by a script that only imitates it.
    signature: str = ""


_SLURM_STEP = ("SLURM_JOB_ID", "SLURM_STEP_ID")
_SLURM_INTERACTIVE_STEP = str(2**32 - 6)
_FLUX_JOB = ("FLUX_JOB_ID", "FLUX_JOB_ID_PATH")

TORCHRUN = Launcher(
    "torchrun",
    "RANK",
    ("WORLD_SIZE",),
    ("LOCAL_RANK",),
    ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"),
    "TORCHELASTIC_RUN_ID",
)
OPEN_MPI = Launcher(
    "Open MPI's mpirun",
    "OMPI_COMM_WORLD_RANK",
    ("OMPI_COMM_WORLD_SIZE",),
    ("OMPI_COMM_WORLD_LOCAL_RANK",),
    ("PMIX_NAMESPACE", "SLURM_JOB_ID"),
    "PMIX_RANK",
)
PMI = Launcher(
    "a PMI launcher (MPICH's mpirun, srun --mpi=pmi2, flux run)",
    "PMI_RANK",
    ("PMI_SIZE",),
    ("MPI_LOCALRANKID", "PMI_LOCAL_RANK"),
    (*_SLURM_STEP, *_FLUX_JOB, "PALS_APID"),
    "PMI_FD",
)
RUN = Launcher(
    "python -m nccl run",
    "NCCL4PY_RANK",
    ("NCCL4PY_NRANKS",),
    ("NCCL4PY_RANK",),
    signature=FOLDER_VARIABLE,
)
FLUX = Launcher(
    "flux run", "FLUX_TASK_RANK", ("FLUX_JOB_SIZE",), ("FLUX_TASK_LOCAL_ID",), _FLUX_JOB, "FLUX_URI"
)
# PALS has no variable for the size. It is in the file PALS_APINFO, or else the job script gives it.
PALS = Launcher(
    "Cray's PALS",
    "PALS_RANKID",
    ("PMI_SIZE", "WORLD_SIZE"),
    ("PALS_LOCAL_RANKID",),
    ("PALS_APID",),
    "PALS_APINFO",
)
SLURM = Launcher(
    "srun",
    "SLURM_PROCID",
    ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
    ("SLURM_LOCALID",),
    _SLURM_STEP,
)

# Launchers nest (srun starts torchrun, which starts the ranks), and the innermost must win.
# `run` can be on either side of the first three, so it clears their variables.
OUTRANK_RUN = (TORCHRUN, OPEN_MPI, PMI)
_LAUNCHERS = (*OUTRANK_RUN, RUN, FLUX, PALS, SLURM)

# These give no place among the ranks, but can show that there are several.
_OTHER_INDEXES = ("PMIX_RANK", "PMI_ID", "MV2_COMM_WORLD_RANK", "ALPS_APP_PE", "PALS_NODEID")
_OTHER_COUNTS = (
    *("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "PMI_LOCAL_SIZE"),
    *("PALS_LOCAL_SIZE", "FLUX_JOB_NNODES", "MV2_COMM_WORLD_SIZE"),
)

# The start of pals_header_t, from its version to its number of processes. Versions 1 to 5 share it.
_APINFO_HEADER = struct.Struct("iNNNiNNiNNi")


class Placement(NamedTuple):
    """Where a launcher put this process."""

    launcher: Launcher
    rank: int
    nranks: int

    def __str__(self) -> str:
        return f"rank {self.rank} of {self.nranks} under {self.launcher.name}"


def read_integer(*names: str) -> int | None:
    """The first of these variables that is set, as a whole number."""
    for name in names:
        if text := os.environ.get(name, "").strip():
            if not (text.isascii() and text.isdigit()):
                raise NcclInvalid(f"{name}={text!r} is not a whole number; correct or unset it")
            return int(text)
    return None


def _is_set(name: str) -> bool:
    return bool(os.environ.get(name, "").strip())


def _in_slurm_shell() -> bool:
    """Whether this is the shell of sbatch or salloc, which has task variables but is no task."""
    if step := os.environ.get("SLURM_STEP_ID"):
        return step == _SLURM_INTERACTIVE_STEP
    return "SLURM_JOB_ID" in os.environ and (
        "SLURM_PROCID" not in os.environ or os.environ.get("ENVIRONMENT") == "BATCH"
    )


def _candidates() -> list[Launcher]:
    return [each for each in _LAUNCHERS if each is not SLURM or not _in_slurm_shell()]


def _size(launcher: Launcher) -> int | None:
    if launcher is PALS:
        with suppress(KeyError, OSError, struct.error), open(os.environ["PALS_APINFO"], "rb") as f:
            version, *_, processes = _APINFO_HEADER.unpack(f.read(_APINFO_HEADER.size))
            if 1 <= version <= 5:
                return processes
    return read_integer(*launcher.nranks)


def _half_set(launcher: Launcher, has_rank: bool) -> str:
    if launcher is PALS and has_rank:
        return (
            "PALS_RANKID is set, but PALS_APINFO names no file that gives the number of ranks: "
            "set WORLD_SIZE to that number, or use Communicator.from_mpi()"
        )
    size = next(filter(_is_set, launcher.nranks), launcher.nranks[-1])
    present, missing = (launcher.rank, size) if has_rank else (size, launcher.rank)
    return (
        f"{missing} is not set, though {present} is. {launcher.name} sets both: "
        f"set {missing}, or unset {present} to run as a single rank"
    )


def _innermost() -> Placement | None:
    half_set = None
    for launcher in _candidates():
        rank, nranks = read_integer(launcher.rank), _size(launcher)
        if rank is not None and nranks is not None:
            if rank >= nranks:
                size = next(filter(_is_set, launcher.nranks), "the job's size")
                raise NcclInvalid(f"{launcher.rank}={rank} is out of range for {size}={nranks}")
            # Job scripts often export WORLD_SIZE and leave the rank to srun or mpirun.
            if half_set is None or nranks > 1:
                return Placement(launcher, rank, nranks)
            break
        if half_set is None and (rank is not None or nranks is not None):
            half_set = _half_set(launcher, rank is not None)
    if half_set:
        raise NcclInvalid(half_set)
    if _is_set("PMIX_RANK"):
        raise NcclInvalid(
            "PMIX_RANK is set, but this launcher does not say how many ranks there are: "
            "use Communicator.from_mpi()"
        )
    return None


def _all_placements() -> Iterator[Placement]:
    """The view of each launcher that has a whole one, from the innermost outwards."""
    for launcher in _candidates():
        with suppress(NcclInvalid):
            rank, nranks = read_integer(launcher.rank), _size(launcher)
            if rank is not None and nranks is not None:
                yield Placement(launcher, rank, nranks)


def _sign_of_company(own: Launcher | None) -> str | None:
    """A variable, other than this launcher's, which shows that the process is one of several."""
    others = [launcher for launcher in _candidates() if launcher is not own]
    counts = [name for each in others for name in list(filter(_is_set, each.nranks))[:1]]
    indexes = [name for each in others for name in (each.rank, *each.local_rank)]
    for names, alone in (((*counts, *_OTHER_COUNTS), 1), ((*indexes, *_OTHER_INDEXES), 0)):
        for name in names:
            with suppress(NcclInvalid):
                if (read_integer(name) or 0) > alone:
                    return f"{name}={read_integer(name)}"
    return next((str(each) for each in _all_placements() if each.nranks > 1), None)


def detect() -> Placement | None:
    """This process's place among the ranks, or None if no launcher started it."""
    placement = _innermost()
    if placement is None:
        if sign := _sign_of_company(None):
            raise NcclInvalid(
                f"{sign} shows that this process is one of several, but nothing gives its rank and "
                "their number: set RANK and WORLD_SIZE, use Communicator.from_mpi(), or unset it "
                "to run as a single rank"
            )
    elif placement.nranks == 1 and not _is_set(placement.launcher.signature):
        launcher = placement.launcher
        if sign := _sign_of_company(launcher):
            raise NcclInvalid(
                f"{launcher.nranks[-1]} says that this process is alone, and {sign} that it is one "
                f"of several: unset {launcher.rank} and {launcher.nranks[-1]} to join the others, "
                "or start it with `python -m nccl run -n 1` to keep it alone"
            )
    return placement


def doubt(placement: Placement) -> str | None:
    """Why a placement that can be meant may still be a mistake."""
    launcher = placement.launcher
    if placement.nranks == 1:
        sign = _sign_of_company(launcher)
        return sign and (
            f"{launcher.name} started this process as the only rank, though {sign} shows that it "
            "is one of several. If they are meant to work together, start them with one launcher"
        )
    if not _is_set(launcher.signature):
        for outer in _all_placements():
            if outer.nranks >= placement.nranks and outer[1:] != placement[1:]:
                return (
                    f"{launcher.rank} and {launcher.nranks[-1]} make this process rank "
                    f"{placement.rank} of {placement.nranks}, but it is {outer}. If they are left "
                    "over from a job script, unset them"
                )
    return None


def _agreeing(placement: Placement) -> list[Launcher]:
    """Every launcher that gives this place. srun and Flux, for example, also speak PMI."""
    return [each.launcher for each in _all_placements() if each[1:] == placement[1:]]


def local_rank_variable(placement: Placement) -> str | None:
    """The variable that holds this process's index on its machine."""
    names = [name for launcher in _agreeing(placement) for name in launcher.local_rank]
    return next(filter(_is_set, names), None)


def scheduler_job(placement: Placement) -> str:
    """The job as its scheduler names it, if the ranks are that scheduler's tasks."""
    names = [n for each in _agreeing(placement) if each in (FLUX, PALS, SLURM) for n in each.job]
    return " ".join(f"{name}={os.environ[name]}" for name in filter(_is_set, names))


def job_name(placement: Placement) -> str:
    """What all ranks of this job have in common, and no other job has. It may be empty."""
    parts = [os.environ.get(name, "") for name in placement.launcher.job]
    if placement.launcher is PMI:
        parts.append(_mpich_job())
    return "\n".join(parts).strip()


def _mpich_job() -> str:
    """MPICH's launchers put no name in the environment, so look at the launcher itself."""
    pid = os.getppid()
    with suppress(OSError):
        while pid:
            program, *arguments = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
            status = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            if program.endswith(b"hydra_pmi_proxy") and b"--control-port" in arguments:
                return os.fsdecode(arguments[arguments.index(b"--control-port") + 1])
            if os.path.realpath(f"/proc/{pid}/exe").endswith(".gforker"):  # One machine only.
                return f"{os.uname().nodename} {pid} {int(status[19])}"
            pid = int(status[1])
    return ""
