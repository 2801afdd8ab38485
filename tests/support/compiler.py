"""Compile small stand-in C libraries."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest


def c_compiler() -> list[str]:
    """The C compiler's command. Skips the test where there is none."""
    command = shlex.split(os.getenv("CC") or "cc")
    if not shutil.which(command[0]):
        pytest.skip(f"no C compiler: {command[0]} is not on PATH")
    return command


def compile_library(source: str | Path, output: Path, *flags: str, soname: str = "") -> Path:
    """Build the shared library `output` from C text or a C file."""
    output.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(source, str):
        text, source = source, output.with_name(output.name + ".c")
        source.write_text(text)
    command = [*c_compiler(), "-shared", "-fPIC", str(source), "-o", str(output), *flags]
    if soname:
        command.append(f"-Wl,-soname,{soname}")
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 0:
        raise AssertionError(f"{shlex.join(command)} failed\n{done.stderr}")
    return output
