"""Every example runs as it is, on whichever library is loaded."""

import re
import shutil
import sys

import pytest

import nccl.core as nccl
from support import launchers
from support.compiler import c_compiler
from support.launchers import launch, require_modules, write_script
from support.scripts import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.thread_unsafe(reason="shares one job's output")]

EXAMPLES = ROOT / "examples"
OUTPUTS = {
    "allreduce.py": "sum over 3 ranks: [6.0, 6.0, 6.0, 6.0]",
    "data_parallel.py": "3 ranks match one process",
    "state_dict.py": "rank 2 has the trainer's 9 tensors of 5 dtypes",
    "expert_routing.py": "10 tokens came back from 3 experts",
    "shrink.py": "3 ranks before, 2 after",  # Last, since a rank dies in it.
}
# tests/core/tensors runs the last.
ON_THEIR_OWN = ("actors.py", "async_server.py", "halo_exchange.py", "tensor_parallel.py")
IN_TURN = """
    import runpy, sys
    for path in sys.argv[1:]:
        runpy.run_path(path, run_name="__main__")
        sys.stdout.flush()
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """One job runs them in turn, since starting torch takes longer than all of them."""
    require_modules("torch")
    paths = [EXAMPLES / name for name in OUTPUTS if name != "shrink.py" or nccl.supports("shrink")]
    script = write_script(tmp_path_factory.mktemp("examples"), IN_TURN)
    return launch(*launchers.run(3), script, *paths)


@pytest.mark.parametrize("name", OUTPUTS)
def test_example(job, name):
    if name == "shrink.py" and not nccl.supports("shrink"):
        pytest.skip("the loaded library lacks shrink")
    assert OUTPUTS[name] in job.stdout.splitlines()


def test_shrink_says_that_it_needs_a_survivor():
    require_modules("torch")
    assert "start two or more" in launch(sys.executable, EXAMPLES / "shrink.py", status=1).stderr


def test_halo_exchange_under_mpirun():
    require_modules("torch")
    done = launch(*launchers.mpirun(2), EXAMPLES / "halo_exchange.py")
    assert "10 steps on 2 ranks match the whole grid" in done.stdout


def test_ranks_started_by_multiprocessing():
    require_modules("torch")
    done = launch(sys.executable, EXAMPLES / "actors.py", env={"NCCL_SOCKET_IFNAME": "lo"})
    assert done.stdout == "each of 2 workers has the sum: [3.0, 3.0]\n"


def test_a_server_goes_on_while_a_rank_is_late():
    output = launch(*launchers.run(2), EXAMPLES / "async_server.py").stdout
    assert int(re.match(r"16 right sums; the loop ran (\d+) times", output)[1]) > 5


def test_cython_against_the_installed_declarations(tmp_path):
    require_modules("torch", "Cython", "setuptools")
    c_compiler()
    folder = shutil.copytree(EXAMPLES / "cython", tmp_path / "example")
    cythonize = [sys.executable, "-m", "Cython.Build.Cythonize", "-i", "total.pyx"]
    launch(*cythonize, cwd=folder, env={"CFLAGS": "-O0"})
    done = launch(*launchers.run(2), folder / "main.py")
    assert "sum from Cython: [3.0, 3.0, 3.0, 3.0]" in done.stdout


def test_no_example_is_left_out():
    assert {path.name for path in EXAMPLES.glob("*.py")} == {*OUTPUTS, *ON_THEIR_OWN}
