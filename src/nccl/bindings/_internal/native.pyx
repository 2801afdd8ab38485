"""The compiled floor of the bindings: per-thread state, symbols, statuses and addresses."""

from cpython.buffer cimport PyBUF_ANY_CONTIGUOUS, PyBuffer_Release, PyObject_GetBuffer
from cpython.exc cimport PyErr_CheckSignals
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport intptr_t

from nccl.bindings.cynccl cimport (
    ncclInProgress,
    ncclInvalidArgument,
    ncclInvalidUsage,
    ncclSuccess,
    ncclTimeout,
)

import os

from nccl._settings import default_timeout
from nccl.bindings._internal import symbols

include "memory.pxi"
include "capsules.pxi"

cdef extern from *:
    """
    #define THREAD_LOCAL_STORAGE(name, bytes) \
        static __thread _Alignas(16) char storage[bytes]; name = (void*)storage
    """
    void THREAD_LOCAL_STORAGE(ThreadState* name, size_t size) noexcept nogil


cdef class DeferredCalls:
    """Declared in native.pxd, and implemented by nccl.core's `Batch`."""

    cdef int issue(self, bint ending, bint simulated) except -1:
        raise NotImplementedError

    cdef int finish(self, int status, object interruption) except -1:
        raise NotImplementedError


cdef ThreadState* thread_state() noexcept nogil:
    cdef ThreadState* state = NULL
    THREAD_LOCAL_STORAGE(state, sizeof(ThreadState))
    return state


cdef void set_due(ThreadState* state, bint due) noexcept nogil:
    if state.due != due:
        state.due = due
        atomic_add(&due_threads, 1 if due else -1)


def group_depth():
    """How many groups this thread has open."""
    return thread_state().depth


def is_interrupting():
    """Whether the caller runs amid this thread's use of a communicator, as a signal handler may."""
    return thread_state().busy > 0


def mark_supervised():
    """Say that another thread watches this one's deadline and Ctrl-C."""
    thread_state().supervised = True


def set_timeout(double seconds):
    """Limit this thread's waits in the host backend."""
    thread_state().timeout = seconds


def _leave_groups_to_parent():
    global open_groups, due_threads
    cdef ThreadState* state = thread_state()
    open_groups, due_threads, state.depth, state.batch, state.due = 0, 0, 0, NULL, False


os.register_at_fork(after_in_child=_leave_groups_to_parent)


cdef object take(PyObject** slot):
    """Empty a slot that owns a reference, and return what it held."""
    held = <object>slot[0]
    slot[0] = NULL
    Py_DECREF(held)
    return held


cdef extern from "Python.h" nogil:
    bint Py_IsInitialized()
    void* PyGILState_GetThisThreadState()


cdef inline bint python_has_ended() noexcept nogil:
    """A daemon thread can be in the library even then, and asking for the GIL would crash it."""
    return not Py_IsInitialized() and PyGILState_GetThisThreadState() == NULL


cdef int while_waiting(double seconds) noexcept nogil:
    """Called by the host backend while it waits: a non-zero status ends the wait."""
    cdef ThreadState* state = thread_state()
    if state.supervised or python_has_ended():
        return ncclSuccess
    return ask_python(state, seconds)


cdef int ask_python(ThreadState* state, double seconds) noexcept nogil:
    """Run signal handlers and apply the timeout. Cython takes the GIL on every way out of this."""
    # The group that is ending takes no more calls, so a signal handler's are outside it.
    cdef int depth = state.depth
    cdef PyObject* batch = state.batch
    cdef double own_timeout = state.timeout
    state.depth, state.batch, state.timeout = 0, NULL, 0
    state.busy += 1
    with gil:
        try:
            PyErr_CheckSignals()
            timeout = own_timeout or default_timeout()
            return ncclTimeout if timeout is not None and seconds >= timeout else ncclSuccess
        except BaseException as error:
            if state.interruption != NULL:
                take(&state.interruption)
            Py_INCREF(error)
            state.interruption = <PyObject*>error
            return ncclInvalidUsage
        finally:
            if state.batch != NULL:  # of a group that the handler left open
                take(&state.batch)
            state.busy -= 1
            state.depth += depth
            state.batch, state.timeout = batch, own_timeout
            set_due(state, False)


