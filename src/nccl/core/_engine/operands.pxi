# What a call's arrays need from the frameworks that own them: that autograd knows of the call, and
# that no allocator hands their memory out while the GPU uses it.

cdef extern from *:
    """
    /* c10::Stream. torch takes an id that is none of its own for the stream's handle. */
    typedef struct { int8_t device_type, device; int64_t id; } TorchStream;
    static __thread uint64_t* dispatch_keys;
    """
    uint64_t* dispatch_keys  # see `frameworks.dispatch_keys`
    ctypedef struct TorchStream:
        int device_type, device
        int64_t id

ctypedef struct TorchHooks:
    unsigned char (*requires_grad)(void* implementation) noexcept nogil  # C++ returns a bool
    void** (*version_counter)(void* tensor) noexcept nogil
    void (*bump_version)(void* tensor) noexcept nogil
    void (*record_stream)(void* tensor, TorchStream stream) noexcept nogil

cdef enum:
    # An event costs several times a call, so one marks the end of many calls on CuPy's memory.
    MOST_HELD_BYTES = 8 << 20
    MOST_HELD_BLOCKS = 256

# torch's C++ functions, for what its Python ones would take longer over than the rest of the call.
# Each is NULL if this torch lacks it, and then the Python one serves.
cdef TorchHooks hooks
cdef bint sought_record_stream = False
cdef uint64_t tracers_keys = 0  # the dispatch keys that may be a tracer's; 0 if they cannot be read
cdef dict forward_ad  # the names in torch.autograd.forward_ad


cdef int learn_autograd() except -1:
    global tracers_keys
    find = frameworks.torch_symbol
    tracers_keys = frameworks.tracers_keys()
    bind(&hooks.requires_grad, find("_ZNK3c1010TensorImpl13requires_gradEv"))
    bind(&hooks.version_counter, find("_ZN5torch8autograd4impl15version_counterERKN2at6TensorE"))
    bind(&hooks.bump_version, find("_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE"))
    return 0


cdef inline bint may_be_tracing() except -1:
    global dispatch_keys
    if not tracers_keys:
        return True
    if dispatch_keys == NULL:
        dispatch_keys = <uint64_t*><size_t>frameworks.dispatch_keys()
    return dispatch_keys[0] & tracers_keys != 0


cdef inline bint is_tensor(View* view) noexcept:
    return view != NULL and view.framework == TORCH


cdef inline bint needs_grad(View* view) except -1:
    if hooks.requires_grad == NULL:
        return (<object>view.owner).requires_grad
    return hooks.requires_grad((<void**>tensor_handle(view.owner))[0])


cdef inline int tell_autograd(Call* call) except -1:
    """Refuse a call that a trace would leave out, and a derivative that would leave it out."""
    cdef bint guarded
    if not (is_tensor(call.source) or is_tensor(call.target)):
        return 0
    if may_be_tracing():
        autograd.refuse_tracing(name_of(call))
    if not is_tensor(call.target):
        return 0
    if not call.target.count and (call.source == NULL or not call.source.count):
        return 0
    # Where the root broadcasts in place, the others may give None as `sendbuf`.
    if not (call.in_place or call.source == NULL and call.record.operation == BROADCAST):
        guarded = is_tensor(call.source) and guard_input(call, call.source, "sendbuf")
        if not guarded and needs_grad(call.target):
            autograd.guard_overwritten(<object>call.target.owner, name_of(call))
    if is_tensor(call.constant):
        guard_input(call, call.constant, "bias")
    return 0


cdef bint guard_input(Call* call, View* view, str name) except -1:
    """See that no derivative misses a tensor that the result depends on. True if it needs grad."""
    if forward_ad.get("_current_level") != -1:  # inside dual_level()
        autograd.refuse_tangent(<object>view.owner, name, name_of(call))
    if not needs_grad(view):
        return False
    autograd.guard_result(<object>call.target.owner, <object>view.owner, name, name_of(call))
    return True


cdef inline int before_launch(HandleBase handle, Call* call, View* view, bint written) except -1:
    """Tell an array's framework that the call is about to use it."""
    if view.framework == TORCH:
        if written:
            note_write(view.owner)
        if view.device >= 0:
            tell_allocator(handle, call, view)
    elif view.framework == CUPY and view.device >= 0:
        hold_cupy_memory(handle, call, <object>view.owner)
    return 0


