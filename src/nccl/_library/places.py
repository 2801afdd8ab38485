"""Where ROCm's libraries and GPUs can be. Nothing here loads a library."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator

# Prefix of every absolute machine path, so that a made-up tree can stand for the machine.
ROOT = ""

_TOPOLOGY = "/sys/class/kfd/kfd/topology/nodes"


def on_machine(path: str) -> str:
    return ROOT + path


def read(path: str) -> str | None:
    """The text of a file, or None if it cannot be read."""
    try:
        with open(path, errors="surrogateescape") as file:
            return file.read()
    except OSError:
        return None


def entries(folder: str) -> list[str]:
    """The sorted names in a folder; none if it cannot be listed."""
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def _is_copy_of(stem: str, name: str) -> bool:
    """Whether a file name is `stem.so[.N]`, perhaps with the hash that auditwheel adds."""
    base, dot_so, _ = name.partition(".so")
    if not dot_so or not base.startswith(stem):
        return False
    tag = base[len(stem) :]
    return not tag or (len(tag) == 9 and tag[0] == "-" and not tag[1:].strip("0123456789abcdef"))


def copies_in(folder: str, stem: str) -> list[str]:
    """The paths of a library's files in a folder."""
    return [os.path.join(folder, name) for name in entries(folder) if _is_copy_of(stem, name)]


def mapped(stem: str) -> list[str]:
    """The paths of the copies of a library, such as "libamdhip64", that this process has."""
    paths: dict[str, None] = {}
    for line in (read("/proc/self/maps") or "").splitlines():
        if stem in line:
            path = line.split(maxsplit=5)[-1].removesuffix(" (deleted)")
            if _is_copy_of(stem, os.path.basename(path)):
                paths[path] = None
    return list(paths)


def gpu_nodes() -> list[dict[str, int]]:
    """The properties of each GPU that the amdgpu driver offers this process for computing."""
    nodes = []
    folder = on_machine(_TOPOLOGY)
    for node in sorted(entries(folder), key=lambda name: (len(name), name)):
        rows = (line.split() for line in (read(f"{folder}/{node}/properties") or "").splitlines())
        properties = {row[0]: int(row[1]) for row in rows if len(row) == 2 and row[1].isdecimal()}
        if properties.get("simd_count"):
            nodes.append(properties)
    return nodes


def under_wsl() -> bool:
    """Whether GPUs are reached through Windows, whose device file does not tell their make."""
    return os.path.exists(on_machine("/dev/dxg")) and not os.path.exists(on_machine("/dev/kfd"))


def only_nvidia_gpus() -> bool:
    """Whether this machine has NVIDIA's driver, and no GPU that is known to be AMD's."""
    drivers = "/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1"
    has_driver = any(os.path.exists(on_machine(path)) for path in drivers)
    return has_driver and (under_wsl() or why_no_gpu() is not None)


def why_no_gpu() -> str | None:
    """Why this machine counts as having no AMD GPU; None if it has one, or may have."""
    if under_wsl():
        return None
    if not os.path.exists(on_machine("/dev/kfd")):
        return "there is no /dev/kfd"
    # Where /sys is hidden, the device file is all there is to go by.
    if entries(on_machine(_TOPOLOGY)) and not gpu_nodes():
        return "the amdgpu driver lists none"
    return None


def folders() -> Iterator[tuple[str, str]]:
    """The folders to seek RCCL in, best first, each with the words that describe it."""
    # An RCCL from elsewhere could bring a second HIP runtime into the process.
    for hip in mapped("libamdhip64"):
        yield os.path.dirname(hip), "beside the HIP runtime that this process already has"
    for folder in _torch_folders():
        yield folder, "in torch's wheel"
    for folder in _rocm_sdk_folders():
        yield folder, "in rocm_sdk's wheels"
    if sys.prefix != "/usr":  # the system's own Python has no environment
        yield from _under(sys.prefix, "in the Python environment")
    # A site's RCCL module adds itself here, and leaves ROCM_PATH as the ROCm module set it.
    for folder in filter(None, os.environ.get("LD_LIBRARY_PATH", "").replace(";", ":").split(":")):
        yield os.path.abspath(folder), "on LD_LIBRARY_PATH"
    yield from _under(os.environ.get("ROCM_PATH"), "under ROCM_PATH")
    yield from _under(os.environ.get("HIP_PATH"), "under HIP_PATH")
    yield from _under(on_machine("/opt/rocm"), "under /opt/rocm")


def _under(prefix: str | None, where: str) -> Iterator[tuple[str, str]]:
    if prefix:
        for name in ("lib", "lib64"):
            yield os.path.abspath(os.path.join(prefix, name)), where


def wheel_runtime_folders() -> list[str]:
    """The folders in which wheels keep a HIP runtime of their own."""
    return _torch_folders() + _wheel_folders("_rocm_sdk_core")


def _torch_folders() -> list[str]:
    return [os.path.join(package, "lib") for package in _package_folders("torch")]


def _wheel_folders(name_start: str) -> list[str]:
    """The `lib` folders of installed packages whose name begins so."""
    return [
        os.path.abspath(os.path.join(site, name, "lib"))
        for site in dict.fromkeys(sys.path)
        if isinstance(site, str)
        for name in entries(site or ".")
        if name.startswith(name_start) and name.isidentifier()
    ]


def _package_folders(name: str) -> list[str]:
    """Where a package is installed, without importing it."""
    from importlib.util import find_spec

    try:
        spec = find_spec(name)
    except (ImportError, ValueError):
        return []
    return list(spec.submodule_search_locations or ()) if spec else []


def _rocm_sdk_folders() -> list[str]:
    found = _wheel_folders("_rocm_sdk_libraries")
    if len(found) == 1 or not _package_folders("rocm_sdk"):
        return found
    # With wheels for several GPU families, or a layout we don't know, only rocm_sdk can say.
    from importlib import import_module

    try:
        chosen = import_module("rocm_sdk").find_libraries("rccl")
    except Exception:
        return found
    return [os.path.dirname(path) for path in chosen] + found
