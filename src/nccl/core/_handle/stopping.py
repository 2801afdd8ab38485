"""Stopping a handle's kernels without freeing it, for shrink and revoke, on a GPU.

RCCL raises its abort flag, waits for a stream that is not behind the kernels, and lowers the flag
again. A kernel looks at the flag only now and then, so it goes on waiting, and so does every later
hipFree. The direct kernels never look at it.
"""

from __future__ import annotations

from contextlib import suppress

from nccl import _backend, _faults, bindings
from nccl._errors import NCCLError
from nccl._waiting import wait_until
from nccl.core._engine.states import State
from nccl.core._handle import teardown
from nccl.core._handle.handle import CommHandle, open_handles
from nccl.core._workarounds import direct, own_stream

# Seconds in which a kernel that waits for no peer, or the teardown after an abort, has ended.
_PATIENCE = 10.0
_REMEDY = "Only the end of the process stops one. Set RCCL_DDA_ENABLE=0 on every rank, and restart."


def refuse_if_unstoppable(handle: CommHandle) -> None:
    """Refuse to stop a handle that is waiting in what may be a direct kernel."""
    seconds = 0 if handle.state is State.STALLED else _PATIENCE
    if direct.may_be_waiting(handle) and not wait_until(handle.is_idle, seconds):
        raise _faults.DIRECT_KERNELS_IGNORE_ABORT.refusal(_REMEDY)


def refuse_if_gpu_is_held(device: int) -> None:
    """Refuse a new communicator, whose set-up would wait for ever for an aborted one's kernel."""
    for handle in open_handles():
        if handle.state is not State.ABORTING or handle.device != device:
            continue
        if direct.has_kernels(handle) and not teardown.await_freed(handle, _PATIENCE):
            stuck = f"The abort of {handle.title} has not freed this GPU."
            raise _faults.DIRECT_KERNELS_IGNORE_ABORT.refusal(f"{stuck} {_REMEDY}")


def before_shrink(handle: CommHandle) -> None:
    """See that a shrink with the abort flag keeps that up until the handle's kernels have ended."""
    if _faults.ABORT_FLAG_MISSED.applies(handle.device) and not handle.is_idle():
        _backend.get().select(handle.device)
        with suppress(NCCLError):  # The shrink will say what is wrong with the communicator.
            own_stream.follow_work(handle)


def revoke(handle: CommHandle, flags: int) -> None:
    """Revoke, with the abort flag up until the handle's kernels have ended."""

    def revoke_in_group(comm: int) -> None:
        bindings.group_start()  # The flag goes up at once, and down at the group's end.
        try:
            bindings.comm_revoke(comm, flags)
            wait_until(lambda: handle.is_idle() or handle.state >= State.ABORTING, handle.timeout)
        finally:
            bindings.group_end()

    refuse_if_unstoppable(handle)
    handle.cut_short("revoke()")
    handle.stop_counting()  # some ranks may have made a call that the others now never will
    if _faults.ABORT_FLAG_MISSED.applies(handle.device):
        handle.holding(revoke_in_group)
    else:
        handle.holding(bindings.comm_revoke, flags)
