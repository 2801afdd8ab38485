"""Calls that a thread of ours makes in the order given, while the program does other things."""

from __future__ import annotations

import collections
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

from nccl import _backend, _runtime
from nccl._errors import NcclInvalid
from nccl._waiting import Background
from nccl.core._engine import autograd

if TYPE_CHECKING:
    from nccl.core._handle.handle import CommHandle

T = TypeVar("T")

# By GPU. HIP may go back to a stream long after its last call, so none is ever destroyed.
_spare_streams: dict[int, list[int]] = collections.defaultdict(list)
os.register_at_fork(after_in_child=_spare_streams.clear)


class AwaitableFuture(Future[T]):
    """A `concurrent.futures.Future` that can also be awaited."""

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio  # whoever awaits has imported it

        return asyncio.wrap_future(self).__await__()


def _current_streams(device: int) -> Iterator[int]:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and torch.cuda.is_initialized():
        yield torch.cuda.current_stream(device).cuda_stream
    if cupy:
        yield cupy.cuda.get_current_stream(device).ptr


class SubmittedCalls:
    """One handle's queue. While that has calls, the handle takes none from any other thread."""

    def __init__(self) -> None:
        self._queue: collections.deque[tuple[Future[Any], Callable[[], object]]]
        self._queue = collections.deque()
        self._lock = threading.Lock()
        self._stream: int | None = None

    def add(self, handle: CommHandle, call: Callable[[int | None], T]) -> AwaitableFuture[T]:
        """`call` is given the stream to use."""
        if torch := sys.modules.get("torch"):
            autograd.refuse_tracing("a submitted call")  # a tracer sees only its own thread
        stream = self._after_current_work(handle.device)
        grad = torch and torch.is_grad_enabled()

        def make() -> T:
            with torch.set_grad_enabled(grad) if torch else contextlib.nullcontext():
                result = call(stream)
            handle.synchronize(stream, handle.timeout)
            return result

        future = AwaitableFuture[T]()
        future.set_running_or_notify_cancel()  # dropped on one rank, it would shift all later calls
        with self._lock:
            self._queue.append((future, make))
            is_first, handle.reserved = not handle.reserved, True
        if is_first:
            Background(lambda: self._work(handle)).start()
        return future

    def _after_current_work(self, device: int) -> int | None:
        """Our own stream, which then waits for all that the program has queued so far."""
        if device < 0:
            return None
        runtime = _runtime.require()
        streams = {0, *_current_streams(device)}
        if any(map(runtime.is_capturing, streams)):
            raise NcclInvalid("a graph cannot capture a submitted call: make the call directly.")

        def follow() -> int:
            if self._stream is None:
                spare = _spare_streams[device]
                self._stream = spare.pop() if spare else runtime.create_stream()
            for stream in streams:
                runtime.order_streams(stream, self._stream)
            return self._stream

        return _backend.get().on_device(device, follow)

    def _work(self, handle: CommHandle) -> None:
        _backend.get().select(handle.device)
        while True:
            handle.worker = threading.get_ident()
            (future, make), result, error = self._queue[0], None, None
            try:
                result = make()
            except BaseException as raised:
                error = raised
            with self._lock:
                self._queue.popleft()
                # The peers would take a later call for the one that has failed.
                dropped = [self._queue.popleft()[0] for _ in range(len(self._queue) * bool(error))]
                is_last = not self._queue
                handle.worker, handle.reserved = 0, not is_last  # a callback must not overtake
            future.set_exception(error) if error else future.set_result(result)
            for later in dropped:
                refusal = NcclInvalid(
                    f"this call was not made, since an earlier one failed: {error}"
                )
                refusal.__cause__ = error
                later.set_exception(refusal)
            if is_last:
                return

    def close(self, device: int) -> None:
        if self._stream is not None:
            _spare_streams[device].append(self._stream)
        self._stream = None
