"""Builds the profile of a ROCm release: a stand-in for that release's RCCL.

A profile forwards to the installed host backend, limited to the release's symbols, version code
and config size. It shows that we cope with what a release lacks, not how its RCCL behaves.

    NCCL_LIBRARY=$(python tests/support/profiles.py 7.2 /tmp/profiles) python -m nccl selftest

This file needs only the standard library and a C compiler (`CC`), so that any install can run it.
"""

from __future__ import annotations

import argparse
import ctypes
import importlib.util
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Collection
from pathlib import Path

MATRIX = Path(__file__).resolve().parents[2] / "ci" / "matrix.toml"
HOST_FUNCTIONS = {"nccl4pyHostSetWaitHook", "nccl4pyHostLastPeer"}

# What each RCCL version added, by version code. test_declarations.py holds this table and the
# next against each release's own declarations.
_FUNCTIONS = {
    22005: """GetVersion GetUniqueId GetErrorString GetLastError MemAlloc MemFree GroupStart
        GroupEnd CommInitRank CommInitRankConfig CommInitAll CommSplit CommFinalize CommDestroy
        CommAbort CommCount CommCuDevice CommUserRank CommGetAsyncError CommRegister CommDeregister
        RedOpCreatePreMulSum RedOpDestroy AllReduce Reduce Broadcast Bcast AllGather ReduceScatter
        Gather Scatter AllToAll AllToAllv Send Recv""",
    22203: "GroupSimulateEnd",
    22606: "CommInitRankScalable ResetDebugInit",
    22707: "CommShrink CommWindowRegister CommWindowDeregister AllReduceWithBias",
    22803: "AlltoAll AlltoAllv",
    23004: """CommRevoke CommGrow CommGetUniqueId CommSuspend CommResume CommMemStats WinGetUserPtr
        PutSignal Signal WaitSignal ParamBind ParamGet ParamGetStr ParamGetParameter ParamDumpAll
        ParamGetAllParameterKeys ParamGetI8 ParamGetI16 ParamGetI32 ParamGetI64 ParamGetU8
        ParamGetU16 ParamGetU32 ParamGetU64""",
}
# Where the last field of ncclConfig_t ends.
_CONFIG_END = {22005: 44, 22606: 48, 22707: 72, 22803: 80, 23004: 92}
# The device API, as read in RCCL's source. No hip-python declares it.
_OUTSIDE_THE_HEADER = {
    22803: """DevCommCreate DevCommDestroy TeamWorld TeamLsa TeamRail TeamRankToWorld TeamRankToLsa
        LsaBarrierCreateRequirement LLA2ACalcSlots LLA2ACreateRequirement""",
    23004: """CommQueryProperties GinBarrierCreateRequirement GetPeerDevicePointer
        GetLsaDevicePointer GetLsaMultimemDevicePointer GetMultimemDevicePointer""",
}

# The parameters of the functions that take a config.
_CONFIG_TAKERS = {
    "ncclCommInitRankConfig": "void *comm, int nranks, UniqueId id, int rank, void *config",
    "ncclCommInitRankScalable": "void *comm, int n, int rank, int nids, void *ids, void *config",
    "ncclCommSplit": "void *comm, int color, int key, void *out, void *config",
    "ncclCommShrink": "void *comm, void *ranks, int n, void *out, void *config, int flags",
    "ncclCommGrow": "void *comm, int n, void *id, int rank, void *out, void *config",
}

_PRELUDE = """
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct { char bytes[128]; } UniqueId;
typedef union { size_t size; int words[CONFIG_SIZE / sizeof(int)]; } Config;

/* Opened, not linked: dlsym would find a linked library's symbols through our handle. */
static void *host;
__attribute__((constructor)) static void open_host(void) {
    if (!(host = dlopen(HOST_PATH, RTLD_NOW | RTLD_LOCAL))) {
        fprintf(stderr, "profile: %s\\n", dlerror());
        abort();
    }
}

static void *cut_to_size(Config *copy, const void *config) {
    if (!config) return NULL;
    size_t size = *(const size_t *)config;
    if (size > sizeof *copy) size = sizeof *copy;
    memcpy(copy, config, size);
    copy->size = size;
    /* The release's padding is a field of the host backend's config. */
    if (CONFIG_END < CONFIG_SIZE) copy->words[CONFIG_END / sizeof(int)] = INT_MIN;
    return copy;
}

int ncclGetVersion(int *version) {
    if (!version) return 4;
    *version = VERSION_CODE;
    return 0;
}

/* An indirect function resolves to the host backend's own, so it needs no signature. */
#define FORWARD(name) \\
    static void (*find_##name(void))(void) { return (void (*)(void))dlsym(host, #name); } \\
    void name(void) __attribute__((ifunc("find_" #name)));
"""


