"""A bare install under the real launchers of MPICH and Open MPI."""

import importlib.util
import os
import re
import sys

import pytest
from test_slurm import BLOCKS, OWN_HOMES

KINDS = pytest.mark.parametrize("mpirun", ["mpirun.mpich", "mpirun.openmpi"])


def across_nodes(site, mpirun):
    if mpirun == "mpirun.mpich":
        return f"{mpirun} -hosts node1,node2"
    return f"{mpirun} -H node1,node2 {' '.join(f'-x {name}' for name in site.variables)}"


@pytest.fixture
def with_mpi4py(two_nodes):
    """Adds mpi4py, over the MPICH of the test tools."""
    (folder := two_nodes.folder / "more").mkdir()
    (folder / "mpi4py").symlink_to(*importlib.util.find_spec("mpi4py").submodule_search_locations)
    library = os.path.join(sys.prefix, "lib", "libmpi.so.12")
    two_nodes.variables |= {"PYTHONPATH": str(folder), "MPI4PY_LIBMPI": library}
    return two_nodes


@KINDS
def test_the_manual_s_line_on_one_machine(one_node, mpirun):
    (line,) = re.findall(r"^mpirun (-np 4 python script.py)", "".join(BLOCKS), re.M)
    one_node.assert_joined(one_node.run(f"{mpirun} {line}"), 4)
    assert list(one_node.home.glob("*/*")) == []


@KINDS
def test_across_two_nodes(two_nodes, mpirun):
    two_nodes.assert_joined(two_nodes.run(f"{across_nodes(two_nodes, mpirun)} python script.py"), 2)


@KINDS
def test_inside_an_allocation(one_node, mpirun):
    one_node.assert_joined(one_node.run(f"salloc -p one -n 2 {mpirun} -np 2 python script.py"), 2)


@KINDS
def test_a_crash_ends_the_job(one_node, mpirun):
    source = "import signal, nccl.core as n; 1 / n.Communicator.from_env().rank; signal.pause()"
    assert "ZeroDivisionError" in one_node.run(f"{mpirun} -np 2 python -c '{source}'", False)


@pytest.mark.parametrize("mpirun", ["mpirun.mpich", "mpirun.openmpi"])
def test_the_recipe_for_hangs(one_node, mpirun):
    """MPICH ends a job by SIGKILL, so there the late rank is placed by its neighbour's dump."""
    (recipe,) = (block for block in BLOCKS if "srun" in block and "train.py" in block)
    output = one_node.run(re.sub("srun .* python", f"{mpirun} -np 2 python", recipe))
    assert "rank 1 stopped after call 2" in output


def test_a_variable_that_reaches_only_some_ranks_is_named(one_node):
    task = "python script.py"
    line = f"mpirun.openmpi -np 1 {task} : -np 1 env NCCL4PY_RENDEZVOUS_DIR=. {task}"
    assert "the ranks chose different ways to meet" in one_node.run(line, succeeds=False)


def test_with_no_shared_home_the_ranks_meet_by_mpi(with_mpi4py):
    line = f"{across_nodes(with_mpi4py, 'mpirun.mpich')} {OWN_HOMES} python script.py"
    with_mpi4py.assert_joined(with_mpi4py.run(line), 2)


@pytest.mark.parametrize("launcher", ["srun -n 2 --mpi=pmi2", "mpirun.mpich -hosts node1,node2"])
def test_the_program_can_start_mpi_afterwards(with_mpi4py, launcher):
    source = "import script; from mpi4py import MPI; assert MPI.COMM_WORLD.allreduce(1) == 2"
    with_mpi4py.assert_joined(with_mpi4py.run(f"{launcher} python -c '{source}'"), 2)
