# Turning a stream argument into a handle.

from cpython.long cimport PyLong_AsLongLongAndOverflow

cdef object current_stream = CURRENT_STREAM
cdef object torch_current = None, cupy_current = None
# For torch's and CuPy's stream classes, the attribute that holds the handle.
cdef dict handle_attributes = {}


cdef inline void* stream_for(LinkBase link, stream, View* send, View* recv) except? NULL:
    cdef long long number
    cdef int overflow
    if stream is None:
        return NULL
    if stream is current_stream:
        return current_for(link, send.framework, recv.framework)
    if type(stream) is int:
        number = PyLong_AsLongLongAndOverflow(stream, &overflow)  # -1 if it overflows
        if number >= 0:
            return <void*><size_t>number
    attribute = handle_attributes.get(type(stream))
    if attribute is not None:
        return <void*><size_t>getattr(stream, attribute)
    handle = get_stream_ptr(stream)
    if (attribute := foreign.handle_attribute(stream)) is not None:
        handle_attributes[type(stream)] = attribute
    return <void*><size_t>handle


cdef void* current_for(LinkBase link, Framework first, Framework second) except? NULL:
    if link.device < 0:
        return NULL
    if first == OTHER:
        first = second
    if first == OTHER:
        raise refusals.no_current_stream()
    cdef void* handle = current_of(first, link.device)
    if second != first and second != OTHER and current_of(second, link.device) != handle:
        raise refusals.two_current_streams()
    link.framework = first
    return handle


cdef void* current_of(Framework framework, int device) except? NULL:
    global torch_current, cupy_current
    if framework == TORCH:
        # Not the exchange table's current_work_stream, which some ROCm builds get wrong.
        if torch_current is None:
            torch_current = foreign.torch_stream_getter()
        return <void*><size_t>torch_current(device)
    if cupy_current is None:
        cupy_current = foreign.cupy_stream_getter()
    return <void*><size_t>cupy_current(device).ptr


def stream_handle(LinkBase link not None, stream, Described send=None, Described recv=None):
    """The handle for a call. With no buffer, CURRENT_STREAM is that of the framework in use."""
    cdef View unseen
    if send is not None:
        return <size_t>stream_for(link, stream, &send.view, &(recv or send).view)
    unseen.framework = <Framework>link.framework
    if stream is current_stream and unseen.framework == OTHER:
        unseen.framework = {"torch": TORCH, "cupy": CUPY, None: OTHER}[foreign.only_framework()]
    return <size_t>stream_for(link, stream, &unseen, &unseen)
