"""Command lines for our own commands and the real launchers, all kept to loopback."""

import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from support.scripts import Variables, environment

NCCL4PY = [sys.executable, "-m", "nccl"]

_SETTINGS = {
    "NCCL4PY_SHARE_GPU": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    # Open MPI refuses root, and more ranks than cores, unless told otherwise.
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_btl_tcp_if_include": "lo",
}


def launch_environment(env: Variables | None = None) -> dict[str, str]:
    return environment({**_SETTINGS, **(env or {})})


def launch(
    *command: object, env: Variables | None = None, status: int | None = 0, **options
) -> subprocess.CompletedProcess[str]:
    """Run a command to its end, and fail with its output unless it exits with `status`."""
    pipe = subprocess.PIPE
    text = options.pop("input", "")
    with subprocess.Popen(
        [str(part) for part in command],
        env=launch_environment(env),
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
        text=True,
        **options,
    ) as process:
        try:
            out, err = process.communicate(text, timeout=180)
        finally:
            process.terminate()  # Unlike a kill, this lets a launcher end its ranks.
    if status is not None and process.returncode != status:
        raise AssertionError(f"exit status {process.returncode}, not {status}\n{out}{err}")
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def write_script(folder: Path, source: str) -> Path:
    path = folder / "script.py"
    path.write_text(textwrap.dedent(source))
    return path


def require_modules(*names: str) -> None:
    """Skip unless these are installed, without the cost of importing them here."""
    for name in names:
        if importlib.util.find_spec(name) is None:
            pytest.skip(f"{name} is not installed")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run(nranks: int) -> list[object]:
    """What to put before a script's name to start it under `python -m nccl run`."""
    return [*NCCL4PY, "run", "-n", nranks]


def mpirun(nranks: int, *python_options: str) -> list[object]:
    require_modules("mpi4py")
    search = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    program = shutil.which("mpirun", path=search) or shutil.which("mpiexec", path=search)
    if program is None:
        pytest.skip("mpirun is not installed")
    return [program, "-np", nranks, sys.executable, *python_options]


def torchrun(nranks: int, *options: str) -> list[object]:
    require_modules("torch")
    where = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={nranks}"),
        *where,
        *options,
    ]
