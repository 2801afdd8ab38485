# The road from a filled `Call` to the library.

cdef tuple SYMBOLS = (
    "ncclAllReduce", "ncclReduce", "ncclBroadcast", "ncclAllGather", "ncclReduceScatter",
    "ncclAlltoAll", "ncclGather", "ncclScatter", "ncclAllReduceWithBias", "ncclAlltoAllv",
    "ncclBroadcast", "ncclReduce",
)


cdef str symbol_of(int kind):
    return SYMBOLS[kind] if kind < len(SYMBOLS) else "ncclSend" if kind == SEND else "ncclRecv"


cdef object config_struct(config, Call* call):
    from nccl.core.config import collective_struct
    return collective_struct(config, symbol_of(call.record.kind))


cdef inline int submit(
    LinkBase link, Call* call, View* send, View* recv, sent, received, stream, config
) except -1:
    """Issue or defer a call. `sent` and `received` are what keeps its buffers alive."""
    choose_stream(link, call, stream, send, recv, sent, received)
    if config is not None:
        config = config_struct(config, call)
        call.extra = native.address_of(config)
    return dispatch(link, call, sent, received, stream, config)


cdef inline int add_care(LinkBase link, Call* call) noexcept:
    """Flag what the link says that a call needs, and return all its flags."""
    cdef unsigned int bit = 1u << call.record.kind
    call.record.flags |= link.care
    if link.orders_null and link.used_null and call.stream != NULL:
        call.record.flags |= FOLLOWS_NULL
    if link.succeeds_early & bit:
        call.record.flags |= OBSERVED
    if link.rerouted & bit:
        call.record.flags |= REROUTED
    return call.record.flags


cdef int dispatch(LinkBase link, Call* call, sent, received, stream, other) except -1:
    cdef native.ThreadState* thread
    if add_care(link, call):
        if link.checker is not None:
            line = records.calling_line()
            call.record.where = <PyObject*>line
        if call.record.flags & REROUTED:
            if (detour := link.detours.reroute(request_for(link, call))) is not None:
                call.function, other = <PyObject*>detour, (other, detour)
    if atomic_read(&native.open_groups):
        thread = native.thread_state()
        if thread.depth:
            if not thread.due:
                native.set_due(thread, True)
            return batch_of(thread).add(link, call, sent, received, stream, other)
    if call.record.flags or call.function != NULL:
        return alone(link, call, sent, received, stream, other).run()
    if (status := run_plainly(link, call, NULL)) != c.ncclSuccess:
        alone(link, call, sent, received, stream, other).take_over(status)
    return 0


cdef int dispatch_pair(LinkBase link, Call* send, Call* recv, sent, received, stream) except -1:
    """Issue or defer two calls as a group."""
    if add_care(link, send) or add_care(link, recv) or native.thread_state().depth:
        with Group():
            dispatch(link, send, sent, sent, stream, None)
            dispatch(link, recv, received, received, stream, None)
    elif (status := run_plainly(link, send, recv)) != c.ncclSuccess:
        batch = alone(link, send, sent, sent, stream, None)
        batch.add(link, recv, received, received, stream, None)
        batch.grouped = True
        batch.take_over(status)
    return 0


cdef inline int run_plainly(LinkBase link, Call* call, Call* second) except? -42:
    """What Batch.run() comes to for a call, or a group of two, that needs nothing else."""
    cdef int status = c.ncclInternalError
    link.hold()
    link.admit(call)
    link.used_null |= call.stream == NULL
    if second != NULL:
        link.admit(second)
        link.used_null |= second.stream == NULL
    try:
        with nogil:
            if second == NULL:
                status = perform(link.comm, call)
            else:
                status = perform_pair(link.comm, call, second)
    finally:
        link.returned = link.begun
        link.release()
        if status == c.ncclInternalError:  # or it was interrupted
            link.flag(call.record.sequence, call.record.sequence + (second != NULL), FAILED_CALL)
    return status


cdef int perform_pair(void* comm, Call* first, Call* second) except? -42 nogil:
    cdef int status, ended
    if (status := c.ncclGroupStart()) != c.ncclSuccess:
        return status
    try:
        status = perform(comm, first) or perform(comm, second)
    finally:
        ended = c.ncclGroupEnd()
    return status or ended


