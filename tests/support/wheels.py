"""Other projects' wheels, installed in a folder of their own."""

import platform
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

EXIST = (
    sys.version_info >= (3, 11)
    and not sysconfig.get_config_var("Py_GIL_DISABLED")
    and platform.machine() == "x86_64"
)


def install(folder: Path, *requirements: str) -> Path:
    """Install exactly these packages, without their dependencies."""
    if not EXIST:
        pytest.skip("these distributions have no wheels for this Python")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--only-binary=:all:", "--target", folder, *requirements], check=True)
    return folder
