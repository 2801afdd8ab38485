from collections import deque
from collections.abc import Callable, Container, Iterable, Sequence
from queue import SimpleQueue
from typing import Any, Final, Literal, SupportsIndex, TypeVar, final, overload

from typing_extensions import Self, disjoint_base

from nccl._errors import NCCLBaseError, NcclInvalid
from nccl.bindings._internal.native import DeferredCalls
from nccl.core._engine.records import CallRecord
from nccl.core._engine.replays import Replays
from nccl.core._engine.simulation import GroupSimInfo
from nccl.core._engine.states import State
from nccl.core.config import NCCLCollConfig
from nccl.core.resources import CustomRedOp
from nccl.core.typing import NcclBufferSpec, NcclRedOp, NcclStreamSpec

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Class = TypeVar("_Class", bound=type)
_Error = TypeVar("_Error", bound=NCCLBaseError)
_Result = TypeVar("_Result")

newly_watched: SimpleQueue[Any]
LONGEST_RUN: int

def page_size(seats: int) -> int: ...

@final
class Page:
    seats: Final[list[Seat]]
    sealed: Final[bool]
    difference: Final[str | None]
    def __new__(cls, descriptor: int, seats: int = 0, writable: bool = True) -> Self: ...
    def take_seat(self) -> Seat | None: ...
    def note_time(self) -> None: ...
    def seal(self) -> None: ...
    def post_difference(self, text: str) -> None: ...
    def claim_stall(self) -> bool: ...
    def digest_at(self, turn: int) -> int | None: ...
    def forget(self) -> None: ...

@final
class Seat:
    page: Final[Page]
    number: Final[int]
    counted: Final[bool]
    collectives: Final[int]
    turns: Final[int]
    quiet: Final[float]
    about: str
    fate: int
    replaying: bool
    def transfers_with(self, peer: Seat) -> tuple[int, int]: ...
    def history(self, most: int = ...) -> list[CallRecord]: ...
    def entries(self, most: int = ...) -> list[tuple[CallRecord, int, str]]: ...

@disjoint_base
class HandleBase:
    # What `CommHandle` implements.
    def require(self, operation: str) -> bool:
        """Do what the state table says until `operation` can go ahead. False to skip it."""
    def close(self, why: str, abort: bool) -> None:
        """Refuse all further calls, saying that the communicator `why`, and start to free it."""
    def lose_user(self) -> None:
        """A `Communicator` that wraps it has been collected."""
    def locate(self, error: _Error) -> _Error:
        """Have `error` name this communicator and rank, unless it names one already."""
    def closed_error(self) -> NcclInvalid: ...
    def failed(
        self,
        error: BaseException,
        first: int,
        culprit: CallRecord | None,
        place: tuple[int, int] | None,
        shared: bool,
    ) -> BaseException | None:
        """Act on a batch's failure, and return this handle's own exception for it, if it has one.

        The handle's calls there began with the number `first`. `culprit` is the one at fault, if
        that is known, and `place` is its place in a group. `shared` says that other handles had
        calls too.
        """
    @property
    def timeout(self) -> float | None: ...
    def wait(self, finished: Callable[[], bool], awaited: str) -> None:
        """Wait until `finished` is true, or raise a timeout that says what was `awaited`."""
    def wait_for(self, stream: Callable[[], int], seconds: float | None, awaited: str) -> None:
        """Wait until the work on `stream()` has finished, or raise the handle's failure."""
    def fp8_kind(self) -> tuple[int | None, str]:
        """Which fp8 encoding reductions assume, if that is known, and words for the GPU."""
    def custom_op(self, op: Any, element: Element) -> tuple[int, object]:
        """The library's code for an `op` that is no `NcclRedOp`, and any memory that it reads."""
    def in_rank_order(self, call: Request, at_once: bool) -> TwoPartCall | None:
        """How to make a reduction reproducible on a GPU, unless it is so already."""
    def seats_by_rank(self) -> dict[int, Seat]:
        """Those of the page, this rank's too."""

    # What handle.pxi implements.
    id: str
    name: str
    rank: int
    nranks: int
    device: int
    ptr: int
    all_ours: bool
    lent: bool
    kept: list[object]
    pending_error: BaseException | None
    title: Final[str]
    ptr_address: Final[int]
    state: Final[State]
    closed: Final[bool]
    held: Final[bool]
    held_by_open_group: Final[bool]
    has_waiter: Final[bool]
    in_library: Final[bool]
    hidden_by_capture: Final[bool]
    begun: Final[int]
    returned: Final[int]
    launched: Final[int]
    finished: Final[int]
    registered: Final[list[Described]]
    was_captured: Final[bool]
    was_interrupted: Final[bool]
    has_all_ranks_on_page: Final[bool]
    first_without_event: Final[int]
    caller: Final[int]
    last_caller: Final[int]
    seat: Final[Seat]
    digest: Final[int]
    unmatched: Final[int]
    balance: Final[int]
    replays: Final[Replays | None]
    wants_end: bool
    reproducible: bool
    reserved: bool
    worker: int
    def as_steps_of(self, method: str, function: Callable[[], _Result]) -> _Result: ...
    def follow_work(self, stream: int) -> None: ...
    def record_end(self) -> None: ...
    def ask_for_end(self) -> None: ...
    def sit(self, seat: Seat) -> None: ...
    def retract(self) -> None: ...
    def stop_counting(self) -> None: ...
    def transfers(self) -> dict[int, tuple[int, int]]: ...
    in_flight: Final[dict[Batch, bool]]
    pending_work: Final[deque[Work]]
    stages: Final[dict[str, Any]]
    def move(self, state: State, sources: Container[State] | None = None) -> bool: ...
    def holding(self, function: Callable[..., _Result], *arguments: object) -> _Result: ...
    def awaiting(self, function: Callable[[], _Result]) -> _Result: ...
    def watch_calls(self, own: float, timed: bool) -> None: ...
    def observe(self, workarounds: object, checker: object, ranges: object) -> None: ...
    def keep_watching(self) -> bool: ...
    def flag_failed(self, first: int, last: int) -> None: ...
    def saw_finish(self, sequence: int, stream: int) -> None: ...
    def poll_events(self) -> list[object]: ...
    def forget_work(self) -> None: ...
    def launch_deferred(self, batches: list[Batch]) -> None: ...
    def history(self, first: int = 0) -> list[CallRecord]: ...

