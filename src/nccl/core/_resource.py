"""The life of what a communicator hands out: it ends with its own close, or its owner's."""

from __future__ import annotations

from typing import TYPE_CHECKING, SupportsIndex

from nccl._errors import Closed, NCCLError
from nccl._waiting import Once
from nccl.bindings import Result
from nccl.core._engine.engine import Described, release_after_group
from nccl.core._handle.handle import CommHandle

if TYPE_CHECKING:
    from typing_extensions import Self


class CommResource:
    """Something that lives in a communicator until either is closed. It is a context manager."""

    def __init__(self, comm: CommHandle | SupportsIndex) -> None:
        self._comm = CommHandle.of(comm)
        self._comm.require("call")
        self._closing = Once()
        self._memory: Described | None = None

    def _release(self, comm: int) -> None:
        raise NotImplementedError

    @property
    def _closed(self) -> bool:
        return self._closing.claimed or self._comm.closed

    @property
    def _open_to_kernels(self) -> bool:
        """Whether kernels may be using it, with no call that would tell us when they are done."""
        return False

    def _require_open(self) -> None:
        if self._closed:
            what = f"this {type(self).__name__} has been closed, alone or with its communicator"
            raise self._comm.locate(Closed(f"{what}: make a new one."))

    def _drop(self) -> None:
        """Mark it closed, and take it off the communicator's list."""
        self._closing.claim()
        self._comm.resources.pop(self, None)
        if self._memory in self._comm.registered:
            self._comm.registered.remove(self._memory)

    def _drop_and_release(self, comm: int) -> None:
        self._drop()
        self._release(comm)

    def _close(self, wait: bool) -> None:
        if self._closing.claim():
            release_after_group(lambda: self._release_when_idle(wait))

    def _release_when_idle(self, wait: bool) -> None:
        owner = self._comm
        try:
            if (
                not owner.blocking
                and (owner.settle() if wait else owner.status()) == Result.InProgress
            ):
                return  # the communicator's teardown releases it
            owner.holding(self._drop_and_release)
        except (Closed, NCCLError) as error:
            if isinstance(error, TimeoutError) or not owner.closed:  # else it ended with its owner
                raise
        self._memory = None

    @property
    def is_valid(self) -> bool:
        """False once this, or its communicator, has been closed."""
        return not self._closed

    def close(self) -> None:
        """Release it; in a group, at the group's end. A second call does nothing."""
        self._close(wait=True)

    def __enter__(self) -> Self:
        self._require_open()
        return self

    def __exit__(self, exc_type: object, exc_value: object, traceback: object) -> None:
        # The call in progress may be waiting for a peer that the exception is about.
        self._close(wait=exc_type is None)

    def _summary(self) -> str:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {'closed' if self._closed else self._summary()}>"
