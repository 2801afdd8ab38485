"""What a launcher's environment variables say about this process, and the GPU that follows."""

from __future__ import annotations

import os
from typing import NamedTuple

from nccl import _runtime
from nccl._errors import NcclInvalid

FOLDER_VARIABLE = "NCCL4PY_RENDEZVOUS_DIR"
SHARE_GPU_VARIABLE = "NCCL4PY_SHARE_GPU"


class Launcher(NamedTuple):
    """A launcher's variables. Of several names for one value, the first that is set counts."""

    name: str
    rank: str
    nranks: tuple[str, ...]
    local_rank: tuple[str, ...]
    job: tuple[str, ...] = ()


_SLURM_STEP = ("SLURM_JOB_ID", "SLURM_STEP_ID")
_SLURM_INTERACTIVE_STEP = str(2**32 - 6)

TORCHRUN = Launcher(
    "torchrun", "RANK", ("WORLD_SIZE",), ("LOCAL_RANK",), ("MASTER_ADDR", "MASTER_PORT")
)
OPEN_MPI = Launcher(
    "Open MPI's mpirun",
    "OMPI_COMM_WORLD_RANK",
    ("OMPI_COMM_WORLD_SIZE",),
    ("OMPI_COMM_WORLD_LOCAL_RANK",),
    ("PMIX_NAMESPACE", "SLURM_JOB_ID"),
)
PMI = Launcher(
    "a PMI launcher (MPICH's mpirun, srun --mpi=pmi2)",
    "PMI_RANK",
    ("PMI_SIZE",),
    ("MPI_LOCALRANKID", "PMI_LOCAL_RANK", "SLURM_LOCALID"),
    _SLURM_STEP,
)
RUN = Launcher("python -m nccl run", "NCCL4PY_RANK", ("NCCL4PY_NRANKS",), ("NCCL4PY_RANK",))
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
_LAUNCHERS = (*OUTRANK_RUN, RUN, SLURM)


class Placement(NamedTuple):
    """Where a launcher put this process."""

    launcher: Launcher
    rank: int
    nranks: int


def read_integer(*names: str) -> int | None:
    """The first of these variables that is set, as a whole number."""
    for name in names:
        if text := os.environ.get(name, "").strip():
            if not (text.isascii() and text.isdigit()):
                raise NcclInvalid(f"{name}={text!r} is not a whole number; correct or unset it")
            return int(text)
    return None


def _in_slurm_shell() -> bool:
    """Whether this is the shell of sbatch or salloc, which has task variables but is no task."""
    if step := os.environ.get("SLURM_STEP_ID"):
        return step == _SLURM_INTERACTIVE_STEP
    return "SLURM_JOB_ID" in os.environ and (
        "SLURM_PROCID" not in os.environ or os.environ.get("ENVIRONMENT") == "BATCH"
    )


def detect() -> Placement | None:
    """This process's place among the ranks, or None if no launcher started it."""
    half_set = None
    for launcher in _LAUNCHERS:
        if launcher is SLURM and _in_slurm_shell():
            continue
        rank, nranks = read_integer(launcher.rank), read_integer(*launcher.nranks)
        if rank is not None and nranks is not None:
            if rank >= nranks:
                raise NcclInvalid(
                    f"{launcher.rank}={rank} is out of range for {launcher.nranks[-1]}={nranks}"
                )
            # Job scripts often export WORLD_SIZE and leave the rank to srun or mpirun.
            if half_set is None or nranks > 1:
                return Placement(launcher, rank, nranks)
            break
        if half_set is None and (rank is not None or nranks is not None):
            size = next(filter(os.environ.get, launcher.nranks), launcher.nranks[-1])
            present, missing = (size, launcher.rank) if rank is None else (launcher.rank, size)
            half_set = (
                f"{missing} is not set, though {present} is. {launcher.name} sets both: "
                f"set {missing}, or unset {present} to run as a single rank"
            )
    if half_set:
        raise NcclInvalid(half_set)
    if os.environ.get("PMIX_RANK"):
        raise NcclInvalid(
            "PMIX_RANK is set, but this launcher does not say how many ranks there are: "
            "use Communicator.from_mpi()"
        )
    return None


def separate_nodes_if_asked() -> None:
    """Make this process a node of its own, since RCCL allows a node only one rank on a GPU."""
    setting = os.environ.get(SHARE_GPU_VARIABLE, "")
    if setting not in ("", "0", "1"):
        raise NcclInvalid(f"{SHARE_GPU_VARIABLE}={setting!r} must be 0 or 1")
    if setting == "1":
        os.environ["NCCL_HOSTID"] = f"{os.uname().nodename}-{os.getpid()}"
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")


def check_enough_gpus(local_ranks: int, gpus: int) -> None:
    """Refuse more ranks on this machine than it has GPUs, unless they may share."""
    may_share = (
        os.environ.get(SHARE_GPU_VARIABLE) == "1"
        or os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
        or "NCCL_HOSTID" in os.environ
    )
    if local_ranks > gpus > 0 and not may_share:
        raise NcclInvalid(
            f"more ranks than GPUs: at least {local_ranks} ranks on this machine, and {gpus} "
            f"GPU{'s' * (gpus > 1)} visible. Start fewer ranks, let them share a GPU with "
            f"--share-gpu or {SHARE_GPU_VARIABLE}=1, or use no GPU with NCCL4PY_BACKEND=host"
        )


def choose_gpu(placement: Placement) -> None:
    """Make the GPU of this local rank the current one."""
    gpus = _runtime.device_count() if _runtime.available() else 0
    if gpus == 0:
        return  # The host backend needs none, and RCCL says best why it sees none.
    launcher = placement.launcher
    if gpus == 1 and launcher is not RUN:
        _runtime.set_device(0)  # The launcher may be showing each task a different one.
        return
    local_rank = read_integer(*launcher.local_rank)
    if local_rank is None:
        if placement.nranks == 1:
            return
        raise NcclInvalid(
            f"{launcher.local_rank[0]} is not set, and is needed to choose among {gpus} GPUs: "
            "set it to this process's index on its machine"
        )
    # With --gpus-per-task, Slurm shows each task GPUs of its own.
    if launcher is RUN or "SLURM_GPUS_PER_TASK" not in os.environ:
        check_enough_gpus(local_rank + 1, gpus)
    _runtime.set_device(local_rank % gpus)
