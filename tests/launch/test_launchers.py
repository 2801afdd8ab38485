"""`from_env` and its siblings under the real launchers."""

import sys

import pytest

from support import launchers
from support.launchers import launch, write_script

SUM_TWICE = """
    import os
    import nccl.core as nccl
    from support.arrays import default_arrays

    def report(comm, label):
        xp = default_arrays()
        values = xp.full(3, comm.rank + 1)
        comm.allreduce(values, values, nccl.SUM)
        comm.synchronize()
        os.write(1, f"{label} {comm.rank}/{comm.nranks} {xp.list(values)}\\n".encode())
"""
UNCHANGED = f"""{SUM_TWICE}
    with nccl.Communicator.from_env() as first, nccl.Communicator.from_env(timeout=120) as second:
        assert first.ptr != second.ptr
        report(first, "first")
        report(second, "second")
"""


def sums(done, label):
    return sorted(line for line in done.stdout.splitlines() if line.startswith(f"{label} "))


def right_sums(label):
    return [f"{label} {rank}/2 [3.0, 3.0, 3.0]" for rank in range(2)]


@pytest.mark.parametrize(
    "launcher", ["run", "mpirun", pytest.param("torchrun", marks=pytest.mark.slow)]
)
def test_one_script_under_each_launcher(launcher, tmp_path):
    done = launch(*getattr(launchers, launcher)(2), write_script(tmp_path, UNCHANGED))
    assert sums(done, "first") == right_sums("first")
    assert sums(done, "second") == right_sums("second")


def test_the_same_script_under_plain_python(tmp_path):
    done = launch(sys.executable, write_script(tmp_path, UNCHANGED))
    assert sums(done, "second") == ["second 0/1 [1.0, 1.0, 1.0]"]


def test_mpirun_needs_no_mpi4py_and_no_home(tmp_path):
    (tmp_path / "mpi4py.py").write_text("raise ImportError('hidden by the test')")
    command = [*launchers.mpirun(2), write_script(tmp_path, UNCHANGED)]
    done = launch(*command, env={"HOME": "/dev/null", "TMPDIR": tmp_path})
    assert sums(done, "second") == right_sums("second")


def test_the_program_s_own_mpi_starts_afterwards_and_is_then_used(tmp_path):
    script = f"""{SUM_TWICE}
    nccl.Communicator.from_env().destroy()
    from mpi4py import MPI

    assert MPI.COMM_WORLD.allreduce(1) == 2
    os.environ["NCCL4PY_RENDEZVOUS_DIR"] = "/dev/null"
    with nccl.Communicator.from_env() as comm:
        report(comm, "after")
    """
    done = launch(*launchers.mpirun(2), write_script(tmp_path, script))
    assert sums(done, "after") == right_sums("after")


def test_the_ranks_of_one_mpirun_share_a_name_that_the_next_has_not(tmp_path):
    script = """
    import os
    from nccl._launch import launchers, naming
    os.write(1, f"{naming.own_name(launchers.detect())!r}\\n".encode())
    """
    command = [*launchers.mpirun(2), write_script(tmp_path, script)]
    first, second = (launch(*command).stdout.splitlines() for _ in range(2))
    assert first[0] == first[1] != second[0] == second[1]


@pytest.mark.parametrize("launcher", ["mpirun", pytest.param("torchrun", marks=pytest.mark.slow)])
@pytest.mark.host
def test_the_suite_s_launchers_listen_on_loopback_only(launcher, tmp_path):
    script = """
    import glob, os, pathlib
    import nccl.core
    from support.processes import open_files

    with nccl.core.Communicator.from_env():
        ours = open_files("self") | open_files(os.getppid())
        for table in glob.glob("/proc/net/tcp*"):
            for row in map(str.split, pathlib.Path(table).read_text().splitlines()):
                if row[3] == "0A" and f"socket:[{row[9]}]" in ours:
                    os.write(1, f"{row[1].partition(':')[0]}\\n".encode())
    """
    command = getattr(launchers, launcher)(2)
    if launcher == "mpirun" and not command[0].endswith(".gforker"):
        pytest.skip("only MPICH has a launcher that needs no network")
    addresses = set(launch(*command, write_script(tmp_path, script)).stdout.split())
    assert addresses <= {"0100007F", "00000000000000000000000001000000"}


@pytest.mark.slow
def test_torchrun_restart_and_torch_groups(tmp_path):
    script = f"""{SUM_TWICE}
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    with nccl.Communicator.from_env(timeout=120) as comm:
        report(comm, f"attempt{{attempt}}")
    if attempt == "0":
        os._exit(1)  # The agent's store lives on, and holds this attempt's id.

    import torch.distributed as dist

    dist.init_process_group("gloo")
    alone = [dist.new_group([rank]) for rank in range(2)]
    with nccl.Communicator.from_torch() as comm:
        report(comm, "torch")
    with nccl.Communicator.from_env() as comm:
        report(comm, "after")
    with nccl.Communicator.from_torch(alone[dist.get_rank()]) as comm:
        report(comm, "alone")
    try:
        nccl.Communicator.from_torch(alone[1 - dist.get_rank()])
    except nccl.NcclInvalid as error:
        os.write(1, f"outsider {{error}}\\n".encode())
    dist.barrier()
    dist.destroy_process_group()
    """
    done = launch(*launchers.torchrun(2, "--max-restarts=1"), write_script(tmp_path, script))
    for label in ("attempt1", "torch", "after"):
        assert sums(done, label) == right_sums(label)
    assert sums(done, "alone") == ["alone 0/1 [1.0, 1.0, 1.0]"] * 2
    assert ["this rank belongs to" in line for line in sums(done, "outsider")] == [True, True]


def test_a_rank_that_exits_before_joining_is_not_awaited(tmp_path):
    script = """
    import os
    if os.environ["NCCL4PY_RANK"] != "1":
        import nccl.core
        nccl.core.Communicator.from_env()
    """
    done = launch(*launchers.run(2), write_script(tmp_path, script), status=1)
    assert "rank 1 exited before all had joined" in done.stderr


def test_a_crash_under_mpirun_ends_the_job(tmp_path):
    script = """
    import signal
    import nccl.core

    if nccl.core.Communicator.from_env().rank == 1:
        raise ValueError("made up")
    signal.pause()
    """
    assert launch(*launchers.mpirun(2), write_script(tmp_path, script), status=None).returncode


def test_the_timeout_covers_the_start_of_mpi(tmp_path):
    script = """
    import os, signal
    import nccl.core

    if "1" in (os.getenv("PMI_RANK"), os.getenv("OMPI_COMM_WORLD_RANK")):
        signal.pause()
    import nccl._launch.mpi
    nccl._launch.mpi.SECONDS_BEFORE_NOTICE = 0.5
    nccl.core.Communicator.from_mpi(timeout=1)
    """
    done = launch(*launchers.mpirun(2), write_script(tmp_path, script), status=None)
    assert done.returncode
    assert "has waited 0.5 s for all ranks to start MPI" in done.stderr
    assert "timed out after 1 s waiting for all ranks to start MPI" in done.stderr


def test_commands_join_the_ranks_of_mpirun():
    done = launch(*launchers.mpirun(3, "-m", "nccl"), "selftest")
    assert done.stdout.count("selftest passed") == 1
    assert "on 3 ranks" in done.stdout
