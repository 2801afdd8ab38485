# Taking a filled `Call` to the library: at once if it needs nothing else, or else through a Batch.


cdef inline int submit(HandleBase handle, Call* call, sent, received, stream, config) except -1:
    """Issue or defer a call. `sent` and `received` are what keeps its buffers alive."""
    choose_stream(handle, call, stream)
    if config is not None:
        config = collective_struct(config, call.record.operation.symbol.decode())
        call.config = <c.ncclCollConfig_t*>native.address_of(config)
    return dispatch(handle, call, sent, received, stream, config)


cdef inline int add_handle_flags(HandleBase handle, Call* call) noexcept:
    """Flag what the handle says that a call needs, and return all its flags."""
    cdef uint64_t bit = call.record.operation.bit
    call.record.flags |= handle.call_flags | (TIMED if handle.own.begun >= handle.timed_from else 0)
    if handle.succeeds_early & bit:
        call.record.flags |= OBSERVED
    if handle.rerouted & bit:
        call.record.flags |= REROUTED
    return call.record.flags


cdef int dispatch(HandleBase handle, Call* call, sent, received, stream, other) except -1:
    cdef native.ThreadState* thread
    call.handle, copies = <PyObject*>handle, None
    if handle.registered:
        check_registered(handle, call)
    tell_autograd(call)
    if add_handle_flags(handle, call):
        if handle.checker is not None:
            line = records.calling_line()
            call.record.where = <PyObject*>line
        if call.record.flags & HOST_COPIES:
            copies = copy_through_gpu(handle, call)
        if (workaround := workaround_for(handle, call)) is not None:
            call.function, other = <PyObject*>workaround, (other, workaround)
    if not call.record.operation.found and call.function == NULL:
        # At a group's end, the calls before this one could not be taken back.
        symbols.need(call.record.operation.symbol.decode())
        call.record.operation.found = True
    if atomic_read(&native.open_groups):
        thread = native.thread_state()
        if thread.depth:
            if not thread.due:
                native.set_due(thread, True)
            return batch_of(thread).add(handle, call, sent, received, stream, other, copies)
    if not is_ready_as_it_is(handle, call):
        return alone(handle, call, sent, received, stream, other, copies).run()
    if (status := run_plainly(handle, call, NULL)) != c.ncclSuccess:
        alone(handle, call, sent, received, stream, other, None).take_over(status)
    return 0


cdef object workaround_for(HandleBase handle, Call* call):
    cdef int flags = call.record.flags
    workaround = None
    if flags & REPRODUCIBLE and handle.device >= 0:
        workaround = handle.in_rank_order(request_for(handle, call), bool(flags & ONE_EXCHANGE))
    if flags & REROUTED and workaround is None:
        workaround = handle.workarounds.reroute(request_for(handle, call))
    return workaround


cdef int dispatch_pair(HandleBase handle, Call* send, Call* recv, sent, received, stream) except -1:
    """Issue or defer two calls as a group. A `Group` would take several times as long."""
    cdef int flags = add_handle_flags(handle, send) | add_handle_flags(handle, recv)
    if not (flags or handle.registered or native.thread_state().depth):
        tell_autograd(send)
        tell_autograd(recv)
        if is_ready_as_it_is(handle, send) and is_ready_as_it_is(handle, recv):
            if (status := run_plainly(handle, send, recv)) != c.ncclSuccess:
                batch = alone(handle, send, sent, sent, stream, None, None)
                batch.add(handle, recv, received, received, stream, None, None)
                batch.grouped = True
                batch.take_over(status)
            return 0
    with Group():
        dispatch(handle, send, sent, sent, stream, None)
        dispatch(handle, recv, received, received, stream, None)
    return 0


cdef inline bint is_ready_as_it_is(HandleBase handle, Call* call) except -1:
    """Whether a call can go to the library now, with no batch. If so, its frameworks know of it.

    It then has no flag but, perhaps, JOINS_NULL.
    """
    if call.record.flags & ~JOINS_NULL or call.function != NULL or not is_settled(handle, call):
        return False
    if call.record.flags and not joins_null_simply(handle, call):
        return False
    if call.target != NULL:
        before_launch(handle, call, call.target, True)
    if call.source != NULL and (call.target == NULL or call.source.owner != call.target.owner):
        before_launch(handle, call, call.source, False)
    if call.constant != NULL:
        before_launch(handle, call, call.constant, False)
    return not call.record.flags & ~JOINS_NULL


