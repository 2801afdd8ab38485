"""What the loaded library can do, decided by the symbols that it has."""

from __future__ import annotations

from nccl import _library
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
    """Whether the loaded library has a feature: a key of `features()`, or a C function's name."""
    if not isinstance(name, str) or not (name in FEATURES or name.startswith("nccl")):
        raise WrongValue(
            f"{name!r} is not a feature: pass a C function's name, or one of {', '.join(FEATURES)}."
        )
    return bool(symbols.find(FEATURES.get(name, name)))