@final
class Event: ...

@final
class GroupStart: ...

@final
class Work:
    first: Final[int]
    last: Final[int]
    skipped_from: Final[int]
    exact: Final[bool]

@final
class Request:
    handle: Final[HandleBase]
    record: Final[CallRecord]
    element: Final[Element]
    send: Final[int]
    recv: Final[int]
    bias: Final[int]
    stream: Final[int]
    count: Final[int]
    datatype: Final[int]
    op: Final[int]
    manner: Final[str]
    grouped: Final[bool]
    send_counts: Final[list[int]]
    recv_counts: Final[list[int]]

@disjoint_base
class TwoPartCall:
    by_sends: bool
    def __call__(self, comm: int, stream: int) -> None: ...
    def after_launch(self) -> None: ...

class AfterGroup:
    def run_together(self, calls: Sequence[AfterGroup]) -> None: ...
    def cancel(self) -> None: ...

@final
class Element:
    name: Final[str]
    itemsize: Final[int]
    parts: Final[int]
    part_size: Final[int]
    datatype: Final[int]
    kind: Final[int]
    moved_as: Final[int]

@final
class Described:
    def __new__(
        cls,
        handle: HandleBase | None,
        array: object,
        name: str,
        stream: object = None,
        written: bool = False,
    ) -> Self: ...
    owner: Final[object]
    is_tensor: Final[bool]
    ptr: Final[int]
    count: Final[int]
    nbytes: Final[int]
    element: Final[Element]
    device: Final[int]

@final
class Batch(DeferredCalls): ...

@final
class Group:
    def __enter__(self) -> None: ...
    def __exit__(self, exc_type: object, exc_value: object, traceback: object) -> None: ...
    def __del__(self) -> None: ...
    def __call__(self, function: _Function) -> _Function: ...

def with_own_methods(kind: _Class) -> _Class: ...
def claiming(handles: Iterable[HandleBase], function: Callable[[], _Result]) -> _Result: ...
def stream_handle(handle: HandleBase, stream: object) -> int: ...
def pool_functions() -> tuple[int, int]: ...
def submit_function(
    handle: HandleBase,
    kind: str,
    peer: int,
    function: Callable[[int, int], object],
    stream: object,
    sent: Described | None,
) -> None: ...
def perform_blocking_calls(
    blocking_calls: Sequence[
        tuple[HandleBase | None, HandleBase | None, str, Callable[[int, int], object]]
    ],
) -> None: ...
def refuse_in_group(name: str) -> None: ...
def group_start() -> None: ...
@overload
def group_end(*, simulate: Literal[False] = False) -> None: ...
@overload
def group_end(*, simulate: Literal[True]) -> GroupSimInfo: ...
@overload
def group_end(*, simulate: bool) -> GroupSimInfo | None: ...
def group_simulate_end(sim_info: GroupSimInfo | None) -> None: ...
def let_go(objects: list[object]) -> None: ...
def defer_blocking_call(call: AfterGroup) -> bool: ...
def release_after_group(release: Callable[[], object]) -> None: ...
def count_interrupts() -> None: ...
def catch_signal(number: int) -> None: ...
def signal_was_caught() -> bool: ...
def release_signal(number: int, deliver: bool) -> None: ...

