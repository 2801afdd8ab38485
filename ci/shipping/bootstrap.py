"""Gets from a bare python3 to one that has py-rattler, which fetches every other tool."""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from . import cache

REQUIREMENTS = ["py-rattler==0.30.0", "packaging==25.0", "tomli==2.2.1"]


def _create(folder: Path) -> None:
    if importlib.util.find_spec("ensurepip") is None:
        sys.exit("ci/ship needs Python's venv module: apt-get install python3-venv")
    print(f"Installing py-rattler in {folder}", file=sys.stderr)
    pip = [folder / "bin/python", "-Im", "pip", "install", "--quiet", "--only-binary", ":all:"]
    for command in [sys.executable, "-Im", "venv", folder], pip + REQUIREMENTS:
        if subprocess.run(command, stdout=sys.stderr).returncode:
            sys.exit("ci/ship could not install py-rattler; pip must be able to reach its index")


def enter() -> None:
    """Restart this script in the driver's own virtual environment, unless it is there already."""
    folder = cache.folder("driver", (REQUIREMENTS, sys.base_prefix, sys.version), _create)
    if Path(sys.prefix).resolve() != folder.resolve():
        python = folder / "bin/python"
        os.execv(python, [python, "-E", *sys.argv])
