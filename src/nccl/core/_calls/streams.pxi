# Choosing a call's stream.

from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.weakref cimport PyWeakref_NewRef

ctypedef int (*StreamGetter)(int device, void** stream) noexcept nogil

cdef enum:
    TOLD_SLOTS = 61

cdef object current_stream = CURRENT_STREAM
cdef object torch_current = None, cupy_current = None
cdef StreamGetter quick_torch_current = NULL
# For torch's and CuPy's stream classes, the attribute that holds the handle.
cdef dict handle_attributes = {}
# By a hash of their address: tensors whose allocator has been told of a stream.
cdef list told = [None] * TOLD_SLOTS


cdef inline int choose_stream(
    LinkBase link, Call* call, stream, View* send, View* recv, sent, received
) except -1:
    """Set the call's stream, and the flags for whatever makes that safe."""
    if link.device < 0:
        if stream is not None and stream is not current_stream:
            given_handle(stream)
        return 0
    cdef void* sender = current_of(send.framework, link.device)
    cdef void* receiver = sender
    if recv.framework != send.framework:
        receiver = current_of(recv.framework, link.device)
    if stream is None and sender == NULL and receiver == NULL:
        if send.framework == OTHER or recv.framework == OTHER:
            call.record.flags |= KEEPS_BUFFERS
        return 0

    if stream is None:
        # Programs that were written for the null stream stay right, as it waits and is awaited.
        call.stream = receiver if sender == NULL else sender
        call.joined = NULL if receiver == call.stream else receiver
        call.record.flags |= JOINS_NULL
    elif stream is current_stream:
        call.stream = shared_current(link, send.framework, sender, recv.framework, receiver)
    else:
        call.stream = given_handle(stream)
        # RCCL goes back to a call's stream in the next call, by when it might be collected.
        if stream is not link.given_stream:
            link.former_stream, link.given_stream = link.given_stream, stream
    protect(link, call, send, sender, sent)
    if received is not sent:
        protect(link, call, recv, receiver, received)
    return 0


cdef inline int protect(LinkBase link, Call* call, View* view, void* current, owner) except -1:
    """See that the memory is not handed out again while the call uses it."""
    if view.framework == OTHER or view.device < 0:
        call.record.flags |= KEEPS_BUFFERS
    elif call.record.flags & JOINS_NULL:
        pass
    elif current != call.stream:
        call.record.flags |= KEEPS_BUFFERS
    elif current != NULL and view.framework == TORCH:
        tell_torch(link, owner, view.ptr, current)
    return 0


cdef int tell_torch(LinkBase link, tensor, char* ptr, void* stream) except -1:
    """The tensor may have been made before its stream was current; only its allocator knows."""
    cdef size_t slot = <size_t>ptr % TOLD_SLOTS, use = <size_t>ptr ^ <size_t>stream
    known = <tuple>told[slot]
    if known is None or <size_t>known[1] != use or known[0]() is not tensor:
        foreign.record_current_stream(tensor, link.device)
        # A weak reference would stop torch from swapping a parameter's contents.
        if type(tensor) is tensor_type:
            told[slot] = PyWeakref_NewRef(tensor, None), use
    return 0


cdef inline void* usable_handle(size_t handle) except? NULL:
    """1 and 2 name CUDA's default streams, which HIP would take for addresses."""
    return <void*>(<size_t>get_stream_ptr(handle) if handle == 1 or handle == 2 else handle)


cdef void* given_handle(stream) except? NULL:
    cdef long long number
    cdef int overflow
    if type(stream) is int:
        number = PyLong_AsLongLongAndOverflow(stream, &overflow)  # -1 if it overflows
        if number >= 0:
            return usable_handle(number)
    attribute = handle_attributes.get(type(stream))
    if attribute is not None:
        return usable_handle(getattr(stream, attribute))
    handle = get_stream_ptr(stream)
    if (attribute := foreign.handle_attribute(stream)) is not None:
        handle_attributes[type(stream)] = attribute
    return <void*><size_t>handle


cdef void* shared_current(
    LinkBase link, Framework first, void* of_first, Framework second, void* of_second
) except? NULL:
    if first == OTHER:
        first, of_first = second, of_second
    if first == OTHER:
        raise refusals.no_current_stream()
    if second != OTHER and of_second != of_first:
        raise refusals.two_current_streams()
    link.framework = first
    return of_first


cdef inline void* current_of(Framework framework, int device) except? NULL:
    cdef void* handle = NULL
    if framework == TORCH and quick_torch_current and not quick_torch_current(device, &handle):
        return handle
    return NULL if framework == OTHER else ask_current(framework, device)


cdef void* ask_current(Framework framework, int device) except? NULL:
    global torch_current, quick_torch_current, cupy_current
    if framework == TORCH:
        if torch_current is None:
            torch_current, address = foreign.torch_stream_getters()
            quick_torch_current = <StreamGetter><size_t>address
        return <void*><size_t>torch_current(device)
    if cupy_current is None:
        cupy_current = foreign.cupy_stream_getter()
    return usable_handle(cupy_current(device).ptr)


cdef Framework framework_in_use(LinkBase link):
    """Whose stream CURRENT_STREAM is in a call that has no buffer."""
    if link.framework != OTHER:
        return link.framework
    return {"torch": TORCH, "cupy": CUPY, None: OTHER}[foreign.only_framework()]


def stream_handle(LinkBase link not None, stream):
    """The handle for a call that has no buffer."""
    cdef Framework framework
    if stream is not current_stream:
        return 0 if stream is None else <size_t>given_handle(stream)
    if link.device < 0:
        return 0
    if (framework := framework_in_use(link)) == OTHER:
        raise refusals.no_current_stream()
    return <size_t>current_of(framework, link.device)
