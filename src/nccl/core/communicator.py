"""`Communicator`. Its collectives, sends and receives are compiled, in _engine/methods.pxi."""

from __future__ import annotations

import difflib
import functools
import math
import os
import typing
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, SupportsIndex, TypeVar, cast

from nccl import _backend, bindings
from nccl._errors import NcclInvalid, WrongType, WrongValue
from nccl._hip_compat.cuda_core_shim import Device
from nccl._integers import integer
from nccl._waiting import resolve_timeout, wait_until
from nccl.bindings import Result
from nccl.bindings._internal import symbols
from nccl.core import _creation, _objects, _properties, _registration, _requirements, _teams
from nccl.core._creation import Options
from nccl.core._engine.engine import (
    CommunicatorBase,
    Described,
    Group,
    refuse_in_group,
    with_own_methods,
)
from nccl.core._engine.records import CallRecord
from nccl.core._engine.states import State
from nccl.core._features import supports
from nccl.core._handle import stopping, teardown, watchdog
from nccl.core._handle.blocking import BlockingCall, Destroy
from nccl.core._handle.futures import AwaitableFuture
from nccl.core._handle.handle import CommHandle
from nccl.core._handle.timeouts import checked_timeout
from nccl.core._peer_arrays import Form
from nccl.core._properties import NCCLCommProperties
from nccl.core._requirements import (
    GinBarrierRequirement,
    LLA2ARequirement,
    LsaBarrierRequirement,
    NCCLDevCommRequirements,
    TeamRequirement,
)
from nccl.core._windows import release_unused_windows
from nccl.core.config import (
    NCCLCollConfig,
    NCCLConfig,
    VendorOption,
    WaitSignalDesc,
    unknown_option,
)
from nccl.core.constants import CURRENT_STREAM, CommShrinkFlag, CommSuspendFlag, WindowFlag
from nccl.core.cuda import _devices_are_the_cpu, get_cuda_device
from nccl.core.resources import (
    CustomRedOp,
    DevCommResource,
    RegisteredBufferHandle,
    RegisteredWindowHandle,
    keeping,
)
from nccl.core.team import NCCLTeam
from nccl.core.typing import (
    NcclBufferSpec,
    NcclCftTeamMode,
    NcclCommMemStat,
    NcclDataType,
    NcclGinType,
    NcclRedOp,
    NcclScalarSpec,
    NcclStreamSpec,
)
from nccl.core.utils import UniqueId, get_unique_id

if TYPE_CHECKING:
    from typing_extensions import Self
else:
    Self = getattr(typing, "Self", Any)  # from Python 3.11

__all__ = [
    "CallRecord",
    "Communicator",
    "GinBarrierRequirement",
    "LLA2ARequirement",
    "LsaBarrierRequirement",
    "NCCLCollConfig",
    "NCCLCommProperties",
    "NCCLConfig",
    "NCCLDevCommRequirements",
    "TeamRequirement",
    "VendorOption",
    "WaitSignalDesc",
]

T = TypeVar("T")
_Arguments = ParamSpec("_Arguments")
_Method = TypeVar("_Method", bound=Callable[..., Any])

# Nothing is mapped this low, so no stream's handle is here. 1 and 2 name CUDA's default streams.
_MEANT_AS_SECONDS = range(3, 2**16)
_OPTIONS = ("timeout", "on_timeout", "reproducible")
_WAITING_METHODS = ("barrier", "_object", "_scalar")  # by the ends of their names


def _located(method: _Method) -> _Method:
    """Have a method's refusals name the communicator and the rank."""

    @functools.wraps(method)
    def call(self: Communicator, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs)
        except NcclInvalid as refusal:
            self._handle.locate(refusal)
            raise

    return cast("_Method", call)


def _rendezvous():
    """Programs that pass the unique id themselves need not import the launchers."""
    from nccl._launch import rendezvous

    return rendezvous


