from collections.abc import Callable
from typing import Any, final

from typing_extensions import Self, disjoint_base

from nccl.core.config import NCCLCollConfig
from nccl.core.resources import CustomRedOp
from nccl.core.typing import NcclBufferSpec, NcclRedOp, NcclStreamSpec

@disjoint_base
class LinkBase:
    ready: bool
    rank: int
    nranks: int
    device: int
    lone_alltoall_hangs: bool
    framework: int
    handle: int
    @property
    def unissued(self) -> dict[object, object]: ...
    @property
    def handle_ptr(self) -> int: ...
    @property
    def closed(self) -> bool: ...
    @property
    def held(self) -> bool: ...
    @property
    def held_by_open_group(self) -> bool: ...
    def shut(self) -> bool: ...
    def keep_until_idle(self, needed: object) -> None: ...
    def __enter__(self) -> int: ...
    def __exit__(self, *exception: object) -> None: ...

@final
class Element:
    @property
    def name(self) -> str: ...
    @property
    def itemsize(self) -> int: ...
    @property
    def parts(self) -> int: ...
    @property
    def datatype(self) -> int: ...
    @property
    def kind(self) -> int: ...
    @property
    def moved_as(self) -> int: ...

@final
class Described:
    def __new__(
        cls,
        link: LinkBase | None,
        array: object,
        name: str,
        stream: object = None,
        written: bool = False,
    ) -> Self: ...
    @property
    def owner(self) -> object: ...
    @property
    def ptr(self) -> int: ...
    @property
    def count(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def element(self) -> Element: ...
    @property
    def device(self) -> int: ...

@final
class Batch:
    def issue(self, ending: bool = False) -> None: ...
    def finish(self, status: int) -> None: ...

def stream_handle(
    link: LinkBase, stream: object, send: Described | None = None, recv: Described | None = None
) -> int: ...
def check_pair(send: Described, recv: Described, moving: bool) -> None: ...
def reduction_op(link: LinkBase, send: Described, recv: Described, op: object) -> int: ...
def submit_function(link: LinkBase, function: Callable[[int], object], needed: object) -> None: ...
def defer_step(step: object) -> bool: ...
def release_after_group(release: Callable[[], object]) -> None: ...
def group_mark() -> tuple[int, int]: ...
def drop_since(mark: tuple[int, int]) -> None: ...

@disjoint_base
class Collectives:
    _link: Any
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
        root: int | None = None,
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
        root: int,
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
        root: int | None = None,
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
        root: int,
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
    def send(
        self, sendbuf: NcclBufferSpec, peer: int, *, stream: NcclStreamSpec | None = None
    ) -> None: ...
    def recv(
        self, recvbuf: NcclBufferSpec, peer: int, *, stream: NcclStreamSpec | None = None
    ) -> None: ...
