"""The package's exceptions. `NCCLBaseError` is the base of them all."""

from __future__ import annotations

SEE_LOG = "Run again with NCCL_DEBUG=WARN for the library's log."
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
    3: ("InternalError", "internal error", SEE_LOG),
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
_UNKNOWN_STATUS = ("Unknown", "unknown result code", SEE_LOG)
INVALID_USAGE, REMOTE_ERROR, TIMEOUT = 5, 6, 8


def usual_advice(status: int) -> str:
    return _STATUSES.get(status, _UNKNOWN_STATUS)[2]


class NCCLBaseError(Exception):
    """The base of every exception that this package defines.

    If it came from a communicator, `comm_name` and `rank` say which. `peer` is the rank that died,
    left or was waited for, where that is known. Each is otherwise None.
    """

    def __init__(self, message: str = "") -> None:
        super().__init__(message)
        # Not defaults on the class: Ray's copy of an error forwards only what its class lacks.
        self.comm_name: str | None = None
        self.rank: int | None = None
        self.peer: int | None = None

    def _extend(self, sentence: str) -> None:
        """Add to the end of the message."""
        separator = "\n" if "\n" in str(self) else " "
        self.args = (f"{self}{separator}{sentence}",)

    def __reduce__(self) -> tuple[object, ...]:
        # The subclasses' constructors differ, and a message may have been extended since.
        return _blank, (type(self),), {**vars(self), "args": self.args}


def _blank(kind: type[NCCLBaseError]) -> NCCLBaseError:
    return kind.__new__(kind)


class NcclInvalid(NCCLBaseError):
    """An argument or a state that was refused before the library was called."""

    def __init__(self, msg: str) -> None:
        super().__init__(msg)
        self.msg = msg

    def _extend(self, sentence: str) -> None:
        super()._extend(sentence)
        self.msg = str(self)

    def __repr__(self) -> str:
        return f"<NcclInvalid: {self.msg}>"


# NVIDIA's nccl4py raises the built-in classes in these cases, and programs may catch them.
class WrongType(NcclInvalid, TypeError):
    """An argument of the wrong type."""


class WrongValue(NcclInvalid, ValueError):
    """An argument that is out of range."""


class Closed(NcclInvalid, RuntimeError):
    """A use of something that has been closed."""


class UnknownOption(NcclInvalid, AttributeError):
    """An assignment to an option that does not exist."""


class RanksDiffer(NcclInvalid):
    """The ranks have made a call differently, and none has got a wrong result from it."""


class NCCLError(NCCLBaseError):
    """A failure that the library reported; `status` is its result code."""

    def __init__(self, status: int, detail: str = "", advice: str | None = None) -> None:
        self.status = int(status)
        name, meaning, usual = _STATUSES.get(self.status, _UNKNOWN_STATUS)
        lines = [f"{name} ({self.status}): {meaning}"]
        if detail:
            lines += [detail, usual if advice is None else advice]
        super().__init__("\n".join(lines).rstrip())


class RanksDifferError(RanksDiffer, NCCLError):
    """A difference that was found once some rank had begun the call. It fails the communicator."""

    def __init__(self, message: str) -> None:
        NCCLBaseError.__init__(self, message)
        self.msg, self.status = message, INVALID_USAGE


class NCCLTimeoutError(NCCLError, TimeoutError):
    """A wait that ran out of time, on any backend. Its `status` is `Result.Timeout`."""

    def __init__(self, message: str) -> None:
        NCCLBaseError.__init__(self, message)
        self.status = TIMEOUT


class HIPError(NCCLBaseError, RuntimeError):
    """A call into the HIP runtime failed; `status` is its `hipError_t`."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class NotSupportedError(NCCLBaseError, RuntimeError):
    """No library could be loaded."""


class FunctionNotFoundError(NCCLBaseError, NotImplementedError):
    """The loaded library lacks a function."""


class JoinError(NCCLBaseError, RuntimeError):
    """The ranks cannot all join: one has ended, or two claim one number."""


class PeerFailure(NCCLBaseError, RuntimeError):
    """Another rank failed, and has told everyone."""
