"""Looking functions up in the loaded library, and wording its failures."""

from __future__ import annotations

import ctypes
import os

from nccl import _backend, _faults, _library
from nccl._errors import (
    INVALID_USAGE,
    REMOTE_ERROR,
    SEE_LOG,
    TIMEOUT,
    FunctionNotFoundError,
    NCCLError,
    NCCLTimeoutError,
    usual_advice,
)

_RUNTIME_ERROR, _SYSTEM_ERROR, _INVALID_ARGUMENT = 1, 2, 4
# RCCL up to ROCm 7.2 has only these spellings, and later releases mean to drop them.
_OLDER_SPELLINGS = {"ncclAlltoAll": "ncclAllToAll", "ncclAlltoAllv": "ncclAllToAllv"}
# The status with which each function fails on a communicator that has no symmetric memory.
_WITHOUT_SYMMETRIC_MEMORY = {
    "ncclDevCommCreate": INVALID_USAGE,
    "ncclGetPeerDevicePointer": _INVALID_ARGUMENT,
    "ncclGetLsaDevicePointer": _INVALID_ARGUMENT,
    "ncclGetLsaMultimemDevicePointer": _INVALID_ARGUMENT,
    "ncclGetMultimemDevicePointer": _INVALID_ARGUMENT,
}

# How the warnings begin that RCCL gives and then goes on. None is the cause of a failure.
_ADVICE = (
    'Missing "',
    "NUMA auto balancing",
    "HSA_NO_SCRATCH_RECLAIM",
    "Failed to find ROCm runtime",
    "Failed to load ROCr",
    "DMA_BUF Support",
    "MSCCL++: ",
    "NCCL_WORK_FIFO_BYTES",
)

# The library's last message when we last looked, and the failure that it explained.
_seen: tuple[str, tuple[int, str] | None] = ("", None)


def find(symbol: str) -> int:
    """The address of a function in the loaded library, or 0."""
    library = _library.load()
    older = _OLDER_SPELLINGS.get(symbol)
    return library.address(symbol) or (library.address(older) if older else 0)


def need(symbol: str) -> int:
    """The address of a function, or an error if the loaded library lacks it."""
    if address := find(symbol):
        return address
    library = _library.load()
    code = library.version_code
    remedy = "RCCL on a GPU" if library.backend == "host" else "a newer ROCm release"
    raise FunctionNotFoundError(
        f"{symbol} is not in the loaded library, version {dotted(code)} (code {code}) at "
        f"{library.path}. It may be in {remedy}; nccl.core.supports({symbol!r}) tells beforehand."
    )


def dotted(version_code: int) -> str:
    """A version code as major.minor.patch."""
    major, rest = divmod(version_code, 10000 if version_code >= 10000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


def require(symbol: str, wait_hook: int) -> int:
    """The address of a function that is about to be called, with the host backend's hook set."""
    address = need(symbol)
    if set_hook := find("nccl4pyHostSetWaitHook"):
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(set_hook)(wait_hook)
    return address


def _last_message() -> str:
    address = find("ncclGetLastError")
    if not address:
        return ""
    message = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_void_p)(address)(None)
    text = (message or b"").decode(errors="replace").strip()
    return "" if text.startswith(_ADVICE) else text


def forget_last_message() -> None:
    """Count the library's present message as old: RCCL also sets one when calls succeed."""
    global _seen
    message = _last_message()
    if message != _seen[0]:
        _seen = message, None


def _fresh_message(status: int, action: str) -> str:
    """The library's last message, unless it was left by an earlier and different failure."""
    global _seen
    message = _last_message()
    # The host backend writes one for each failure. RCCL has one buffer that it never clears.
    if _library.load().backend == "rccl" and message == _seen[0]:
        return message if _seen[1] == (status, action) else ""
    _seen = message, (status, action)
    return message


def _likely_cause(status: int, action: str) -> str:
    """For a refusal that RCCL prints, but leaves no message about."""
    if (
        status == _SYSTEM_ERROR
        and action.startswith(("ncclGetUniqueId", "ncclCommInit"))
        and os.environ.get("HSA_NO_SCRATCH_RECLAIM") != "1"
        and _faults.SCRATCH_SETTING_REQUIRED.applies(_backend.get().current_device())
    ):
        return (
            "the library gave no cause. With older GPU firmware, this RCCL starts only if "
            "HSA_NO_SCRATCH_RECLAIM=1 is set before the program starts"
        )
    return ""


def device_api_advice() -> str:
    """What to try when the library refuses a call of the device API."""
    stack = _faults.stack_on(_backend.get().current_device())
    on_by_default = stack is not None and stack.gpu in ("", "gfx1250")
    if _faults.parameter("NCCL_CUMEM_ENABLE", int(on_by_default)) == 0:
        return (
            "The device API needs NCCL_CUMEM_ENABLE=1, which RCCL leaves off by default: set it "
            "for every rank before the program starts."
        )
    return (
        "The device API needs memory from mem_alloc, peer access among each machine's GPUs and, "
        "between machines, GPU-initiated networking: see comm.device_api_support."
    )


def error(status: int, action: str, cause: str | None = None) -> NCCLError:
    """The exception for a failed call, which must be this thread's latest."""
    if status == _RUNTIME_ERROR and (take_error := find("hipGetLastError")):
        # HIP keeps a failure until it is asked, and torch would blame its own next kernel.
        ctypes.CFUNCTYPE(ctypes.c_int)(take_error)()
    peer, advice = -1, usual_advice(status)
    if cause is None:
        if last_peer := find("nccl4pyHostLastPeer"):
            peer = ctypes.CFUNCTYPE(ctypes.c_int)(last_peer)()
        cause = _fresh_message(status, action) or _likely_cause(status, action)
        if cause and _library.load().backend == "host" and status != REMOTE_ERROR:
            advice = ""  # its messages end with their own
        if _WITHOUT_SYMMETRIC_MEMORY.get(action) == status:
            advice = device_api_advice()
    if cause:
        detail = f"{action}: {cause}"
    else:
        detail = f"{action} failed." if advice == SEE_LOG else f"{action} failed. {SEE_LOG}"
    if status == TIMEOUT:
        failure = NCCLTimeoutError(f"{detail} {advice}".rstrip())
    else:
        failure = NCCLError(status, detail, advice)
    failure.peer = peer if peer >= 0 else None
    return failure
