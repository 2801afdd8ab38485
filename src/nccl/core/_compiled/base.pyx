"""The collectives. Each describes its buffers, checks them, and calls C without the GIL.

Whatever is rare or ends in an exception is left to the Python modules beside this one.
"""

cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, intptr_t, uint64_t

from nccl.bindings cimport cynccl as c
from nccl.bindings._internal cimport dlpack, native

from nccl._errors import NCCLError
from nccl.bindings._internal import symbols
from nccl.core._compiled import elements, foreign, refusals
from nccl.core.config import collective_struct
from nccl.core.constants import CURRENT_STREAM
from nccl.core.cuda import get_stream_ptr
from nccl.core.typing import NcclRedOp

include "link.pxi"
include "views.pxi"
include "streams.pxi"
include "checks.pxi"
include "issue.pxi"
include "collectives.pxi"
