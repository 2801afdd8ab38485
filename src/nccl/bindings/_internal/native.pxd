from cpython.object cimport PyObject


cdef class DeferredCalls:
    # The calls that nccl.core holds back in a thread's group. The stubs in cynccl call these, so
    # that a group ends in the same way whether nccl.core, nccl.bindings or Cython ends it.

    # Hand the calls so far to the library: before a raw call, and as the outermost group ends.
    cdef int issue(self, bint ending, bint simulated) except -1
    # The library's outermost group has ended in `status`, or by the exception `interruption`.
    cdef int finish(self, int status, object interruption) except -1


ctypedef struct ThreadState:
    int depth  # of open groups
    PyObject* batch  # their DeferredCalls, or NULL
    bint due  # its group is new, or holds calls that the library has not seen: see issue_queued
    bint used  # the library has calls in the open group
    bint supervised  # another thread watches this one's deadline and Ctrl-C
    double timeout  # seconds for a wait in the host backend; 0 for NCCL4PY_TIMEOUT's
    int busy  # how many unfinished uses of a communicator a signal handler would have interrupted
    bint refused  # the last failure was ours, so the library's message is about another
    PyObject* interruption  # what ended a wait in the host backend, to be raised


cdef extern from *:
    """
    #define atomic_add(place, n) __atomic_add_fetch(place, n, __ATOMIC_SEQ_CST)
    #define atomic_read(place) __atomic_load_n(place, __ATOMIC_SEQ_CST)
    """
    int atomic_add(int* place, int n) noexcept nogil
    int atomic_read(int* place) noexcept nogil


# Counts over all threads. While one is 0, a call need not pay for a look at its thread's state.
cdef int open_groups
cdef int due_threads

cdef ThreadState* thread_state() noexcept nogil
cdef void set_due(ThreadState* state, bint due) noexcept nogil

# For the stubs in cynccl.
cdef void* resolve(const char* symbol) except NULL nogil
cdef int refuse_null_comm() noexcept nogil
cdef int raise_null_comm(const char* symbol) except -1 nogil
cdef int issue_queued() except -1 nogil
cdef int failed(int status) except? -42 nogil
cdef int group_started(int status) except? -42 nogil
cdef int group_ending(bint simulated) except -1 nogil
cdef int group_ended(int status) except? -42 nogil

# For their callers.
cdef int check(int status, const char* symbol) except -1
cdef void* address_of(object memory) except? NULL
cdef void* value_at(object memory) except NULL
cdef str text(const char* chars)
