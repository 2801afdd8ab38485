"""The compiled part of core: the path of a call, from its method to the library.

A method (methods.pxi) describes its buffers, checks them and fills one `Call` (collectives.pxi),
which dispatch.pxi hands to the library, at once or through a `Batch`. Whatever is rare or ends in
an exception is left to the Python modules beside this one. What an interrupt must not cut in two
is here, since Python runs no signal handler inside compiled code.
"""

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, intptr_t, uint8_t, uint16_t, uint64_t

from nccl.bindings cimport cynccl as c
from nccl.bindings._internal cimport native
from nccl.bindings._internal.native cimport atomic_add, atomic_read

from nccl import _pages, _runtime, _version, bindings
from nccl._errors import FunctionNotFoundError, NcclInvalid, WrongType
from nccl._integers import rank_or_raise
from nccl._waiting import wait_until
from nccl.bindings._internal import symbols
from nccl.core import cuda
from nccl.core._engine import (
    autograd,
    differences,
    elements,
    frameworks,
    host_copies,
    messages,
    records,
    replays,
    simulation,
    states,
)
from nccl.core.config import collective_struct
from nccl.core.constants import CURRENT_STREAM
from nccl.core.typing import NcclRedOp


cdef inline void bind(void* function_pointer, size_t address) noexcept:
    """Set a function pointer of any type."""
    (<size_t*>function_pointer)[0] = address


include "record.pxi"
include "operations.pxi"
include "page.pxi"
include "handle.pxi"
include "compare.pxi"
include "views.pxi"
include "streams.pxi"
include "events.pxi"
include "checks.pxi"
include "shapes.pxi"
include "spans.pxi"
include "operands.pxi"
include "dispatch.pxi"
include "uneven.pxi"
include "batch.pxi"
include "groups.pxi"
include "left_open.pxi"
include "collectives.pxi"
include "methods.pxi"
include "signals.pxi"