@disjoint_base
class CommunicatorBase:
    _handle: Any
    def __del__(self) -> None: ...
    def allreduce(
        self,
        sendbuf: NcclBufferSpec,
        recvbuf: NcclBufferSpec,
        op: NcclRedOp | CustomRedOp,
        stream: NcclStreamSpec | None = None,
        *,
        config: NCCLCollConfig | None = None,
    ) -> None: ...
    def reduce(
        self,
        sendbuf: NcclBufferSpec,
        recvbuf: NcclBufferSpec | None,
        op: NcclRedOp | CustomRedOp,
        root: SupportsIndex | None = None,
        *,
        stream: NcclStreamSpec | None = None,
        config: NCCLCollConfig | None = None,
    ) -> None: ...
    def allreduce_with_bias(
        self,
        sendbuf: NcclBufferSpec,
        recvbuf: NcclBufferSpec,
        bias: NcclBufferSpec,
        op: NcclRedOp | CustomRedOp,
        *,
        stream: NcclStreamSpec | None = None,
    ) -> None: ...
    def broadcast(
        self,
        sendbuf: NcclBufferSpec | None,
        recvbuf: NcclBufferSpec,
        root: SupportsIndex,
        *,
        stream: NcclStreamSpec | None = None,
        config: NCCLCollConfig | None = None,
    ) -> None: ...
    def allgather(
        self,
        sendbuf: NcclBufferSpec,
        recvbuf: NcclBufferSpec,
        stream: NcclStreamSpec | None = None,
        *,
        config: NCCLCollConfig | None = None,
    ) -> None: ...
    def gather(
        self,
        sendbuf: NcclBufferSpec,
        recvbuf: NcclBufferSpec | None,
        root: SupportsIndex | None = None,
        *,
        stream: NcclStreamSpec | None = None,
        config: NCCLCollConfig | None = None,
    ) -> None: ...
    def reduce_scatter(
        self,
        sendbuf: NcclBufferSpec,
        recvbuf: NcclBufferSpec,
        op: NcclRedOp | CustomRedOp,
        *,
        stream: NcclStreamSpec | None = None,
        config: NCCLCollConfig | None = None,
    ) -> None: ...
    def scatter(
        self,
        sendbuf: NcclBufferSpec | None,
        recvbuf: NcclBufferSpec,
        root: SupportsIndex,
        *,
        stream: NcclStreamSpec | None = None,
        config: NCCLCollConfig | None = None,
    ) -> None: ...
    def alltoall(
        self,
        sendbuf: NcclBufferSpec,
        recvbuf: NcclBufferSpec,
        *,
        stream: NcclStreamSpec | None = None,
        config: NCCLCollConfig | None = None,
    ) -> None: ...
    def alltoallv(
        self,
        sendbuf: NcclBufferSpec,
        recvbuf: NcclBufferSpec,
        sendcounts: Iterable[SupportsIndex],
        recvcounts: Iterable[SupportsIndex],
        sdispls: Iterable[SupportsIndex] | None = None,
        rdispls: Iterable[SupportsIndex] | None = None,
        *,
        stream: NcclStreamSpec | None = None,
    ) -> None: ...
    def allgatherv(
        self,
        sendbuf: NcclBufferSpec,
        recvbuf: NcclBufferSpec,
        counts: Iterable[SupportsIndex],
        displs: Iterable[SupportsIndex] | None = None,
        *,
        stream: NcclStreamSpec | None = None,
    ) -> None: ...
    def reduce_scatterv(
        self,
        sendbuf: NcclBufferSpec,
        recvbuf: NcclBufferSpec,
        counts: Iterable[SupportsIndex],
        op: NcclRedOp | CustomRedOp,
        *,
        stream: NcclStreamSpec | None = None,
    ) -> None: ...
    def gatherv(
        self,
        sendbuf: NcclBufferSpec,
        recvbuf: NcclBufferSpec | None,
        counts: Iterable[SupportsIndex] | None,
        root: SupportsIndex,
        displs: Iterable[SupportsIndex] | None = None,
        *,
        stream: NcclStreamSpec | None = None,
    ) -> None: ...
    def scatterv(
        self,
        sendbuf: NcclBufferSpec | None,
        recvbuf: NcclBufferSpec,
        counts: Iterable[SupportsIndex] | None,
        root: SupportsIndex,
        displs: Iterable[SupportsIndex] | None = None,
        *,
        stream: NcclStreamSpec | None = None,
    ) -> None: ...
    def send(
        self, sendbuf: NcclBufferSpec, peer: SupportsIndex, *, stream: NcclStreamSpec | None = None
    ) -> None: ...
    def recv(
        self, recvbuf: NcclBufferSpec, peer: SupportsIndex, *, stream: NcclStreamSpec | None = None
    ) -> None: ...
    def sendrecv(
        self,
        sendbuf: NcclBufferSpec | None,
        dest: SupportsIndex | None,
        recvbuf: NcclBufferSpec | None,
        source: SupportsIndex | None,
        *,
        stream: NcclStreamSpec | None = None,
    ) -> None: ...
