"""mypy and pyright accept the manual's samples as a user's code, and refuse a mistake."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.samples import SAMPLES
from support.scripts import environment, run_script

pytestmark = [pytest.mark.slow, pytest.mark.thread_unsafe(reason="the checkers are heavy")]

PROGRAM = Path(__file__).with_name("typed_program.py").read_text()
MISTAKES = """import nccl.core as nccl
nccl.Comunicator
nccl.Communicator.from_env().rank.upper()
nccl.Communicator.from_env().send(b"", peer="one")
"""
# Reading the frameworks would take a minute, and they may be absent.
MYPY_SETTINGS = """
[mypy]
check_untyped_defs = True
follow_imports = silent
[mypy-torch.*,cupy.*,mpi4py.*,hip.*,jax.*,ray.*]
ignore_missing_imports = True
follow_imports = skip
follow_imports_for_stubs = True
"""
COMMANDS = {
    "mypy": ["mypy", "--config-file", "mypy.ini", "."],
    "pyright": ["pyright", "--pythonpath", sys.executable, "."],
}


@pytest.mark.parametrize("checker", COMMANDS)
def test_a_users_code_is_checked(checker, tmp_path):
    pytest.importorskip(checker)
    sources = {re.sub(r"\W", "_", place): source for place, source in SAMPLES}
    for name, source in {**sources, "program": PROGRAM, "mistakes": MISTAKES}.items():
        # No file is named cuda.core, so the manual tells checked code to use the shim's own name.
        source = source.replace("from cuda.core ", "from nccl._hip_compat.cuda_core_shim ")
        (tmp_path / f"{name}.py").write_text(source)
    (tmp_path / "mypy.ini").write_text(MYPY_SETTINGS)
    (tmp_path / "pyrightconfig.json").write_text(json.dumps({"reportMissingImports": "warning"}))

    command = [sys.executable, "-m", *COMMANDS[checker]]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    errors = re.findall(r"(\w+)\.py:(\d+)\S* (?:- )?error:", done.stdout)
    assert errors == [("mistakes", line) for line in "234"], done.stdout + done.stderr


def test_the_typed_program_runs():
    run_script(PROGRAM, env={"NCCL4PY_BACKEND": "host"})
