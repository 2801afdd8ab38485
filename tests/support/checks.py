"""Assertions that several test files make."""

import contextlib
import re
import time
from collections.abc import Iterator
from typing import Any

from support import mock_hip, real_rccl
from support.arrays import default_arrays


@contextlib.contextmanager
def refused(*patterns: str) -> Iterator[None]:
    """Expect NcclInvalid, with each regular expression somewhere in its message."""
    from nccl.core import NcclInvalid

    try:
        yield
    except NcclInvalid as error:
        message = error.msg
    else:
        raise AssertionError("the call was not refused")
    for pattern in patterns:
        if not re.search(pattern, message, re.IGNORECASE):
            raise AssertionError(f"{pattern!r} is not in {message!r}")


def settle(comm: Any) -> None:
    """Poll a non-blocking communicator until its last call has succeeded."""
    deadline = time.monotonic() + 60
    while (state := int(comm.get_async_error())) == 7 and time.monotonic() < deadline:
        time.sleep(0.001)
    if state != 0:
        raise AssertionError(f"the communicator is in state {state}")


def assert_works(comm: Any) -> None:
    """Check an all-reduce. All of the communicator's ranks must call this."""
    from nccl.core import SUM

    mem = default_arrays()
    send, recv = mem.full(3, comm.rank + 1), mem.zeros(3)
    comm.allreduce(send, recv, SUM)
    settle(comm)
    if real_rccl.selected() and comm.nranks > 1:  # The mock HIP counts kernels, but runs none.
        if mock_hip.kernels_launched() == recv.kernels_before:
            raise AssertionError("an all-reduce launched no kernel")
    elif (got := mem.list(recv)) != [sum(range(comm.nranks + 1))] * 3:
        raise AssertionError(f"an all-reduce over {comm.nranks} ranks gave {got}")
