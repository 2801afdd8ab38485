"""AMD's real RCCL with no GPU: Debian's build of it, over the mock HIP.

    python tests/support/real_rccl.py ARGUMENT...  # `python ARGUMENT...`, on that library

`ci/debian-rccl --fetch` unpacks the library. No kernel runs, so ranks join, fail and part as on a
GPU, but no data passes between them. This file needs the standard library, `cc` and `nm`.
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

GPUS = 8
#: Set, to the folder of the mock, in every process that runs on it.
VARIABLE = "STAND_IN_UNDER_RCCL"

_STAND_INS = Path(__file__).resolve().parent.parent / "hip_stand_ins"
_SOURCES = _STAND_INS / "hip.c", _STAND_INS / "under_rccl.c"
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nccl4py", "debian-rccl")


def selected() -> bool:
    return VARIABLE in os.environ


def _output(*command: object) -> str:
    return subprocess.run(
        list(map(str, command)), check=True, stdout=subprocess.PIPE
    ).stdout.decode()


def _build_mock(folder: Path, rccl: Path) -> None:
    """The mock, under the file names and symbol versions that this RCCL asks for."""
    imports = re.findall(r" U (_*(?:hip|rsmi)\w+)(?:@(\S+))?", _output("nm", "-Du", rccl))
    by_version = collections.defaultdict(str)
    for name, version in imports:
        by_version[version] += f"{name}; "
    (folder / "versions").write_text(
        "".join(f"{version} {{ {names}}};\n" for version, names in by_version.items() if version)
    )
    unsupported = "__attribute__((weak)) int {}(void) {{ return 801; }}\n"
    (folder / "rest.c").write_text("".join(unsupported.format(name) for name, _ in imports))
    needed = _output("objdump", "-p", rccl)
    hip, *others = sorted(re.findall(r"NEEDED +(lib(?:amdhip64|rocm_smi64)\S+)", needed))
    _output(
        *shlex.split(os.environ.get("CC") or "cc"),
        *("-O1", "-shared", "-fPIC", "-pthread", *_SOURCES, folder / "rest.c", "-o", folder / hip),
        f"-Wl,-Bsymbolic,-soname,{hip},--version-script={folder / 'versions'}",
    )
    for name in [*others, "libamdhip64.so"]:
        (folder / name).symlink_to(hip)


def _write_python(folder: Path, final: Path, libraries: Path) -> None:
    """A twin of this environment, whose Python starts under the glibc that the library needs.

    Being `sys.executable` there, it starts every child process too.
    """
    command = [libraries / "ld-linux-x86-64.so.2", "--argv0", final / "bin" / "python"]
    python = folder / "bin" / "python"
    python.parent.mkdir()
    python.write_text(
        f"#!/bin/sh\nexec {shlex.join(map(str, command))} --library-path "
        f'"${{LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}}"{shlex.quote(f"{final}:{libraries}")} '
        f'{shlex.quote(os.path.realpath(sys.executable))} "$@"\n'
    )
    python.chmod(0o755)
    for name in ("pyvenv.cfg", "lib", "lib64"):
        (folder / name).symlink_to(Path(sys.prefix, name))


def execute(arguments: list[str]) -> NoReturn:
    """Replace this process with `python ARGUMENTS` on the real library."""
    libraries = (_CACHE / "newest" / "usr/lib/x86_64-linux-gnu").resolve()
    rccl = libraries / "librccl.so.1"
    if not rccl.exists():
        raise FileNotFoundError(f"there is no {rccl}: run `ci/debian-rccl --fetch` first")
    inputs = [source.read_bytes() for source in (*_SOURCES, Path(__file__))]
    digest = hashlib.sha256(repr([inputs, sys.prefix, sys.executable]).encode()).hexdigest()
    folder = libraries.parents[2] / f"mock-{digest[:12]}"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (draft := Path(scratch, "mock")).mkdir()
            _build_mock(draft, rccl)
            _write_python(draft, folder, libraries)
            with contextlib.suppress(OSError):  # another process was quicker
                draft.rename(folder)
    defaults = {
        "STAND_IN_HIP_DEVICES": str(GPUS),
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        # These two halve the time of an init, most of which goes on touching new memory.
        "NCCL_MAX_NCHANNELS": "2",
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
        "NCCL_RAS_ENABLE": "0",
        "RCCL_USE_ROCM_SMI_LIB": "1",
    }
    chosen = {VARIABLE: str(folder), "NCCL_LIBRARY": str(rccl), "NCCL4PY_BACKEND": "rccl"}
    python = folder / "bin" / "python"
    os.execve(python, [python, *arguments], {**defaults, **os.environ, **chosen})


if __name__ == "__main__":
    try:
        execute(sys.argv[1:])
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"cannot run on the real RCCL: {error}")
