"""The package's exceptions."""

from __future__ import annotations

_SEE_LOG = "Run again with NCCL_DEBUG=WARN for the library's log."
# By status: its name, what it means, and what to try next.
_STATUSES = {
    0: ("Success", "no error", ""),
    1: (
        "UnhandledCudaError",
        "unhandled cuda error",
        "A call to the GPU runtime failed: `python -m nccl doctor` checks this machine.",
    ),
    2: (
        "SystemError",
        "unhandled system error",
        "`python -m nccl doctor` checks the network interfaces and shared memory.",
    ),
    3: ("InternalError", "internal error", _SEE_LOG),
    4: ("InvalidArgument", "invalid argument", "Check the arguments of this call."),
    5: ("InvalidUsage", "invalid usage", "Check that all ranks make the same calls in order."),
    6: (
        "RemoteError",
        "remote process exited or there was a network error",
        "Abort this communicator, or shrink() it to the ranks that are left.",
    ),
    7: ("InProgress", "operation in progress", "Poll get_async_error() until it has finished."),
    8: ("Timeout", "timeout", "Check that every rank is running, or allow more time."),
}
_UNKNOWN_STATUS = ("Unknown", "unknown result code", _SEE_LOG)


class NcclInvalid(Exception):
    """An argument or a state that was refused before the library was called."""

    def __init__(self, msg: str) -> None:
        super().__init__(msg)
        self.msg = msg

    def __repr__(self) -> str:
        return f"<NcclInvalid: {self.msg}>"


# NVIDIA's nccl4py raises the built-in classes in these cases, and programs may catch them.
class WrongType(NcclInvalid, TypeError):
    """An argument of the wrong type."""


class WrongValue(NcclInvalid, ValueError):
    """An argument that is out of range."""


class Closed(NcclInvalid, RuntimeError):
    """A use of something that has been closed."""


class NCCLError(Exception):
    """A failure that the library reported; `status` is its result code."""

    def __init__(self, status: int, detail: str = "") -> None:
        self.status = int(status)
        self._detail = detail
        name, meaning, advice = _STATUSES.get(self.status, _UNKNOWN_STATUS)
        headline = f"{name} ({self.status}): {meaning}"
        super().__init__(f"{headline}\n{detail}\n{advice}" if detail else headline)

    def __reduce__(self) -> tuple[type[NCCLError], tuple[int, str]]:
        return type(self), (self.status, self._detail)


class LibraryTimeoutError(NCCLError, TimeoutError):
    """The library's own Timeout status, which `except TimeoutError` catches too."""


class NotSupportedError(RuntimeError):
    """No library could be loaded."""


class FunctionNotFoundError(NotImplementedError):
    """The loaded library lacks a function."""


class PeerFailure(RuntimeError):
    """Another rank failed, and has told everyone."""
