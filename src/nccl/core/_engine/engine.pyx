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

cdef extern from *:
    """
    /* Python 3.12 and 3.13 raise a count by storing its low half, and lower it by loading all of
       it. The processor stalls on each such pair, for a tenth of a call in all. A load of the half
       and a store of the whole suit both, and the high half of a mortal object's count is 0. */
    #if PY_VERSION_HEX >= 0x030C0000 && PY_VERSION_HEX < 0x030E0000 \
        && !defined(Py_GIL_DISABLED) && !defined(Py_REF_DEBUG)
    static inline void incref(PyObject* object) {
        Py_SET_REFCNT(object, (uint32_t)Py_REFCNT(object) + 1);
    }
    #undef Py_INCREF
    #define Py_INCREF(object) incref((PyObject*)(object))
    #endif
    """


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
