"""`from_env` on made-up launcher variables and a made-up number of GPUs."""

import os
import sys

import pytest

import nccl.core as nccl
from nccl import _runtime
from nccl._launch import launchers
from support.launchers import launch_environment
from support.scripts import run_script, start_script

pytestmark = pytest.mark.thread_unsafe(reason="changes the environment")

TORCHRUN = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=6 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=2"
MPICH = "PMI_RANK=7 PMI_SIZE=8 MPI_LOCALRANKID=3"
SRUN = "SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_PROCID=3 SLURM_NTASKS=4 SLURM_LOCALID=1"
SBATCH = "SLURM_JOB_ID=9 ENVIRONMENT=BATCH SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_LOCALID=0"
RUN = "NCCL4PY_RANK=1 NCCL4PY_NRANKS=2"


@pytest.fixture
def export(monkeypatch):
    """Gives the test an environment with no launcher, and a way to add to it."""
    prefixes = ("SLURM", "OMPI", "PMI", "MASTER_", "NCCL_HOSTID", "NCCL4PY_SHARE", "NCCL4PY_REND")
    variables = {k: v for k, v in os.environ.items() if not k.startswith(prefixes)}
    monkeypatch.setattr(os, "environ", variables)
    return lambda text: variables.update(word.split("=") for word in text.split())


@pytest.fixture
def gpu_for(export, monkeypatch):
    """The GPU chosen under some variables, on a machine that shows so many."""

    def choose(variables, gpus):
        chosen = []
        export(variables)
        monkeypatch.setattr(_runtime, "available", lambda: True)
        monkeypatch.setattr(_runtime, "device_count", lambda: gpus)
        monkeypatch.setattr(_runtime, "set_device", chosen.append)
        launchers.choose_gpu(launchers.detect())
        return chosen[0]

    return choose


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", None),
        (TORCHRUN, (5, 8)),
        (OPEN_MPI, (6, 8)),
        (MPICH, (7, 8)),
        (SRUN, (3, 4)),
        (f"{SRUN} SLURM_STEP_NUM_TASKS=6", (3, 6)),
        (f"{SRUN} {TORCHRUN}", (5, 8)),
        (f"{SRUN} {RUN}", (1, 2)),
        (f"{SRUN} WORLD_SIZE=4", (3, 4)),
        (f"{SBATCH} {OPEN_MPI}", (6, 8)),
        (SBATCH, None),
        ("SLURM_JOB_ID=9 SLURM_NTASKS=4", None),
        ("RANK= WORLD_SIZE=", None),
    ],
)
def test_the_innermost_launcher_gives_rank_and_size(export, variables, expected):
    export(variables)
    placement = launchers.detect()
    assert (placement and placement[1:]) == expected


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("RANK=0", "WORLD_SIZE is not set, though RANK is"),
        ("WORLD_SIZE=2", "RANK is not set, though WORLD_SIZE is"),
        ("OMPI_COMM_WORLD_RANK=0", "OMPI_COMM_WORLD_SIZE is not set"),
        ("PMI_SIZE=2", "PMI_RANK is not set"),
        ("SLURM_PROCID=1", "SLURM_NTASKS is not set"),
        ("NCCL4PY_RANK=0", "NCCL4PY_NRANKS is not set"),
        ("PMIX_RANK=1", "PMIX_RANK"),
        ("RANK=1 SLURM_PROCID=0 SLURM_NTASKS=1", "WORLD_SIZE is not set"),
        ("RANK=x WORLD_SIZE=2", "RANK='x' is not a whole number"),
        ("RANK=2 WORLD_SIZE=2", "RANK=2 is out of range for WORLD_SIZE=2"),
        (f"{TORCHRUN} MASTER_ADDR=127.0.0.1 NCCL4PY_SHARE_GPU=1", "Set MASTER_PORT"),
        (f"{SRUN} NCCL4PY_SHARE_GPU=1", "mpi4py.*or set NCCL4PY_RENDEZVOUS_DIR"),
        (f"{SRUN} NCCL4PY_SHARE_GPU=1 NCCL4PY_RENDEZVOUS_DIR=/dev/null/x", "writable folder"),
        ("NCCL4PY_SHARE_GPU=maybe", "must be 0 or 1"),
    ],
)
def test_wrong_variables_are_named(export, variables, message):
    export(variables)
    with pytest.raises(nccl.NcclInvalid, match=message):
        nccl.Communicator.from_env(timeout=5)


@pytest.mark.parametrize(
    ("variables", "gpus", "expected"),
    [
        (TORCHRUN, 4, 1),
        (OPEN_MPI, 4, 2),
        (MPICH, 4, 3),
        (SRUN, 4, 1),
        (RUN, 4, 1),
        (f"{SRUN} PMI_RANK=3 PMI_SIZE=4", 4, 1),
        (SRUN, 1, 0),
        (MPICH, 1, 0),
        (f"{SRUN} SLURM_LOCALID=3 SLURM_GPUS_PER_TASK=2", 2, 1),
        (f"{MPICH} NCCL4PY_SHARE_GPU=1", 2, 1),
        (f"{RUN} NCCL4PY_SHARE_GPU=1", 1, 0),
    ],
)
def test_the_gpu_follows_the_local_rank(gpu_for, variables, gpus, expected):
    assert gpu_for(variables, gpus) == expected