cdef void* resolve(const char* symbol) except NULL nogil:
    with gil:
        return <void*><intptr_t>symbols.require(text(symbol), <intptr_t>while_waiting)


cdef int refuse_null_comm() noexcept nogil:
    # Several RCCL releases read the communicator before they check it.
    thread_state().refused = True
    return ncclInvalidArgument


cdef int raise_null_comm(const char* symbol) except -1 nogil:
    """For a function that has no status to return."""
    with gil:
        return check(refuse_null_comm(), symbol)


cdef int failed(int status) except? -42 nogil:
    cdef ThreadState* state = thread_state()
    state.refused = False
    if state.interruption != NULL:
        with gil:
            raise take(&state.interruption)
    return status


cdef int issue_queued() except -1 nogil:
    """Hand over what nccl.core has deferred, so that the library sees calls in program order."""
    cdef ThreadState* state = thread_state()
    state.used = True
    if state.due:
        set_due(state, False)
        if state.batch != NULL:
            with gil:
                (<DeferredCalls>state.batch).issue(False, False)
    return 0


cdef int group_started(int status) except? -42 nogil:
    if status != ncclSuccess:
        return failed(status)
    cdef ThreadState* state = thread_state()
    if state.depth == 0:
        state.used = False
        set_due(state, True)
    state.depth += 1
    atomic_add(&open_groups, 1)
    return status


cdef int group_ending(bint simulated) except -1 nogil:
    cdef ThreadState* state = thread_state()
    if state.depth == 1:
        set_due(state, False)
        if state.batch != NULL:
            with gil:
                (<DeferredCalls>state.batch).issue(True, simulated)
    return 0


cdef int group_ended(int status) except? -42 nogil:
    cdef ThreadState* state = thread_state()
    if state.depth > 0:
        state.depth -= 1
        atomic_add(&open_groups, -1)
    if state.depth > 0 or state.batch == NULL or python_has_ended():
        return failed(status)
    return finish_batch(state, status)


cdef int finish_batch(ThreadState* state, int status) except? -42 with gil:
    state.refused = False
    interruption = None if state.interruption == NULL else take(&state.interruption)
    batch = <DeferredCalls>take(&state.batch)
    batch.finish(status, interruption)
    return status


cdef int check(int status, const char* symbol) except -1:
    if status == ncclSuccess or status == ncclInProgress:
        return 0
    if thread_state().refused:
        thread_state().refused = False
        raise symbols.error(status, text(symbol), "the communicator is null")
    raise symbols.error(status, text(symbol))


cdef void* address_of(object memory) except? NULL:
    cdef Py_buffer view
    if memory is None:
        return NULL
    # NumPy's integers export a buffer and its arrays have __index__, so ask about a length.
    if hasattr(memory, "__index__") and not hasattr(memory, "__len__"):
        return <void*><Py_ssize_t>memory
    PyObject_GetBuffer(memory, &view, PyBUF_ANY_CONTIGUOUS)
    cdef void* address = view.buf
    PyBuffer_Release(&view)
    return address


cdef void* value_at(object memory) except NULL:
    """The address of a struct that is to be passed by value."""
    cdef void* address = address_of(memory)
    if address == NULL:
        raise ValueError("a struct that is passed by value must not be null")
    return address


def address(memory):
    """The address that an int, None or an object with the buffer protocol stands for."""
    return <intptr_t>address_of(memory)


cdef str text(const char* chars):
    return "" if chars == NULL else chars.decode("utf-8", "replace")
