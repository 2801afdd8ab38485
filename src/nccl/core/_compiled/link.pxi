# The state of one library communicator that every call reads.

from nccl.bindings._internal.native cimport atomic_add, atomic_read


cdef class LinkBase:
    """A communicator's handle, with a count of the calls that are using it.

    `with link:` holds the handle, and nothing frees a handle that is held. The subclass gives
    prepare(), closed_error(), aborted_error(), expire(), fp8_kind() and custom_op().
    """

    cdef void* comm  # the library may write this late, and from another thread
    cdef int closings
    cdef int holds
    cdef int group_holds
    cdef public bint ready  # when false, a call must ask prepare() first
    cdef public int rank, nranks, device
    cdef public bint lone_alltoall_hangs
    cdef public int framework  # whose current stream was last asked for
    cdef readonly dict unissued  # what calls that returned InProgress need, each under its own key

    def __cinit__(self):
        self.device = -1
        self.unissued = {}

    @property
    def handle(self):
        return <intptr_t>self.comm

    @handle.setter
    def handle(self, intptr_t value):
        self.comm = <void*>value

    @property
    def handle_ptr(self):
        return <intptr_t>&self.comm

    @property
    def closed(self):
        return atomic_read(&self.closings) > 0

    @property
    def held(self):
        return atomic_read(&self.holds) > 0

    @property
    def held_by_open_group(self):
        return atomic_read(&self.group_holds) > 0

    def shut(self):
        """Refuse all further holds. True for the one caller that was first."""
        self.ready = False
        return atomic_add(&self.closings, 1) == 1

    @cython.final
    cdef inline int hold(self) except -1:
        # Count first and look second; a closer does the reverse, so one sees the other.
        atomic_add(&self.holds, 1)
        if atomic_read(&self.closings):
            self.release()
            raise self.closed_error()
        return 0

    @cython.final
    cdef inline void release(self) noexcept:
        atomic_add(&self.holds, -1)

    def __enter__(self):
        self.hold()
        native.thread_state().busy += 1
        return <intptr_t>self.comm

    def __exit__(self, *exception):
        native.thread_state().busy -= 1
        self.release()

    def keep_until_idle(self, needed):
        self.unissued[object()] = needed

    @cython.final
    cdef int note(self, int status, object needed) except -1:
        """Act on a status other than Success."""
        if status == c.ncclInProgress:
            self.keep_until_idle(needed)
            self.ready = False
        elif status == c.ncclTimeout:
            self.expire()
        else:
            self.ready = False
        return 0