cdef inline bint is_settled(HandleBase handle, Call* call) except -1:
    """Whether the call's stream needs no ordering after the last call, and captures no graph."""
    if call.stream != handle.settled_stream:
        return False
    return call.stream == NULL or handle.device < 0 or not is_capturing(call.stream)


cdef inline bint joins_null_simply(HandleBase handle, Call* call) except -1:
    """Whether `joining` will do: the launch is never put off, and the GPU is current."""
    cdef int device = NONE
    if call.joined != NULL or not handle.launches_at_once or gpu.get_device == NULL:
        return False
    if gpu.get_device(&device) or device != handle.device:
        return False
    if handle.joining is None:
        handle.joining = spare_event(handle)
    return True


cdef object copy_through_gpu(HandleBase handle, Call* call):
    """Point the call at GPU memory in place of its pageable buffers."""
    cdef Operand operand
    cdef View* views[3]
    views[0], views[1], views[2] = call.source, call.target, call.constant
    scratch = zeroed(most_spans(call) * sizeof(Span))
    cdef Span* spans = <Span*>PyBytes_AS_STRING(scratch)
    cdef int index
    buffers, read, written = [], [], []
    for index in range(3):
        if views[index] != NULL and views[index].pageable and views[index].count:
            operand.view, operand.written = views[index][0], index == 1
            start = <size_t>operand.view.ptr
            buffers.append((start, start + operand.view.nbytes))
            for span in range(list_spans(spans, call, &operand) - spans):
                used = written if operand.written else read
                used.append((<size_t>spans[span].start, <size_t>spans[span].end))
    copies = host_copies.HostCopies(handle, <size_t>call.stream, buffers, read, written)
    call.send = <void*><size_t>copies.on_gpu(<size_t>call.send)
    call.recv = <void*><size_t>copies.on_gpu(<size_t>call.recv)
    call.bias = <void*><size_t>copies.on_gpu(<size_t>call.bias)
    return copies


cdef inline int run_plainly(HandleBase handle, Call* call, Call* second) except? -42:
    """What Batch.run() comes to for a call, or a group of two, that needs nothing else."""
    cdef int status = c.ncclInternalError, unordered = 0
    handle.enter()
    cdef void* event = handle.joining.handle if call.record.flags else NULL
    handle.admit(call)
    if second != NULL:
        handle.admit(second)
    try:
        if not agrees(handle, call) or (second != NULL and not agrees(handle, second)):
            status = c.ncclInvalidUsage
        else:
            with nogil:
                if event != NULL:
                    unordered = order_by(event, NULL, call.stream)
                    status = perform(handle.comm, call)
                    unordered = unordered or order_by(event, call.stream, NULL)
                elif second == NULL:
                    status = perform(handle.comm, call)
                else:
                    status = perform_pair(handle.comm, call, second)
    finally:
        handle.own.returned = handle.own.begun
        handle.leave()
        if status == c.ncclInternalError:  # or it was interrupted
            handle.flag(call.record.sequence, call.record.sequence + (second != NULL), FAILED_CALL)
    if handle.pending_error is not None:  # the watchdog may have aborted the call
        return status or c.ncclInvalidUsage
    if unordered and not status:
        gpu_check(unordered, "EventRecord or StreamWaitEvent")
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


def submit_function(
    HandleBase handle not None, str kind, int peer, function, stream, Described sent
):
    """Issue or defer `function(comm, stream)`, for a call that has no compiled form."""
    cdef Call call
    begin(&call, operation_named(kind), peer)
    call.function = <PyObject*>function
    if sent is None:
        if handle.device < 0:
            call.stream = <void*><size_t>stream_handle(handle, stream)
        elif stream is current_stream:
            stream = current_stream_object(handle, framework_in_use(handle))
    else:
        as_move(&call, &sent.view, sent.view.count)
        call.source = &sent.view
    choose_stream(handle, &call, stream)
    dispatch(handle, &call, sent, sent, stream, function)


def perform_blocking_calls(blocking_calls):
    """Make calls that wait for other ranks, each given as (handle, child, kind, function)."""
    cdef Call call
    cdef Batch batch = Batch.__new__(Batch)
    for handle, child, kind, function in blocking_calls:
        begin(&call, INIT if handle is None else operation_named(kind), NONE)
        call.function = <PyObject*>function
        batch.add(handle or child, &call, function, function, None, None, None)
        if child is not None:
            batch.handles[child] = None
    batch.grouped = len(blocking_calls) > 1
    batch.run()
