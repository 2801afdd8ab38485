"""The known faults of RCCL. No other code compares the library's version with a number."""

from __future__ import annotations

from typing import NamedTuple

from nccl import _backend

_UNMENDED = 10**6


class Fault(NamedTuple):
    versions: range  # of RCCL's version code
    gpus: tuple[str, ...]  # prefixes of architectures; none for all
    symptom: str
    handling: str
    report: str

    def applies(self, device: int) -> bool:
        """Whether the loaded library has this fault on a GPU."""
        backend = _backend.get()
        gpu = backend.architecture(device)
        if not gpu or backend.library.version_code not in self.versions:
            return False
        return not self.gpus or gpu.startswith(self.gpus)


def _row(versions: range, symptom: str, handling: str, report: str = "") -> Fault:
    return Fault(versions, (), symptom, handling, report)


NULL_STREAM_UNORDERED = _row(
    range(23004),
    "A call that follows one on the null stream is not ordered after it, and their data mix.",
    "We order the two streams.",
    "ROCm/rocm-systems#5800",
)
LONE_ALLTOALL_HANGS = _row(
    range(22707, 22804),
    "An all-to-all, gather or scatter of one rank hangs.",
    "We make it a broadcast.",
)
LONE_BIAS_DROPPED = _row(
    range(22707, _UNMENDED),
    "An all-reduce of one rank drops the bias.",
    "The call is refused.",
)
EARLY_SUCCESS = _row(
    range(_UNMENDED),
    "A non-blocking gather, scatter or all-to-all reports success while it is in progress.",
    "We ask for the communicator's state after each call.",
)
ABORT_FREES_AT_ONCE = _row(
    range(22200),
    "An abort frees the communicator under a call that is blocked in it.",
    "We give such a call half a second to end.",
)
