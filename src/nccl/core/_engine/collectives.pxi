# What each method does before its call is dispatched. In each function,
# `s` and `r` describe the send and the receive buffer.


cdef inline object receiver(HandleBase handle, recvbuf, View* r, sendbuf, View* s, sent, stream):
    """writable(), which in place is spared a second look at the same array."""
    if recvbuf is not sendbuf:
        return writable(handle, recvbuf, r, "recvbuf", stream)
    r[0] = s[0]
    if r.readonly:
        raise messages.read_only("recvbuf", recvbuf)
    return sent


cdef inline void reads(Call* call, View* view) noexcept:
    call.source, call.send = view, view.ptr
    call.in_place = call.target != NULL and overlap(view, call.target)


cdef inline void writes(Call* call, View* view) noexcept:
    call.target, call.recv = view, view.ptr
    call.in_place = call.source != NULL and overlap(view, call.source)


cdef inline void writes_unless_in_place(Call* call, View* view) noexcept:
    """For the root of a broadcast or a scatter, whose own part is then there already."""
    writes(call, view)
    if call.in_place:
        call.target = NULL


cdef inline int reduce_to(
    HandleBase handle, sendbuf, recvbuf, op, given_root, stream, config
) except -1:
    cdef int root = optional_rank(handle, given_root, "root")
    cdef Call call
    cdef View s, r
    begin(&call, ALL_REDUCE if root == NONE else REDUCE, root)
    received = sent = readable(handle, sendbuf, &s, "sendbuf", stream)
    if root == NONE or root == handle.rank:
        if recvbuf is sendbuf and not s.readonly:  # the commonest call has nothing to compare
            writes(&call, &s)
        else:
            received = receiver(handle, recvbuf, &r, sendbuf, &s, sent, stream)
            elementwise(&s, &r, "recvbuf")
            writes(&call, &r)
    reads(&call, &s)
    as_reduction(handle, &call, &s, s.count, op)
    return submit(handle, &call, sent, received, stream, config)


cdef inline int elementwise(View* s, View* r, str name) except -1:
    same_element(s, r, name, False)
    holds_at_least(r, s.count, name)
    same_layout(s, r, name)
    return apart(s.ptr, s.nbytes, r.ptr, s.nbytes, 0, "same")


cdef int gather_to(HandleBase handle, sendbuf, recvbuf, given_root, stream, config) except -1:
    cdef int root = optional_rank(handle, given_root, "root")
    cdef Call call
    cdef View s, r
    begin(&call, ALL_GATHER if root == NONE else GATHER, root)
    received = sent = readable(handle, sendbuf, &s, "sendbuf", stream)
    if root == NONE or root == handle.rank:
        received = receiver(handle, recvbuf, &r, sendbuf, &s, sent, stream)
        same_element(&s, &r, "recvbuf", True)
        holds_at_least(&r, s.count * handle.nranks, "recvbuf")
        cuts_whole_tiles(&s, &r, s.count)
        joins_first_axis(handle, &r, &s, "recvbuf")
        apart(r.ptr, r.nbytes, s.ptr, s.nbytes, s.nbytes * handle.rank, "gather")
        writes(&call, &r)
    reads(&call, &s)
    as_move(&call, &s, s.count)
    return submit(handle, &call, sent, received, stream, config)


cdef inline object as_send(HandleBase handle, Call* call, View* s, sendbuf, int peer, stream):
    begin(call, SEND, peer)
    sent = readable(handle, sendbuf, s, "sendbuf", stream)
    reads(call, s)
    as_move(call, s, s.count)
    return sent


cdef inline object as_recv(HandleBase handle, Call* call, View* r, recvbuf, int peer, stream):
    begin(call, RECV, peer)
    received = writable(handle, recvbuf, r, "recvbuf", stream)
    writes(call, r)
    as_move(call, r, r.count)
    return received


cdef inline int submit_allreduce_with_bias(
    HandleBase handle, sendbuf, recvbuf, bias, op, stream
) except -1:
    cdef Call call
    cdef View s, r, b
    begin(&call, WITH_BIAS, NONE)
    sent = readable(handle, sendbuf, &s, "sendbuf", stream)
    received = receiver(handle, recvbuf, &r, sendbuf, &s, sent, stream)
    added = readable(handle, bias, &b, "bias", stream)
    elementwise(&s, &r, "recvbuf")
    same_element(&s, &b, "bias", False)
    holds_exactly(&b, s.count, "bias")
    same_layout(&s, &b, "bias")
    apart(r.ptr, s.nbytes, b.ptr, b.nbytes, NOT_IN_PLACE, "bias")
    cdef Element element = <Element>b.element
    messages.check_bias(element.kind, <size_t>b.ptr % element.part_size)
    reads(&call, &s)
    writes(&call, &r)
    call.constant = &b
    # The library refuses a null bias even when there is nothing to add.
    call.bias = b.ptr if b.count else <char*>handle.comm
    as_reduction(handle, &call, &s, s.count, op)
    choose_stream(handle, &call, stream)
    return dispatch(handle, &call, sent, received, stream, added)