cdef inline bint told_already(Call* calls, Operand* operand, Operand* earlier) noexcept:
    """Whether the allocator has just heard of this storage and stream, as for a bucket's parts."""
    return (
        earlier != NULL and operand.view.storage == earlier.view.storage != NULL
        and goes_with(calls + operand.call, calls + earlier.call)
    )


cdef inline int note_write(PyObject* tensor) except -1:
    if hooks.version_counter == NULL or hooks.bump_version == NULL:
        autograd.note_write(<object>tensor)
    elif hooks.version_counter(tensor_handle(tensor))[0]:  # an inference tensor has none
        hooks.bump_version(tensor_handle(tensor))
    return 0


cdef inline int tell_allocator(HandleBase handle, Call* call, View* view) except -1:
    """Have torch wait for the call before it reuses the tensor's memory, however that is freed."""
    global sought_record_stream
    cdef TorchStream stream
    stream.device_type, stream.device, stream.id = TORCH_GPU, view.device, <intptr_t>call.stream
    if call.record.flags & BORROWED_STREAM:  # torch would use it after its owner has destroyed it
        stream.id = <intptr_t>fence_of(handle)
    if not sought_record_stream:
        if torch_readers.is_negative != NULL:
            bind(&hooks.record_stream, frameworks.torch_record_stream())
        sought_record_stream = True
    if hooks.record_stream == NULL:
        frameworks.record_stream(<object>view.owner, view.device, stream.id)
    else:
        hooks.record_stream(tensor_handle(view.owner), stream)
    return 0


cdef inline int hold_cupy_memory(HandleBase handle, Call* call, array) except -1:
    """CuPy reuses memory on the stream that allocated it, and does not show which that was."""
    memory = get_by(cupy_memory, get_by(cupy_data, array))
    if memory not in handle.held_memory:
        handle.held_memory.add(memory)
        handle.held_bytes += <size_t>memory.size
        if handle.held_bytes > MOST_HELD_BYTES or len(handle.held_memory) > MOST_HELD_BLOCKS:
            call.record.flags |= KEEPS_BUFFERS
    return 0


cdef inline bint has_moved(View* view) except -1:
    """Whether a tensor no longer has the memory that `view` describes."""
    cdef void* handle = tensor_handle(view.owner)
    cdef TensorReaders* read = &torch_readers
    cdef View now
    cdef int64_t size
    cdef int dtype
    if view.storage != NULL:
        return (
            read.storage_bytes(handle, &size) or view.storage + size < view.ptr + view.nbytes
            or read.address(handle, &now.ptr) or now.ptr != view.ptr
            or read.dtype(handle, &dtype) or not 0 <= dtype < TORCH_DTYPES
            or elements_by_torch_code[dtype] != view.element
        )
    try:
        view_tensor(<object>view.owner, &now, "")
    except NcclInvalid:
        return True
    return now.ptr != view.ptr or now.element != view.element or now.count < view.count


cdef int check_registered(HandleBase handle, Call* call) except -1:
    """Refuse a call that could use a registration whose tensor has given up its memory."""
    cdef Described registered
    for registered in handle.registered:
        if (
            call.function != NULL  # a signal, which may tell of a peer's write to any window
            or (call.source != NULL and overlap(call.source, &registered.view))
            or (call.target != NULL and overlap(call.target, &registered.view))
        ) and has_moved(&registered.view):
            raise messages.registration_moved()
    return 0


# torch calls these with its allocator locked, so taking the GIL in them could deadlock.
cdef int (*mem_alloc)(void** ptr, size_t size) noexcept nogil
cdef int (*mem_free)(void* ptr) noexcept nogil


cdef void* pool_allocate(size_t size, int device, void* stream) noexcept nogil:
    """`device` is the current one. torch takes NULL to mean that it is out of memory."""
    cdef void* ptr = NULL
    return ptr if mem_alloc(&ptr, size) == c.ncclSuccess else NULL


cdef void pool_free(void* ptr, size_t size, int device, void* stream) noexcept nogil:
    mem_free(ptr)


def pool_functions():
    """The addresses of the two functions by which a torch.cuda.MemPool uses the library."""
    bind(&mem_alloc, symbols.need("ncclMemAlloc"))
    bind(&mem_free, symbols.need("ncclMemFree"))
    return <size_t>&pool_allocate, <size_t>&pool_free
