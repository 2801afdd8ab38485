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
_REMOTE_ERROR = 6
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


class RanksDiffer(NcclInvalid):
    """A collective that the ranks were about to make differently, found by NCCL4PY_CHECK."""


class NCCLError(Exception):
    """A failure that the library reported; `status` is its result code.

    From a communicator, `comm_name` and `rank` say where. `peer` is the rank that died, left or
    was late, if the library names one. Each is otherwise None.
    """

    comm_name: str | None = None
    rank: int | None = None
    peer: int | None = None

    def __init__(self, status: int, detail: str = "") -> None:
        self.status = int(status)
        self._detail = detail
        name, meaning, advice = _STATUSES.get(self.status, _UNKNOWN_STATUS)
        headline = f"{name} ({self.status}): {meaning}"
        # A cause is one sentence. A second is advice of its own, or says where the log is.
        _, _, own = detail.partition("\n")[0].partition(". ")
        if advice is _SEE_LOG if "NCCL_DEBUG" in own else own and self.status != _REMOTE_ERROR:
            advice = ""
        super().__init__(f"{headline}\n{detail}\n{advice}".rstrip() if detail else headline)

    def located(self, comm_name: str, rank: int, sentence: str) -> NCCLError:
        """The same failure, with the place where it was met."""
        import re

        error = type(self)(self.status, f"{self._detail}\n{sentence}".lstrip())
        error.comm_name, error.rank = comm_name, rank if rank >= 0 else None
        if named := re.search(r"rank (\d+) \(pid|waiting for ranks? (\d+)", self._detail):
            error.peer = int(named[1] or named[2])
        return error

    def __reduce__(self) -> tuple[type[NCCLError], tuple[int, str], dict[str, object]]:
        return type(self), (self.status, self._detail), vars(self)


class LibraryTimeoutError(NCCLError, TimeoutError):
    """The library's own Timeout status, which `except TimeoutError` catches too."""


class NotSupportedError(RuntimeError):
    """No library could be loaded."""


class FunctionNotFoundError(NotImplementedError):
    """The loaded library lacks a function."""


class PeerFailure(RuntimeError):
    """Another rank failed, and has told everyone."""
