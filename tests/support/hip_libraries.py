"""Builds what stands in for ROCm's libraries: HIP, RCCL on a GPU, and the bridge to CUDA.

    python tests/support/hip_libraries.py check          # the installed shim and hip-python work
    python tests/support/hip_libraries.py hip FOLDER     # FOLDER/libamdhip64.so.7
    python tests/support/hip_libraries.py bridge FOLDER  # FOLDER/libamdhip64.so; needs nvcc

This file needs only the standard library and a C compiler (`CC`), so that any install can run it.
"""

from __future__ import annotations

import argparse
import ctypes
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

SOURCES = Path(__file__).resolve().parent.parent / "hip_stand_ins"

_CHECK = """
import nccl
from cuda.core import Buffer, Device, system

assert system.get_num_devices() == 2
Device(1).set_current()
stream = Device().create_stream()
stream.record().sync()
stream.close()
buffer = Buffer.allocate(64)
assert Buffer.from_handle(buffer.handle, 64).device_id == 1
buffer.close()
Device().sync()

import hip
print(f"cuda.core works with hip-python for ROCm {hip.ROCM_VERSION_NAME}, over a stand-in HIP")
"""


def _compile(source: str, target: Path, *flags: object) -> Path:
    target = target.absolute()
    target.parent.mkdir(parents=True, exist_ok=True)
    compiler = shlex.split(os.environ.get("CC") or "cc")
    command = [*compiler, "-shared", "-fPIC", "-pthread", SOURCES / source, "-o", target]
    # Two copies in one process must not call each other's functions.
    linking = ["-Wl,-Bsymbolic", f"-Wl,-soname,{target.name}"]
    subprocess.run([*command, *linking, *map(str, flags)], check=True)
    return target


def build_hip(folder: Path, name: str = "libamdhip64.so.7") -> Path:
    """The stand-in HIP runtime, with `name` as its file name and SONAME."""
    return _compile("hip.c", folder / name)


def build_rccl(hip: Path, host: Path, symbols: Iterable[str]) -> Path:
    """The stand-in for RCCL on a GPU, beside `hip`, with those `symbols` that `host` has."""
    own = set(re.findall(r"^int (nccl\w+)", (SOURCES / "rccl.c").read_text(), re.MULTILINE))
    backend = ctypes.CDLL(str(host))
    forwarded = [f"FORWARD({name})" for name in set(symbols) - own if hasattr(backend, name)]
    escaped_path = "".join(f"\\{byte:03o}" for byte in os.fsencode(host))
    defines = [f'-DHOST_PATH="{escaped_path}"', f"-DFORWARDED={' '.join(forwarded)}"]
    target = hip.with_name("librccl.so.1")
    return _compile("rccl.c", target, *defines, hip, "-ldl", "-Wl,-rpath,$ORIGIN")


def build_bridge(folder: Path) -> Path:
    """A HIP library for NVIDIA GPUs. Put its folder on LD_LIBRARY_PATH."""
    # nvcc is often a wrapper script, so only it can say where the toolkit is.
    plan = subprocess.run(
        ["nvcc", "--dryrun", "-c", SOURCES / "bridge.c"], capture_output=True, text=True, check=True
    )
    toolkit = Path(re.findall(r"^#\$ TOP=(.*)$", plan.stderr, re.MULTILINE)[0]).resolve()
    lib = toolkit / "lib64" if (toolkit / "lib64").is_dir() else toolkit / "lib"
    flags = [f"-I{toolkit / 'include'}", f"-L{lib}", "-lcudart", f"-Wl,-rpath,{lib}"]
    return _compile("bridge.c", folder / "libamdhip64.so", *flags)


def check() -> int:
    """Drive the stand-in through the installed shim and hip-python; give the exit status."""
    with tempfile.TemporaryDirectory() as folder:
        preload = f"import ctypes; ctypes.CDLL({str(build_hip(Path(folder)))!r})"
        variables = {**os.environ, "NCCL4PY_BACKEND": "", "STAND_IN_HIP_DEVICES": "2"}
        return subprocess.run([sys.executable, "-c", preload + _CHECK], env=variables).returncode


def main() -> int:
    parser = argparse.ArgumentParser(description="Build a stand-in for HIP, and print its path.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("check")
    builders = {"hip": build_hip, "bridge": build_bridge}
    for name in builders:
        commands.add_parser(name).add_argument("folder", type=Path)
    args = parser.parse_args()
    try:
        if args.command == "check":
            return check()
        print(builders[args.command](args.folder))
    except (OSError, subprocess.CalledProcessError) as error:
        parser.exit(1, f"cannot build the library: {error}\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
