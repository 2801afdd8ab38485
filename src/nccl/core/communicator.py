"""The communicator: its identity, its waits and its end. Its other methods come from mixins."""

from __future__ import annotations

from typing import TYPE_CHECKING, SupportsIndex

from nccl import _library, _runtime, bindings
from nccl._errors import NcclInvalid
from nccl._hip_compat.cuda_core_shim import Device, _drivers
from nccl._waiting import expiry, resolve_timeout, wait_until
from nccl.bindings import Result
from nccl.bindings._internal import native, symbols
from nccl.core import _steps
from nccl.core._compiled.base import Collectives, stream_handle
from nccl.core._compiled.refusals import integer
from nccl.core._creation import Creation
from nccl.core._device_api import unsupported_method
from nccl.core._link import Link
from nccl.core._properties import NCCLCommProperties, Properties
from nccl.core._registration import Registration
from nccl.core._uneven import Uneven
from nccl.core.bootstrap import Bootstrap
from nccl.core.config import NCCLCollConfig, NCCLConfig, VendorOption, WaitSignalDesc
from nccl.core.constants import CommSuspendFlag
from nccl.core.cuda import CudaDeviceContext, get_cuda_device
from nccl.core.typing import NcclStreamSpec

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = [
    "Communicator",
    "NCCLCollConfig",
    "NCCLCommProperties",
    "NCCLConfig",
    "VendorOption",
    "WaitSignalDesc",
]

_SUSPENDED = "is suspended: call resume() first"