@pytest.mark.parametrize(
    ("variables", "gpus", "message"),
    [
        (MPICH, 2, "more ranks than GPUs.*4 ranks.*2 GPUs"),
        (RUN, 1, "more ranks than GPUs.*--share-gpu"),
        ("RANK=1 WORLD_SIZE=2", 2, "LOCAL_RANK is not set"),
    ],
)
def test_no_gpu_can_be_chosen(gpu_for, variables, gpus, message):
    with pytest.raises(nccl.NcclInvalid, match=message):
        gpu_for(variables, gpus)


def test_sharing_a_gpu_makes_a_node_of_each_process(export):
    export("NCCL4PY_SHARE_GPU=1 NCCL_SOCKET_IFNAME=eth7")
    launchers.separate_nodes_if_asked()
    assert os.environ["NCCL_HOSTID"].endswith(f"-{os.getpid()}")
    assert os.environ["NCCL_SOCKET_IFNAME"] == "eth7"


def test_from_mpi_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(ImportError, match="pip install mpi4py"):
        nccl.Communicator.from_mpi()


@pytest.mark.parametrize(
    ("variables", "vendor", "build", "expected"),
    [
        (OPEN_MPI, ("MPICH", (5, 0, 0)), "", "mpi4py uses MPICH, which needs PMI"),
        (f"{SRUN} PMIX_RANK=3", ("MPICH", (5, 0, 0)), "", "srun --mpi=pmi2"),
        (f"{SRUN} PMIX_RANK=3", ("MPICH", (5, 0, 0)), "--with-pmix=/usr", "started"),
        (f"{SRUN} PMIX_RANK=3", ("Open MPI", (5, 0, 0)), "", "started"),
        (f"{SRUN} PMI_RANK=3 PMI_SIZE=4", ("Open MPI", (5, 0, 0)), "", "srun --mpi=pmix"),
        (f"{SRUN} PMI_RANK=3 PMI_SIZE=4", ("Open MPI", (4, 1, 0)), "", "started"),
        (MPICH, ("Open MPI", (4, 1, 0)), "", "mpi4py uses Open MPI, which needs PMIx"),
    ],
)
def test_only_an_mpi_that_suits_the_launcher_starts(tmp_path, variables, vendor, build, expected):
    # A stand-in for mpi4py, which says whether it was started.
    (tmp_path / "mpi4py").mkdir()
    (tmp_path / "mpi4py" / "__init__.py").write_text(
        "def rc(**settings): vars(rc).update(settings)\n"
        "rc(initialize=True, finalize=None, threads=False)"
    )
    (tmp_path / "mpi4py" / "MPI.py").write_text(
        "from mpi4py import rc\nassert not rc.initialize\n"
        "THREAD_SINGLE = 0\nIs_initialized = lambda: False\n"
        f"get_vendor = lambda: {vendor}\nGet_library_version = lambda: {build!r}\n"
        "def Init_thread(level): raise OSError('started')"
    )
    source = """
    from nccl.core import Communicator

    for create in (Communicator.from_env, Communicator.from_env, Communicator.from_mpi):
        try:
            create()
        except Exception as error:
            print(error)
    """
    env = launch_environment(dict(word.split("=") for word in variables.split()))
    lines = run_script(source, env=env, cwd=tmp_path).stdout.splitlines()
    assert [expected in line for line in lines] == [True] * 3, lines


def test_two_slurm_steps_at_once_in_one_folder(tmp_path):
    source = """
    import sys
    import nccl.core as nccl
    from support.arrays import default_arrays

    with nccl.Communicator.from_env(timeout=120) as comm:
        values = default_arrays().full(1, int(sys.argv[1]))
        comm.allreduce(values, values, nccl.SUM)
        comm.synchronize()
        print(comm.rank, values.tolist())
    """

    def task(step, rank):
        variables = {"SLURM_JOB_ID": 9, "SLURM_STEP_ID": step, "SLURM_STEP_NUM_TASKS": 2}
        variables |= {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}
        variables |= {"NCCL4PY_RENDEZVOUS_DIR": tmp_path}
        return start_script(source, step, env=launch_environment(variables))

    with task(1, 0) as a, task(10, 1) as b, task(10, 0) as c, task(1, 1) as d:
        outputs = [process.communicate(timeout=150) for process in (a, b, c, d)]
    assert [out for out, _ in outputs] == ["0 [2.0]\n", "1 [20.0]\n", "0 [20.0]\n", "1 [2.0]\n"]
