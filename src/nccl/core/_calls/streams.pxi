# Choosing a call's stream.

from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from cpython.weakref cimport PyWeakref_NewRef

ctypedef int (*TorchGetter)(int device, void** stream) noexcept nogil
ctypedef intptr_t (*CupyGetter)(int device) except? -1

cdef enum:
    TOLD_SLOTS = 61

cdef object current_stream = CURRENT_STREAM
cdef object torch_current = None, cupy_current = None
cdef TorchGetter quick_torch_current = NULL
cdef CupyGetter quick_cupy_current = NULL
# For torch's and CuPy's stream classes, the attribute that holds the handle.
cdef dict handle_attributes = {}
# By a hash of their address: tensors whose allocator has been told of a stream.
cdef list told = [None] * TOLD_SLOTS


cdef inline int choose_stream(
    LinkBase link, Call* call, stream, View* send, View* recv, sent, received
) except -1:
    """Set the call's stream, and the flags for whatever makes that safe."""
    cdef void* current = NULL
    if stream is None:
        if link.device < 0:
            return 0
        if send.framework == recv.framework != OTHER and send.device == recv.device >= 0:
            current_of(link, send.framework, &current)
            if current == NULL:
                return 0
    return choose_any_stream(link, call, stream, send, recv, sent, received, current)


cdef int choose_any_stream(
    LinkBase link, Call* call, stream, View* send, View* recv, sent, received, void* sender
) except -1:
    if link.device < 0:
        if stream is not current_stream:
            given_handle(stream)
        return 0
    if sender == NULL:
        current_of(link, send.framework, &sender)
    cdef void* receiver = sender
    if recv.framework != send.framework:
        current_of(link, recv.framework, &receiver)
    if stream is None:
        # Programs that were written for the null stream stay right, as it waits and is awaited.
        call.stream = receiver if sender == NULL else sender
        call.joined = NULL if receiver == call.stream else receiver
        if call.stream != NULL:
            call.record.flags |= JOINS_NULL
    elif stream is current_stream:
        call.stream = shared_current(link, send.framework, sender, recv.framework, receiver)
    else:
        call.stream = given_handle(stream)
        link.keep_stream(stream)
    protect(link, call, send, sender, sent, stream)
    if received is not sent:
        protect(link, call, recv, receiver, received, stream)
    return 0


cdef int protect(LinkBase link, Call* call, View* view, void* current, owner, stream) except -1:
    """See that the memory is not handed out again while the call uses it."""
    if view.framework == OTHER or view.device < 0:
        call.record.flags |= KEEPS_BUFFERS
    elif call.record.flags & JOINS_NULL:
        pass
    elif current == call.stream:
        # A tensor may have been made before this stream was current; only its allocator knows.
        if current != NULL and view.framework == TORCH:
            tell_torch(link, owner, view.ptr, current, None)
    elif view.framework == TORCH and type(stream) is torch_stream_type:
        tell_torch(link, owner, view.ptr, call.stream, stream)
    else:
        call.record.flags |= KEEPS_BUFFERS
    return 0


cdef int tell_torch(LinkBase link, tensor, char* ptr, void* handle, stream) except -1:
    """Have the allocator wait for a stream, or the current one, when the tensor is freed."""
    cdef size_t slot = <size_t>ptr % TOLD_SLOTS, use = <size_t>ptr ^ <size_t>handle
    known = <tuple>told[slot]
    if known is None or <size_t>known[1] != use or known[0]() is not tensor:
        stream = foreign.torch_current_stream(link.device) if stream is None else stream
        tensor.record_stream(stream)
        # A weak reference would stop torch from swapping a parameter's contents.
        if type(tensor) is tensor_type:
            told[slot] = PyWeakref_NewRef(tensor, None), use
    return 0


cdef inline void* usable_handle(size_t handle) except? NULL:
    """1 and 2 name CUDA's default streams, which HIP would take for addresses."""
    return <void*>(<size_t>cuda.get_stream_ptr(handle) if handle == 1 or handle == 2 else handle)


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
    handle = cuda.get_stream_ptr(stream)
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


cdef inline int current_of(LinkBase link, Framework framework, void** stream) except -1:
    stream[0] = NULL
    if framework == TORCH and quick_torch_current != NULL:
        if quick_torch_current(link.device, stream) == 0:
            return 0
    elif framework == CUPY and quick_cupy_current != NULL:
        if quick_cupy_current(link.device) in (0, 1):  # CUDA's other name for the null stream
            return 0
    return 0 if framework == OTHER else ask_current(link, framework, stream)


cdef int ask_current(LinkBase link, Framework framework, void** stream) except -1:
    global torch_current, quick_torch_current, cupy_current, quick_cupy_current
    if framework == TORCH:
        if torch_current is None:
            torch_current, address = foreign.torch_stream_getters()
            quick_torch_current = <TorchGetter><size_t>address
        stream[0] = <void*><size_t>torch_current(link.device)
        return 0
    if cupy_current is None:
        cupy_current, capsule = foreign.cupy_stream_getters()
        if PyCapsule_IsValid(capsule, "intptr_t (int)"):
            quick_cupy_current = <CupyGetter>PyCapsule_GetPointer(capsule, "intptr_t (int)")
    current = cupy_current(link.device)
    stream[0] = usable_handle(current.ptr)
    if stream[0] != NULL:
        link.keep_stream(current)
    return 0


cdef Framework framework_in_use(LinkBase link):
    """Whose stream CURRENT_STREAM is in a call that has no buffer."""
    if link.framework != OTHER:
        return link.framework
    return {"torch": TORCH, "cupy": CUPY, None: OTHER}[foreign.only_framework()]


def stream_handle(LinkBase link not None, stream):
    """The handle for a call that has no buffer."""
    cdef Framework framework
    cdef void* current
    if stream is not current_stream:
        return 0 if stream is None else <size_t>given_handle(stream)
    if link.device < 0:
        return 0
    if (framework := framework_in_use(link)) == OTHER:
        raise refusals.no_current_stream()
    current_of(link, framework, &current)
    return <size_t>current