cdef inline int perform(void* comm, Call* a) except? -42 nogil:
    cdef c.ncclRedOp_t op = <c.ncclRedOp_t>a.record.op
    cdef int kind = a.record.kind, peer = a.record.peer
    if a.extra != NULL:
        if kind == WITH_BIAS:
            return c.ncclAllReduceWithBias(
                a.send, a.recv, a.count, a.datatype, op, comm, a.stream, a.extra
            )
        if kind >= ALL_TO_ALL_V:
            return perform_uneven(comm, a, <size_t*>a.extra)
        return perform_with_config(comm, a, <c.ncclCollConfig_t*>a.extra)
    if kind == ALL_REDUCE:
        return c.ncclAllReduce(a.send, a.recv, a.count, a.datatype, op, comm, a.stream)
    if kind == SEND:
        return c.ncclSend(a.send, a.count, a.datatype, peer, comm, a.stream)
    if kind == RECV:
        return c.ncclRecv(a.recv, a.count, a.datatype, peer, comm, a.stream)
    if kind == REDUCE:
        return c.ncclReduce(a.send, a.recv, a.count, a.datatype, op, peer, comm, a.stream)
    if kind == BROADCAST:
        return c.ncclBroadcast(a.send, a.recv, a.count, a.datatype, peer, comm, a.stream)
    if kind == ALL_GATHER:
        return c.ncclAllGather(a.send, a.recv, a.count, a.datatype, comm, a.stream)
    if kind == REDUCE_SCATTER:
        return c.ncclReduceScatter(a.send, a.recv, a.count, a.datatype, op, comm, a.stream)
    if kind == ALL_TO_ALL:
        return c.ncclAlltoAll(a.send, a.recv, a.count, a.datatype, comm, a.stream)
    if kind == GATHER:
        return c.ncclGather(a.send, a.recv, a.count, a.datatype, peer, comm, a.stream)
    return c.ncclScatter(a.send, a.recv, a.count, a.datatype, peer, comm, a.stream)


cdef int perform_with_config(void* comm, Call* a, c.ncclCollConfig_t* config) except? -42 nogil:
    cdef c.ncclDataType_t t = a.datatype
    cdef c.ncclRedOp_t op = <c.ncclRedOp_t>a.record.op
    cdef int kind = a.record.kind, peer = a.record.peer
    if kind == ALL_REDUCE:
        return c.ncclAllReduceConfig(a.send, a.recv, a.count, t, op, comm, a.stream, config)
    if kind == REDUCE:
        return c.ncclReduceConfig(a.send, a.recv, a.count, t, op, peer, comm, a.stream, config)
    if kind == BROADCAST:
        return c.ncclBroadcastConfig(a.send, a.recv, a.count, t, peer, comm, a.stream, config)
    if kind == ALL_GATHER:
        return c.ncclAllGatherConfig(a.send, a.recv, a.count, t, comm, a.stream, config)
    if kind == REDUCE_SCATTER:
        return c.ncclReduceScatterConfig(a.send, a.recv, a.count, t, op, comm, a.stream, config)
    if kind == ALL_TO_ALL:
        return c.ncclAlltoAllConfig(a.send, a.recv, a.count, t, comm, a.stream, config)
    if kind == GATHER:
        return c.ncclGatherConfig(a.send, a.recv, a.count, t, peer, comm, a.stream, config)
    return c.ncclScatterConfig(a.send, a.recv, a.count, t, peer, comm, a.stream, config)


def submit_function(LinkBase link not None, str kind, int peer, function, stream, Described sent):
    """Issue or defer `function(comm, stream)`, for a call that has no compiled form."""
    cdef Call call
    begin(&call, records.KINDS.index(kind), peer)
    call.function = <PyObject*>function
    if sent is None:
        call.stream = <void*><size_t>stream_handle(link, stream)
    else:
        as_move(&call, &sent.view, sent.view.count)
        choose_stream(link, &call, stream, &sent.view, &sent.view, sent.owner, sent.owner)
    dispatch(link, &call, sent, sent, stream, function)


def perform_steps(steps):
    """Make calls that wait for other ranks, each given as (link, child, kind, function)."""
    cdef Call call
    cdef Batch batch = Batch.__new__(Batch)
    for link, child, kind, function in steps:
        begin(&call, INIT if link is None else records.KINDS.index(kind), NONE)
        call.function, call.record.flags = <PyObject*>function, IS_STEP
        batch.add(link or child, &call, function, function, None, None)
        if child is not None:
            batch.links[child] = None
    batch.grouped = len(steps) > 1
    batch.run()
