"""What the loaded library can do, by the symbols that it has and its known faults."""

from __future__ import annotations

from nccl import _backend, _faults, _library
from nccl._errors import WrongValue
from nccl.bindings._internal import symbols

# Each feature, and a function that only a library with it has.
FEATURES = {
    "split": "ncclCommSplit",
    "mem_alloc": "ncclMemAlloc",
    "registration": "ncclCommRegister",
    "simulation": "ncclGroupSimulateEnd",
    "scalable_init": "ncclCommInitRankScalable",
    "shrink": "ncclCommShrink",
    "windows": "ncclCommWindowRegister",
    "allreduce_with_bias": "ncclAllReduceWithBias",
    "revoke": "ncclCommRevoke",
    "grow": "ncclCommGrow",
    "suspend": "ncclCommSuspend",
    "mem_stats": "ncclCommMemStats",
    "signals": "ncclSignal",
    "params": "ncclParamGetParameter",
    "properties": "ncclCommQueryProperties",
    "device_api": "ncclDevCommCreate",
    "peer_pointers": "ncclGetPeerDevicePointer",
    "cft": "ncclTeamCft",
    "collective_config": "ncclAllReduceConfig",
    "encryption": "ncclSetEncryption",
}


def backend() -> str:
    """Which kind of library serves: "rccl" for one that drives GPUs, or "host"."""
    return _library.load().backend


def features() -> dict[str, bool]:
    """Every feature that some library lacks, and whether the loaded one has it."""
    return {name: supports(name) for name in FEATURES}


def supports(name: str) -> bool:
    """Whether the loaded library has a feature on the current GPU.

    `name` is a key of `features()`, or a C function's name.
    """
    if not isinstance(name, str) or not (name in FEATURES or name.startswith("nccl")):
        raise WrongValue(
            f"{name!r} is not a feature: pass a C function's name, or one of {', '.join(FEATURES)}."
        )
    function = FEATURES.get(name, name)
    if not symbols.find(function):
        return False
    if function == FEATURES["allreduce_with_bias"]:
        return not _faults.lacks_bias_kernels(_backend.get().current_device())
    return True