@with_own_methods
class Communicator(CommunicatorBase):
    """A group of ranks that communicate. Make one with `from_env`, `init` or their kin.

    `Communicator(ptr)` wraps an existing `ncclComm_t`, and `Communicator()` is null. A `with`
    block destroys it on success and aborts it on an exception. One that is dropped while open
    is freed in the background, unless its `ptr` has been taken.

    On a GPU, a call queues work on `stream` and returns. `stream` is a stream object, a handle,
    `CURRENT_STREAM`, or None, which keeps order with both the null stream and the arrays' current
    one. On the host backend a call has finished when it returns. An unfit argument raises
    `NcclInvalid` before the library is called.

    Each method that makes a communicator takes `timeout`, in seconds, which is by default the
    parent's or NCCL4PY_TIMEOUT. When that runs out, or at Ctrl-C, the new communicator and its
    parent are aborted. `call_timeout` becomes the new communicator's own `timeout`.
    """

    _handle: CommHandle

    def __init__(self, ptr: SupportsIndex | None = None) -> None:
        self._adopt(CommHandle.of(ptr))

    def _adopt(self, handle: CommHandle) -> None:
        if (former := self._handle) is not None:
            # Another thread may be looking at it, with no lock on a free-threaded Python.
            handle.kept.append(former)
        if not handle.closed:
            watchdog.start_if_needed()
        handle.users += 1
        self._handle = handle

    def _ready(self, operation: str = "call") -> CommHandle:
        """The handle, once it is in a state for `operation`, a column of the state table."""
        handle = self._handle
        handle.require(operation)
        return handle

    def _make(self, plan: _creation.Plan) -> Self:
        try:
            self._adopt(plan.handle)
            teardown.make_room()
            plan.call.submit()
        except BaseException:
            plan.call.cancel()
            raise
        return self

    # Making one.

    @classmethod
    def init(
        cls,
        nranks: SupportsIndex,
        rank: SupportsIndex,
        unique_id: UniqueId | Sequence[UniqueId],
        config: NCCLConfig | None = None,
        *,
        timeout: float | None = None,
        call_timeout: float | None = None,
    ) -> Self:
        """Join a communicator as `rank` of `nranks`, on this thread's current GPU.

        All ranks pass the same `unique_id`, or the same list of them.
        """
        comm = cls()
        comm.initialize(nranks, rank, unique_id, config, timeout=timeout, call_timeout=call_timeout)
        return comm

    def initialize(
        self,
        nranks: SupportsIndex,
        rank: SupportsIndex,
        unique_id: UniqueId | Sequence[UniqueId],
        config: NCCLConfig | None = None,
        *,
        timeout: float | None = None,
        call_timeout: float | None = None,
    ) -> None:
        """`init`, into a communicator that is null or closed."""
        if not self._handle.closed:
            refusal = NcclInvalid("this communicator is already initialized: destroy it first.")
            raise self._handle.locate(refusal)
        # Options that were set on the null communicator are meant for this one.
        preset = self._handle.timekeeper if self._handle.is_null else None
        if preset and call_timeout is None:
            call_timeout = preset.own_timeout
        plan = _creation.init(nranks, rank, unique_id, Options(config, timeout, call_timeout))
        plan.handle.timekeeper.keeps = bool(preset and preset.keeps)
        plan.handle.reproducible = bool(preset and self._handle.reproducible)
        self._make(plan)

    @classmethod
    def init_all(
        cls,
        devices: SupportsIndex | Sequence[SupportsIndex] | None = None,
        *,
        timeout: float | None = None,
        call_timeout: float | None = None,
    ) -> list[Self]:
        """One rank for each GPU, all in this process. One thread must group its calls on them.

        `devices` is a list of GPUs, a count, or None for all. On the host backend it only sets
        the number of ranks, and None gives one.
        """
        chosen = _creation.device_list(devices)
        if not chosen:
            return []
        unique_id, options = get_unique_id(), Options(None, timeout, call_timeout)
        with Group():
            comms = [
                cls()._make(_creation.init(len(chosen), rank, unique_id, options, device))
                for rank, device in enumerate(chosen)
            ]
            for rank, comm in enumerate(comms):
                comm._handle.local_rank, comm._handle.all_ours = rank, True
        return comms

    @classmethod
    def from_env(
        cls,
        *,
        config: NCCLConfig | None = None,
        timeout: float | None = None,
        call_timeout: float | None = None,
    ) -> Self:
        """Join the ranks that a launcher started, on the GPU given by the local rank.

        Works under `python -m nccl run`, `torchrun`, `mpirun`, `srun`, Flux and PALS, and
        with `RANK`, `WORLD_SIZE` and `MASTER_ADDR` set by hand. Under plain `python` it
        gives a communicator of one rank on the current GPU.

        Every rank calls this, as with the other `from_*` constructors, and each call gives a new
        communicator. If one rank fails, it raises its own error and the others raise `PeerFailure`.
        `timeout` covers both the meeting and the library's init. With neither it nor
        NCCL4PY_TIMEOUT, they give up after 30 minutes.
        """
        return _rendezvous().from_env(_creation.Maker(cls.init, config, timeout, call_timeout))

    @classmethod
    def from_mpi(
        cls,
        comm: Any = None,
        *,
        config: NCCLConfig | None = None,
        timeout: float | None = None,
        call_timeout: float | None = None,
    ) -> Self:
        """Join the ranks of an mpi4py communicator (default `COMM_WORLD`) on the current GPU."""
        return _rendezvous().from_mpi(
            _creation.Maker(cls.init, config, timeout, call_timeout), comm
        )

    @classmethod
    def from_torch(
        cls,
        group: Any = None,
        *,
        config: NCCLConfig | None = None,
        timeout: float | None = None,
        call_timeout: float | None = None,
    ) -> Self:
        """Join the ranks of a `torch.distributed` group (default: all) on the current GPU."""
        return _rendezvous().from_torch(
            _creation.Maker(cls.init, config, timeout, call_timeout), group
        )

    @classmethod
    def from_store(
        cls,
        store: Any,
        rank: SupportsIndex,
        nranks: SupportsIndex,
        *,
        config: NCCLConfig | None = None,
        timeout: float | None = None,
        call_timeout: float | None = None,
    ) -> Self:
        """Join `nranks` ranks through a key-value store, on the current GPU.

        `store.set(key, value)` takes a string and bytes, and replaces any earlier value.
        `store.get(key)` gives those bytes; for a key not yet set it may wait, return `None`
        or raise `KeyError`. Both are called from a helper thread. A store can be used again and
        again, but by one set of ranks at a time.
        """
        return _rendezvous().from_store(
            _creation.Maker(cls.init, config, timeout, call_timeout), store, rank, nranks
        )

    @_located
    def split(
        self,
        color: SupportsIndex | None = None,
        key: SupportsIndex = 0,
        config: NCCLConfig | None = None,
        *,
        timeout: float | None = None,
        call_timeout: float | None = None,
    ) -> Self:
        """A communicator of the ranks that pass the same `color`, ordered by `key`.

        Every rank must call it. A rank that passes no colour gets a null communicator.
        """
        options = Options(config, timeout, call_timeout)
        return type(self)()._make(_creation.split(self._ready(), color, key, options))

    @_located
    def shrink(
        self,
        exclude_ranks: Iterable[SupportsIndex] | None = None,
        config: NCCLConfig | None = None,
        flag: CommShrinkFlag = CommShrinkFlag.DEFAULT,
        *,
        timeout: float | None = None,
        call_timeout: float | None = None,
    ) -> Self:
        """A communicator without `exclude_ranks`. All other ranks call it, and those do not.

        After a rank has died, pass `flag=CommShrinkFlag.ABORT`.
        """
        parent, options = self._ready("shrink"), Options(config, timeout, call_timeout)
        return type(self)()._make(_creation.shrink(parent, exclude_ranks, flag, options))

    def get_unique_id(self) -> UniqueId:
        """An id by which newcomers join in `grow`. One member makes it."""
        return UniqueId(self._ready().holding(bindings.comm_get_unique_id))

    @_located
    def grow(
        self,
        nranks: SupportsIndex,
        unique_id: UniqueId | None = None,
        rank: SupportsIndex | None = None,
        config: NCCLConfig | None = None,
        *,
        timeout: float | None = None,
        call_timeout: float | None = None,
    ) -> Self:
        """A communicator of `nranks`: these members, then newcomers.

        Members pass no `rank`, and the one that made `unique_id` passes it. A newcomer calls this
        on `Communicator()`, with the id and its rank.
        """
        if rank is not None and not self._handle.closed:
            raise NcclInvalid(
                "rank is for newcomers, who call Communicator().grow(): leave it out."
            )
        parent = self._ready() if rank is None else None
        options = Options(config, timeout, call_timeout)
        return type(self)()._make(_creation.grow(parent, nranks, unique_id, rank, options))

    # Who it is.

    @property
    def rank(self) -> int:
        """This rank's number."""
        return self._ready("identify").rank

    @property
    def nranks(self) -> int:
        """The number of ranks."""
        return self._ready("identify").nranks

    @property
    def local_rank(self) -> int:
        """This rank's place among the communicator's ranks on its machine.

        `from_env` and its kin know it. With any other communicator of several GPUs, every rank
        must make the first use, which is a collective.
        """
        handle = self._ready("identify")
        if handle.local_rank is None:
            if handle.nranks == 1 or handle.device < 0:
                return handle.rank
            machines = self.allgather_object(os.uname().nodename)
            handle.local_rank = machines[: handle.rank].count(machines[handle.rank])
        return handle.local_rank

    @property
    @_located
    def device(self) -> Device:
        """The GPU, as a `cuda.core` Device. With NCCL4PY_BACKEND=host, one that is the CPU."""
        handle = self._ready("identify")
        if _devices_are_the_cpu():
            return get_cuda_device()
        _backend.get().require_gpu("this communicator has no GPU: it runs on the host backend.")
        return get_cuda_device(handle.device)

    @property
    def name(self) -> str:
        """What errors, dumps and profiles call it: by default the config's `comm_name`."""
        return self._handle.name

    @name.setter
    @_located
    def name(self, name: str) -> None:
        if not isinstance(name, str):
            raise WrongType(f"name must be a string, not {type(name).__name__}.")
        self._handle.name = name
        self._handle.seating.publish(name=name)

    @property
    def ptr(self) -> int:
        """The `ncclComm_t`, for `nccl.bindings` or Cython; 0 if there is none."""
        return self._handle.lend()

    @property
    def is_valid(self) -> bool:
        """Whether there is an `ncclComm_t` that has not been closed."""
        return bool(self._handle.ptr) and not self._handle.closed

    def __repr__(self) -> str:
        handle = self._handle
        if handle.closed:
            return f"<Communicator: null (ptr=0){'' if handle.is_null else ', closed'}>"
        if handle.state is State.CREATING and handle.status() == Result.Success:
            handle.identify(Result.Success)
        backend = _backend.get()
        if not handle.identified:
            return f"<Communicator: not ready, backend={backend.name}, ptr={handle.ptr:#x}>"
        return (
            f"<Communicator: rank={handle.rank}/{handle.nranks}, "
            f"device={handle.device if backend.on_gpu else 'cpu'}, "
            f"backend={backend.name}, ptr={handle.ptr:#x}>"
        )

    # Timeouts, waits and failures.

    @property
    def timeout(self) -> float | None:
        """The seconds that each call may take, or None. It starts from NCCL4PY_TIMEOUT.

        On a GPU, a call that runs out of time raises in this communicator's next call or wait.
        If the program makes none, the process ends with a report.
        """
        return self._handle.timeout

    @timeout.setter
    @_located
    def timeout(self, seconds: float | None) -> None:
        self._handle.timekeeper.set_timeout(checked_timeout("timeout", seconds) or math.inf)

    @property
    def on_timeout(self) -> Literal["abort", "keep"]:
        """Whether a timeout aborts the communicator, or keeps it to be shrunk."""
        return "keep" if self._handle.timekeeper.keeps else "abort"

    @on_timeout.setter
    @_located
    def on_timeout(self, choice: Literal["abort", "keep"]) -> None:
        if choice not in ("abort", "keep"):
            raise WrongValue(f'on_timeout is {choice!r}: set it to "abort" or "keep".')
        self._handle.timekeeper.keeps = choice == "keep"

    @property
    def reproducible(self) -> bool:
        """Whether reductions give the host backend's bits, whatever their size and the GPU.

        Every rank must set it alike. Children start with their parent's.
        """
        return self._handle.reproducible

    @reproducible.setter
    @_located
    def reproducible(self, wanted: bool) -> None:
        if wanted not in (True, False):
            raise WrongType(f"reproducible is {wanted!r}: set it to True or False.")
        self._handle.await_submitted(None)
        self._handle.reproducible = bool(wanted)

    if not TYPE_CHECKING:  # a type checker finds misspellings by itself, unless it sees this

        def __setattr__(self, name: str, value: object) -> None:
            # Programs hang attributes of their own here, so only a near miss is refused.
            unknown = (
                type(self) is Communicator and name[:1] != "_" and not hasattr(Communicator, name)
            )
            if unknown and difflib.get_close_matches(name, _OPTIONS, cutoff=0.7):
                raise self._handle.locate(unknown_option("Communicator", name, _OPTIONS))
            super().__setattr__(name, value)

    @_located
    def synchronize(
        self, stream: NcclStreamSpec | None = None, timeout: float | None = None
    ) -> None:
        """Wait until the work on `stream` has finished, watching for errors meanwhile.

        A failure, such as a dead peer, raises `NCCLError` and leaves the communicator to be
        shrunk or aborted. Ctrl-C aborts it; so does `timeout` in seconds, with `NCCLTimeoutError`.
        """
        handle = self._handle
        seconds = handle.timeout if timeout is None else resolve_timeout(timeout)
        if isinstance(stream, float) or (isinstance(stream, int) and stream in _MEANT_AS_SECONDS):
            raise WrongType(f"stream is {stream}, which is no stream: write timeout={stream}.")
        refuse_in_group("synchronize")
        handle.await_submitted(None if timeout is None else seconds)
        handle.synchronize(stream, seconds)

    @_located
    def submit(
        self,
        method: Callable[_Arguments, T],
        /,
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> AwaitableFuture[T]:
        """Start a call without blocking, as in `comm.submit(comm.allreduce, x, x, SUM)`.

        `method` is one of this communicator's collectives, transfers or object calls. It is made
        after those submitted before, and after the GPU work that is queued so far. Leave its arrays
        alone until the future is done, which is when the results are there. The future is a
        `concurrent.futures.Future` that can also be awaited. It cannot be cancelled: to stop
        waiting leaves the call running, and `abort` ends it.
        """
        handle, name = self._handle, getattr(method, "__name__", "")
        queued = name[:1] != "_" and hasattr(CommunicatorBase, name)
        own = getattr(getattr(method, "__self__", None), "_handle", None) is handle
        if not (own and (queued or name.endswith(_WAITING_METHODS))):
            raise WrongType(
                f"method is {method!r}: pass one of this communicator's own collectives, transfers "
                "or object calls, as in comm.submit(comm.allreduce, x, x, SUM)."
            )
        if "stream" in kwargs:
            raise NcclInvalid("a submitted call runs on a stream of its own: leave stream out.")
        refuse_in_group("submit")
        handle.require("identify")
        call = cast("Callable[..., T]", method)
        return handle.submitted.add(
            handle, lambda on: call(*args, **kwargs, **({"stream": on} if queued else {}))
        )

    def history(self) -> list[CallRecord]:
        """This rank's last 1,024 calls, oldest first. It works on a closed communicator too."""
        self._handle.poll_events()
        return self._handle.history()

    def get_async_error(self) -> Result:
        """`Result.Success`, `InProgress` for an unfinished non-blocking call, or the failure."""
        handle = self._handle
        status = Result(handle.poll())
        if status not in (Result.Success, Result.InProgress, Result.Timeout):
            handle.timekeeper.set_reported(True)  # so the watchdog leaves it to the program
        return status

    def get_last_error(self) -> str:
        """The library's last message, which may come from an earlier call."""
        return self._handle.holding(bindings.get_last_error)

    # Calls that return when they have finished, and so cannot be grouped.

    @_located
    def barrier(self, *, timeout: float | None = None) -> None:
        """Return when every rank has called it, and this communicator's work is done."""
        _objects.run(self, "barrier", lambda exchange: exchange.barrier(timeout))

    @_located
    def broadcast_object(self, obj: T | None, root: SupportsIndex = 0) -> T:
        """A copy of the root's `obj`, on every rank. Unpickling trusts the root."""
        return _objects.run(
            self, "broadcast_object", lambda exchange: exchange.broadcast(obj, root)
        )

    @_located
    def allgather_object(self, obj: T) -> list[T]:
        """Copies of all ranks' `obj`, in rank order. Unpickling trusts those ranks."""
        return _objects.run(self, "allgather_object", lambda exchange: exchange.allgather(obj))

    @_located
    def gather_object(self, obj: T, root: SupportsIndex = 0) -> list[T] | None:
        """`allgather_object` for the root alone; the other ranks get None."""
        return _objects.run(self, "gather_object", lambda exchange: exchange.gather(obj, root))

    @_located
    def scatter_object(self, objs: Sequence[T] | None, root: SupportsIndex = 0) -> T:
        """On rank i, a copy of the root's `objs[i]`. Unpickling trusts the root."""
        return _objects.run(self, "scatter_object", lambda exchange: exchange.scatter(objs, root))

    @_located
    def send_object(self, obj: object, peer: SupportsIndex) -> None:
        """Send a copy of `obj` to `peer`. This may wait until that one calls `recv_object`."""
        _objects.run(self, "send_object", lambda exchange: exchange.send(obj, peer))

    @_located
    def recv_object(self, peer: SupportsIndex) -> Any:
        """What `peer` gives to `send_object`. Unpickling trusts that rank."""
        return _objects.run(self, "recv_object", lambda exchange: exchange.recv(peer))

    @_located
    def allreduce_scalar(self, value: Any, op: NcclRedOp) -> Any:
        """The ranks' numbers combined by `op`, in rank order and by Python's own arithmetic.

        `value` is a number or an array of one element. Ranks may mix ints and floats.
        """
        return _objects.run(
            self, "allreduce_scalar", lambda exchange: exchange.reduce_scalar(value, op)
        )

    # Registered memory, reductions and signals.

    @_located
    def register_buffer(self, buffer: NcclBufferSpec) -> RegisteredBufferHandle:
        """Register memory for zero-copy transfers. The handle keeps it alive until closed."""
        handle = self._ready()
        view = Described(handle, buffer, "buffer", CURRENT_STREAM)
        return keeping(RegisteredBufferHandle(handle, view.ptr, view.nbytes), view)

    @_located
    def register_window(
        self, buffer: NcclBufferSpec, flags: WindowFlag | None = None
    ) -> RegisteredWindowHandle:
        """Register memory from `mem_alloc` as a window. Every rank must call it."""
        handle = self._ready()
        view = Described(handle, buffer, "buffer", CURRENT_STREAM, written=True)
        window = keeping(RegisteredWindowHandle(handle, view.ptr, view.nbytes, flags), view)
        window._form = Form.of(buffer, view.element)
        return window

    @_located
    def create_pre_mul_sum(
        self, scalar: NcclScalarSpec, datatype: NcclDataType | None = None
    ) -> CustomRedOp:
        """A sum in which this rank's input is first multiplied by `scalar`.

        A number or NumPy value is read now. A one-element array on the communicator's device is
        read whenever a reduction runs. `datatype` must be the buffers', and defaults to the
        scalar's own: float64 or int64 for a Python number.
        """
        return _registration.pre_mul_sum(self._ready(), scalar, datatype)

    def close_all_resources(self) -> None:
        """Close every registration, reduction and device communicator made from this one."""
        release_unused_windows(self._handle)
        for resource in list(self._handle.resources):
            resource.close()

    @_located
    def signal(
        self,
        peer: SupportsIndex,
        signal_index: int = 0,
        context: int = 0,
        flags: int = 0,
        *,
        stream: NcclStreamSpec | None = None,
    ) -> None:
        """Signal `peer`, with no data. See `supports("signals")`."""
        _registration.signal(self._ready(), peer, (signal_index, context, flags), stream)

    @_located
    def wait_signal(
        self,
        descs: WaitSignalDesc | Sequence[WaitSignalDesc],
        *,
        stream: NcclStreamSpec | None = None,
    ) -> None:
        """Make `stream` wait for the signals that `descs` name."""
        _registration.wait_signal(self._ready(), descs, stream)

    @_located
    def put_signal(
        self,
        local_buffer: NcclBufferSpec,
        peer: SupportsIndex,
        peer_window: RegisteredWindowHandle,
        peer_window_offset: int = 0,
        signal_index: int = 0,
        context: int = 0,
        flags: int = 0,
        *,
        stream: NcclStreamSpec | None = None,
    ) -> None:
        """Write `local_buffer` into `peer`'s window, at an offset in elements, and signal it."""
        fields = signal_index, context, flags
        _registration.put_signal(
            self._ready(), local_buffer, peer, peer_window, peer_window_offset, fields, stream
        )

    # The device API, for a program's own kernels. See `supports("device_api")`.

    @_located
    def create_dev_comm(
        self, requirements: NCCLDevCommRequirements | None = None
    ) -> DevCommResource:
        """A communicator for kernels to use. Every rank must call it, with the same requirements.

        In a group, it is filled in at the group's end.
        """
        handle = self._ready()
        return DevCommResource(handle, *_requirements.build(handle, requirements))

    @property
    def team_world(self) -> NCCLTeam:
        """The team of all ranks."""
        return _teams.basic(self._ready("inspect"), bindings.team_world)

    @property
    def team_lsa(self) -> NCCLTeam:
        """The team of the ranks whose windows this rank's kernels can load from and store to."""
        return _teams.basic(self._ready("inspect"), bindings.team_lsa)

    @property
    def team_rail(self) -> NCCLTeam:
        """The team of the ranks that have this rank's place in their own LSA teams."""
        return _teams.basic(self._ready("inspect"), bindings.team_rail)

    @_located
    def team_cft(self, mode: NcclCftTeamMode = NcclCftTeamMode.FLAT) -> NCCLTeam:
        """The team that CFT reaches. See `supports("cft")`."""
        code = integer("mode", mode, 0, int(max(NcclCftTeamMode)))
        return _teams.ask(self._ready("inspect"), bindings.team_cft, code)

    @property
    def team_cft_multimem(self) -> NCCLTeam:
        """The team that CFT reaches by multicast."""
        return _teams.ask(self._ready("inspect"), bindings.team_cft_multimem)

    @_located
    def team_rank_to_world(self, team: NCCLTeam, team_rank: SupportsIndex) -> int:
        """This communicator's number for a member of `team`."""
        handle = self._ready("inspect")
        member = _teams.member(handle, team, "team_rank", team_rank)
        return handle.holding(lambda comm: bindings.team_rank_to_world(comm, *member))

    @_located
    def team_rank_to_lsa(self, team: NCCLTeam, team_rank: SupportsIndex) -> int:
        """The LSA team's number for a member of `team`; out of its range for an outsider."""
        handle = self._ready("inspect")
        member = _teams.member(handle, team, "team_rank", team_rank)
        return handle.holding(lambda comm: bindings.team_rank_to_lsa(comm, *member))

    # What only some libraries can report. With the others, a guard says no and the rest raise.

    def _guard(self, name: str, no: T) -> T:
        self._ready("inspect")
        return getattr(self.properties, name) if supports("properties") else no

    @property
    def properties(self) -> NCCLCommProperties:
        """Everything that the library reports. See `supports("properties")`."""
        return _properties.from_struct(
            self._ready("inspect").holding(bindings.comm_query_properties)
        )

    @property
    def cuda_dev(self) -> int:
        """The GPU's number in this process."""
        return self.properties.cuda_dev

    @property
    def nvml_dev(self) -> int:
        """The GPU's number in the machine's management library."""
        return self.properties.nvml_dev

    @property
    def device_api_support(self) -> bool:
        """Whether the device API works here; False if the library cannot say."""
        return self._guard("device_api_support", False)

    @property
    def multimem_support(self) -> bool:
        """Whether multicast memory is available; False if the library cannot say."""
        return self._guard("multimem_support", False)

    @property
    def gin_type(self) -> NcclGinType:
        """The kind of GPU-initiated networking between all ranks; NONE if it is not known."""
        return self._guard("gin_type", NcclGinType.NONE)

    @property
    def railed_gin_type(self) -> NcclGinType:
        """The kind of GPU-initiated networking within a rail; NONE if it is not known."""
        return self._guard("railed_gin_type", NcclGinType.NONE)

    @property
    def n_lsa_teams(self) -> int:
        """How many sets of ranks can address each other's memory."""
        return self.properties.n_lsa_teams

    @property
    def host_rma_support(self) -> bool:
        """Whether `put_signal`, `signal` and `wait_signal` work here; False if it is not known."""
        return self._guard("host_rma_support", False)

    @_located
    def get_mem_stat(self, stat: NcclCommMemStat) -> int:
        """A figure about this communicator's GPU memory. See `supports("mem_stats")`."""
        return self._ready("inspect").holding(bindings.comm_mem_stats, integer("stat", stat, 0))

    # Pausing and ending.

    def finalize(self) -> None:
        """Flush the communicator's work, after which it can only be destroyed."""
        handle = self._handle

        def finalize(comm: int) -> None:
            def flushed() -> bool:
                failed = bindings.comm_get_async_error(comm) != Result.Success
                return handle.is_idle() or failed or handle.state >= State.ABORTING

            wait_until(flushed, None)  # RCCL's own would not wait for a kernel
            bindings.comm_finalize(comm)

        if handle.require("finalize"):
            self._blocking_call("finalize", "to flush all work", finalize, State.FINALIZED)

    def destroy(self) -> None:
        """Wait for the communicator's work, then free it and its resources.

        One that has failed is aborted. A second call does nothing.
        """
        if not self._handle.closed:
            self._handle.await_submitted(None)
        if self._handle.reproducible and self._handle.in_flight and not self._handle.closed:
            self._handle.settle()  # their arithmetic comes after their launch
        if self._handle.require("destroy"):
            Destroy(self._handle).submit()

    def abort(self) -> None:
        """Stop the communicator's work and free it. Any thread may call it, in any state."""
        teardown.abort(self._handle)

    @_located
    def revoke(self, flags: int = 0) -> None:
        """Stop the communicator's work but keep it, to split, shrink or destroy.

        If that cuts a call short, `synchronize` raises `NCCLError` from then on.
        """
        handle, bits = self._ready("identify"), integer("flags", flags, 0)
        symbols.need("ncclCommRevoke")
        stopping.revoke(handle, bits)
        handle.move(State.IN_PROGRESS, [State.READY])

    @_located
    def suspend(self, flags: CommSuspendFlag = CommSuspendFlag.MEM) -> None:
        """Release the communicator's GPU memory until `resume`. Every rank must call it."""
        self._ready()
        symbols.need("ncclCommSuspend")
        bits = integer("flags", flags, 0)
        self._blocking_call(
            "suspend",
            "on all ranks",
            lambda comm: bindings.comm_suspend(comm, bits),
            State.SUSPENDED,
        )

    def resume(self) -> None:
        """Undo `suspend`. Every rank must call it."""
        handle = self._ready("resume")
        symbols.need("ncclCommResume")

        def resume(comm: int) -> None:
            bindings.comm_resume(comm)
            handle.move(State.IN_PROGRESS, [State.SUSPENDED])

        self._blocking_call("resume", "on all ranks", resume, None)

    def _blocking_call(
        self, kind: str, awaited: str, function: Callable[[int], object], state: State | None
    ) -> None:
        handle = self._handle
        awaited = f"{kind} {awaited} ({handle.title})"
        BlockingCall(kind, awaited, function, handle.timeout, handle=handle, state=state).submit()

    def __enter__(self) -> Self:
        if self._handle.closed and not self._handle.is_null:
            raise self._handle.closed_error()
        return self

    def __exit__(
        self, exc_type: object, exc_value: BaseException | None, traceback: object
    ) -> None:
        if exc_type is None:
            self.destroy()
        else:
            if isinstance(exc_value, (Exception, KeyboardInterrupt)) and not self._handle.closed:
                self._handle.timekeeper.record_failure(exc_value)
            teardown.abort_briefly(self._handle, "has been aborted")