cdef inline int submit_broadcast(
    HandleBase handle, sendbuf, recvbuf, root, stream, config
) except -1:
    cdef Call call
    cdef View s, r
    begin(&call, BROADCAST, rank_argument(handle, root, "root"))
    if call.record.peer == handle.rank:
        sent = readable(handle, sendbuf, &s, "sendbuf", stream)
        received = receiver(handle, recvbuf, &r, sendbuf, &s, sent, stream)
        same_element(&s, &r, "recvbuf", True)
        holds_exactly(&r, s.count, "recvbuf")
        same_layout(&s, &r, "recvbuf")
        apart(s.ptr, s.nbytes, r.ptr, r.nbytes, 0, "same")
        reads(&call, &s)
        writes_unless_in_place(&call, &r)
    else:
        sent = received = writable(handle, recvbuf, &r, "recvbuf", stream)
        writes(&call, &r)
        call.in_place = sendbuf is recvbuf
    as_move(&call, &r, r.count)
    return submit(handle, &call, sent, received, stream, config)


cdef inline int submit_reduce_scatter(
    HandleBase handle, sendbuf, recvbuf, op, stream, config
) except -1:
    cdef Call call
    cdef View s, r
    begin(&call, REDUCE_SCATTER, NONE)
    sent = readable(handle, sendbuf, &s, "sendbuf", stream)
    received = receiver(handle, recvbuf, &r, sendbuf, &s, sent, stream)
    same_element(&s, &r, "recvbuf", False)
    cdef size_t count = share(handle, &s), block = s.nbytes // handle.nranks
    holds_at_least(&r, count, "recvbuf")
    cuts_whole_tiles(&s, &r, count)
    joins_first_axis(handle, &s, &r, "sendbuf")
    apart(s.ptr, s.nbytes, r.ptr, block, block * handle.rank, "scatter")
    reads(&call, &s)
    writes(&call, &r)
    as_reduction(handle, &call, &s, count, op)
    return submit(handle, &call, sent, received, stream, config)


cdef inline int submit_scatter(HandleBase handle, sendbuf, recvbuf, root, stream, config) except -1:
    cdef Call call
    cdef View s, r
    begin(&call, SCATTER, rank_argument(handle, root, "root"))
    sent = received = writable(handle, recvbuf, &r, "recvbuf", stream)
    if call.record.peer == handle.rank:
        sent = readable(handle, sendbuf, &s, "sendbuf", stream)
        same_element(&s, &r, "recvbuf", True)
        holds_exactly(&r, share(handle, &s), "recvbuf")
        cuts_whole_tiles(&s, &r, r.count)
        joins_first_axis(handle, &s, &r, "sendbuf")
        apart(s.ptr, s.nbytes, r.ptr, r.nbytes, r.nbytes * handle.rank, "scatter")
        reads(&call, &s)
    writes_unless_in_place(&call, &r)
    as_move(&call, &r, r.count)
    return submit(handle, &call, sent, received, stream, config)


cdef inline int submit_alltoall(HandleBase handle, sendbuf, recvbuf, stream, config) except -1:
    cdef Call call
    cdef View s, r
    begin(&call, ALL_TO_ALL, NONE)
    sent = readable(handle, sendbuf, &s, "sendbuf", stream)
    received = receiver(handle, recvbuf, &r, sendbuf, &s, sent, stream)
    same_element(&s, &r, "recvbuf", True)
    as_move(&call, &s, share(handle, &s))
    holds_at_least(&r, s.count, "recvbuf")
    cuts_whole_tiles(&s, &r, call.record.count)
    swaps_first_axis(handle, &s, &r)
    apart(s.ptr, s.nbytes, r.ptr, s.nbytes, NOT_IN_PLACE, "never")
    reads(&call, &s)
    writes(&call, &r)
    return submit(handle, &call, sent, received, stream, config)


cdef inline int submit_send(HandleBase handle, sendbuf, peer, stream) except -1:
    cdef Call call
    cdef View s
    sent = as_send(handle, &call, &s, sendbuf, rank_argument(handle, peer, "peer"), stream)
    return submit(handle, &call, sent, sent, stream, None)


cdef inline int submit_recv(HandleBase handle, recvbuf, peer, stream) except -1:
    cdef Call call
    cdef View r
    received = as_recv(handle, &call, &r, recvbuf, rank_argument(handle, peer, "peer"), stream)
    return submit(handle, &call, received, received, stream, None)


cdef inline int submit_sendrecv(
    HandleBase handle, sendbuf, dest, recvbuf, source, stream
) except -1:
    cdef Call send, recv
    cdef View s, r
    cdef int to = optional_rank(handle, dest, "dest")
    cdef int sender = optional_rank(handle, source, "source")
    if to != NONE and sender != NONE:
        sent = as_send(handle, &send, &s, sendbuf, to, stream)
        received = as_recv(handle, &recv, &r, recvbuf, sender, stream)
        apart(s.ptr, s.nbytes, r.ptr, r.nbytes, NOT_IN_PLACE, "never")
        choose_stream(handle, &send, stream)
        choose_stream(handle, &recv, stream)
        dispatch_pair(handle, &send, &recv, sent, received, stream)
    elif to != NONE:
        submit_send(handle, sendbuf, to, stream)
    elif sender != NONE:
        submit_recv(handle, recvbuf, sender, stream)
    return 0