class Communicator(Collectives, Uneven, Creation, Bootstrap, Registration, Properties):
    """A group of ranks that communicate. Make one with `from_env`, `init` or their kin.

    `Communicator(ptr)` wraps an existing `ncclComm_t`, and `Communicator()` is null. A `with`
    block destroys it on success and aborts it on an exception; garbage collection does neither.

    On a GPU, a call queues work on `stream` and returns. `stream` is None for the null stream,
    `CURRENT_STREAM`, a stream object or a handle. On the host backend a call has finished when it
    returns. An unfit argument raises `NcclInvalid` before the library is called.
    """

    def __init__(self, ptr: SupportsIndex | None = None) -> None:
        self._link = Link.of(ptr)

    @property
    def ptr(self) -> int:
        """The `ncclComm_t`, for `nccl.bindings` or Cython; 0 if there is none."""
        link: Link = self._link
        return 0 if link.closed else link.handle

    @property
    def is_valid(self) -> bool:
        """Whether there is a handle that has not been closed."""
        return bool(self.ptr)

    @property
    def rank(self) -> int:
        """This rank's number."""
        return self._link.identify().rank

    @property
    def nranks(self) -> int:
        """The number of ranks."""
        return self._link.identify().nranks

    @property
    def device(self) -> Device:
        """The GPU, as a `cuda.core` Device. The host backend has none, and raises."""
        link: Link = self._link.identify()
        library = _library.load()
        if _drivers.on_host():
            return Device()
        if library.backend == "host":
            raise NcclInvalid(
                f"this communicator has no GPU: it runs on the host backend. {library.reason} "
                "nccl.core.backend() tells beforehand."
            )
        return get_cuda_device(link.device)

    def __repr__(self) -> str:
        link: Link = self._link
        if link.closed:
            return f"<Communicator: null (ptr=0){', closed' if link.reaper else ''}>"
        if not link.identified and link.handle and link.status() == Result.Success:
            link.ask_identity()
        backend = _library.load().backend
        if not link.identified:
            return f"<Communicator: not ready, backend={backend}, ptr={link.handle:#x}>"
        device = "cpu" if backend == "host" else link.device
        return (
            f"<Communicator: rank={link.rank}/{link.nranks}, device={device}, "
            f"backend={backend}, ptr={link.handle:#x}>"
        )

    def get_async_error(self) -> Result:
        """`Result.Success`, `InProgress` for an unfinished non-blocking call, or the failure."""
        return Result(self._link.poll())

    def get_last_error(self) -> str:
        """The library's last message, which may come from an earlier call."""
        with self._link as handle:
            return bindings.get_last_error(handle)

    def synchronize(
        self, stream: NcclStreamSpec | None = None, timeout: float | None = None
    ) -> None:
        """Wait until the work on `stream` has finished, watching for errors meanwhile.

        A failure, such as a dead peer, raises `NCCLError` and leaves the communicator to be
        shrunk or aborted. Ctrl-C aborts it; so does `timeout` in seconds, with `TimeoutError`.
        """
        link: Link = self._link
        seconds = resolve_timeout(timeout)
        if native.group_depth():
            raise NcclInvalid("a group's calls start when it ends: synchronize() after that.")
        on_gpu = _library.load().backend != "host"
        if on_gpu and not link.closed and not _runtime.available():
            raise NcclInvalid("no GPU runtime was found to ask: synchronize the stream itself.")
        handle = None

        def finished() -> bool:
            nonlocal handle
            # On the host, calls that succeeded are complete, whatever became of a peer since.
            if on_gpu or not link.ready:
                link.raise_for(status := link.poll())
                if status == Result.InProgress:
                    return False
            if handle is None:
                handle = stream_handle(link.identify(), stream)
            if not on_gpu:
                return True
            with CudaDeviceContext(link.device):
                done = _runtime.stream_done(handle)
            # A kernel that gave up also finishes, so look for its error afterwards.
            if done:
                link.raise_for(link.poll())
            return done

        try:
            in_time = wait_until(finished, seconds)
        except KeyboardInterrupt:
            link.expire("was aborted when its wait was interrupted")
            raise
        if not in_time:
            link.expire()
            who = f"rank {link.rank} of {link.nranks}" if link.identified else "an unfinished init"
            raise expiry(seconds, f"the work on the stream to finish in synchronize ({who})")

    def finalize(self) -> None:
        """Flush the communicator's work, after which it can only be destroyed."""
        link: Link = self._link
        if link.closed or link.finalized:
            return
        link.prepare()
        link.finalized = True
        link.refuse("has been finalized, and can only be destroyed")

        def undo() -> None:
            link.finalized = False
            link.refuse("")

        _steps.submit(
            link, "finalize to flush all work", lambda: bindings.comm_finalize(link.handle), undo
        )

    def destroy(self) -> None:
        """Wait for the communicator's work, then free it and its resources.

        One that has failed is aborted. A second call does nothing.
        """
        link: Link = self._link
        if not link.closed:
            link.refuse("has been destroyed")
            _steps.Destroy(link).submit()

    def abort(self) -> None:
        """Stop the communicator's work and free it. Any thread may call it, in any state."""
        self._link.abort()

    def revoke(self, flags: int = 0) -> None:
        """Stop the communicator's work but keep it, to split, shrink or destroy."""
        with self._link.identify() as handle:
            bindings.comm_revoke(handle, integer("flags", flags, 0))
        self._link.ready = False

    def suspend(self, flags: CommSuspendFlag = CommSuspendFlag.MEM) -> None:
        """Release the communicator's GPU memory until `resume`. Every rank must call it."""
        link: Link = self._link.prepare()
        symbols.need("ncclCommSuspend")
        bits = integer("flags", flags, 0)
        link.refuse(_SUSPENDED)
        _steps.submit(
            link,
            "all ranks to call suspend",
            lambda: bindings.comm_suspend(link.handle, bits),
            lambda: link.refuse(""),
        )

    def resume(self) -> None:
        """Undo `suspend`. Every rank must call it."""
        link: Link = self._link.identify()
        symbols.need("ncclCommResume")
        link.settle()
        before = link.refusal
        if before not in ("", _SUSPENDED):
            link.prepare()

        def resume() -> None:
            bindings.comm_resume(link.handle)
            link.refuse("")

        _steps.submit(link, "all ranks to call resume", resume, lambda: link.refuse(before))

    create_dev_comm = unsupported_method("create_dev_comm")

    def __enter__(self) -> Self:
        if self._link.closed and self._link.reaper:
            raise self._link.closed_error()
        return self

    def __exit__(self, exc_type: object, exc_value: object, traceback: object) -> None:
        if exc_type is None:
            self.destroy()
        else:
            self._link.expire("has been aborted")