def releases() -> dict[str, str]:
    """The RCCL version of each ROCm release that has a hip-python, oldest first."""
    # Python 3.10 has no tomllib.
    table = r'^\[rocm\."([^"]+)"\]\n(?:(?!\[).*\n)*?rccl *= *"([^"]+)"'
    return dict(re.findall(table, MATRIX.read_text(), re.MULTILINE))


def every_release() -> dict[str, str]:
    """The same, followed by the releases whose declarations we cannot check."""
    return releases() | dict(re.findall(r'^"([\d.]+)" = "(.+)"', MATRIX.read_text(), re.MULTILINE))


def distinct_releases() -> list[str]:
    """One release for each RCCL version, oldest first: a profile depends on nothing else."""
    return list({rccl: rocm for rocm, rccl in every_release().items()}.values())


def version_code(rocm: str) -> int:
    known = every_release()
    if rocm not in known:
        raise ValueError(f"unknown ROCm release {rocm!r}; the known ones: {', '.join(known)}")
    major, minor, patch = map(int, known[rocm].split("."))
    return major * 10000 + minor * 100 + patch


def _added_by(rocm: str, table: dict[int, str]) -> set[str]:
    added = (names for since, names in table.items() if since <= version_code(rocm))
    return {f"nccl{name}" for names in added for name in names.split()}


def symbols(rocm: str) -> set[str]:
    """The functions of the release's RCCL."""
    return _added_by(rocm, _FUNCTIONS)


def exported(rocm: str) -> set[str]:
    """Those, and the ones that we bind which its rccl.h leaves out."""
    return symbols(rocm) | _added_by(rocm, _OUTSIDE_THE_HEADER)


def config_end(rocm: str) -> int:
    """The offset at which the last field of the release's ncclConfig_t ends."""
    code = version_code(rocm)
    return max(end for since, end in _CONFIG_END.items() if since <= code)


def config_size(rocm: str) -> int:
    return (config_end(rocm) + 7) // 8 * 8


def host_backend() -> Path:
    """The host backend of the installed package."""
    spec = importlib.util.find_spec("nccl")
    for folder in (spec.submodule_search_locations or ()) if spec else ():
        for path in Path(folder).glob("libnccl4py-host*.so"):
            return path.resolve()
    raise FileNotFoundError("a profile needs nccl4py, with its host backend, to be installed")


def build(rocm: str, folder: str | os.PathLike[str], *, host: Path | None = None) -> Path:
    """Compile the release's profile into a folder, and give its path."""
    wanted = symbols(rocm) - {"ncclGetVersion"} | HOST_FUNCTIONS
    host = host or host_backend()
    library = ctypes.CDLL(str(host))
    source = _source(rocm, host, [name for name in wanted if hasattr(library, name)])
    target = Path(folder, f"librccl-profile-{rocm}.so").absolute()
    target.parent.mkdir(parents=True, exist_ok=True)
    compiler = shlex.split(os.environ.get("CC") or "cc")
    # Renamed into place, because other ranks may be building or loading the same profile.
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        built = Path(scratch, target.name)
        command = [*compiler, "-shared", "-fPIC", "-x", "c", "-", "-o", built, "-ldl"]
        subprocess.run(command, input=source, text=True, check=True)
        built.replace(target)
    return target


def _source(rocm: str, host: Path, names: Collection[str], version: int = 0) -> str:
    escaped_path = "".join(f"\\{byte:03o}" for byte in os.fsencode(host))
    lines = [
        f'#define HOST_PATH "{escaped_path}"',
        f"#define VERSION_CODE {version or version_code(rocm)}",
        f"#define CONFIG_END {config_end(rocm)}",
        f"#define CONFIG_SIZE {config_size(rocm)}",
        _PRELUDE,
    ]
    for name in sorted(names):
        if parameters := _CONFIG_TAKERS.get(name):
            arguments = ", ".join(re.findall(r"(\w+)(?:,|$)", parameters))
            lines.append(
                f"int {name}({parameters}) {{\n"
                "    Config copy;\n"
                "    config = cut_to_size(&copy, config);\n"
                f'    return ((__typeof__(&{name}))dlsym(host, "{name}"))({arguments});\n'
                "}"
            )
        else:
            lines.append(f"FORWARD({name})")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description="Build a ROCm release's profile; print its path.")
    by_rccl = {rccl: rocm for rocm, rccl in every_release().items()}
    parser.add_argument("rocm", choices=[*every_release(), *by_rccl], help="or its RCCL's version")
    parser.add_argument("folder")
    args = parser.parse_args()
    try:
        print(build(by_rccl.get(args.rocm, args.rocm), args.folder))
    except (OSError, subprocess.CalledProcessError) as error:
        parser.exit(1, f"cannot build the profile: {error}\n")


if __name__ == "__main__":
    main()
