# The collectives in which each rank has its own count.
#
# Their table has four rows, with an entry for each rank, in the library's elements: the counts to
# send, where those start, and the same two to receive.

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.string cimport memset

from collections.abc import Sequence


cdef bytes zeroed(size_t size):
    cdef bytes block = PyBytes_FromStringAndSize(NULL, size)
    memset(PyBytes_AS_STRING(block), 0, size)
    return block


cdef int read_row(size_t* row, values, int nranks, str name) except -1:
    cdef long long number
    cdef int rank, overflow
    if type(values) is not list:
        values = values.tolist() if hasattr(values, "tolist") else values
        values = list(values) if isinstance(values, Sequence) else []
    if len(<list>values) != nranks:
        raise messages.not_for_each_rank(name, nranks)
    for rank in range(nranks):
        value = (<list>values)[rank]
        number = PyLong_AsLongLongAndOverflow(value, &overflow) if type(value) is int else -1
        row[rank] = number if 0 <= number <= 1LL << 62 else messages.count_or_raise(name, value)
    return 0


cdef Py_ssize_t read_blocks(
    size_t* row, int nranks, View* view, counts, displs, tuple names
) except -1:
    """Fill in two rows, and return the sum of the counts. `names` are the three arguments'."""
    cdef size_t* starts = row + nranks
    cdef size_t total = 0, parts = (<Element>view.element).parts
    cdef int rank
    read_row(row, counts, nranks, names[1])
    if displs is not None:
        read_row(starts, displs, nranks, names[2])
    for rank in range(nranks):
        if displs is None:
            starts[rank] = total
        if not row[rank]:  # an empty block may be given any place
            starts[rank] = 0
        if starts[rank] + row[rank] > view.count:
            needed = starts[rank] + row[rank]
            if displs is None:
                needed = total + sum([row[later] for later in range(rank, nranks)])
            raise messages.too_small(names[0], view.count, needed)
        total += row[rank]
        row[rank] *= parts
        starts[rank] *= parts
    return total


cdef bint meets_any(Span* writes, Py_ssize_t count, Span* read, Span* end) noexcept:
    """Whether a span from `read` to `end` overlaps one of the sorted `writes`."""
    cdef Span* write
    while read < end:
        write = first_to_end_after(writes, count, read.start)
        if write < writes + count and write.start < read.end:
            return True
        read += 1
    return False


cdef int uneven(
    HandleBase handle, Operation* kind, sendbuf, recvbuf, sendcounts, recvcounts, sdispls, rdispls,
    op, stream,
) except -1:
    cdef Call call
    cdef View s, r
    cdef int n = handle.nranks, rank = handle.rank
    cdef size_t total = 0, received_total, own
    cdef Py_ssize_t blocks
    begin(&call, kind, NONE)
    sent = readable(handle, sendbuf, &s, "sendbuf", stream)
    received = writable(handle, recvbuf, &r, "recvbuf", stream)
    same_element(&s, &r, "recvbuf", kind != REDUCE_SCATTER_V)
    cdef size_t parts = (<Element>s.element).parts, size = (<Element>s.element).part_size
    block = zeroed(n * (4 * sizeof(size_t) + 2 * sizeof(Span)))
    cdef size_t* out = <size_t*>PyBytes_AS_STRING(block)
    cdef size_t* into = out + 2 * n
    cdef Span* spans = <Span*>(out + 4 * n)
    cdef Span* spare = spans + n
    call.table = out
    reads(&call, &s)
    writes(&call, &r)

    if kind == REDUCE_SCATTER_V:
        total = read_blocks(out, n, &s, sendcounts, None, ("sendbuf", "counts"))
        holds_exactly(&s, total, "sendbuf")
        holds_at_least(&r, out[rank] // parts, "recvbuf")
        joins_first_axis(handle, &s, &r, "sendbuf")
        apart(s.ptr, s.nbytes, r.ptr, r.nbytes, size * out[n + rank], "scatter")
        as_reduction(handle, &call, &s, 0, op)
    else:
        if kind == ALL_TO_ALL_V:
            total = read_blocks(out, n, &s, sendcounts, sdispls, ALLTOALLV_SENT)
        names = ALLTOALLV_RECEIVED if kind == ALL_TO_ALL_V else ("recvbuf", "counts", "displs")
        received_total = read_blocks(into, n, &r, recvcounts, rdispls, names)
        blocks = list_blocks(spans, &r, into, n, NONE, 0) - spans
        sort_spans(spans, blocks, spare)
        if overlapping_neighbour(spans, blocks) != NULL:
            raise messages.blocks_overlap(names[2])
        own = into[rank] // parts
        if kind == ALL_GATHER_V:
            holds_exactly(&s, own, "sendbuf")
            joins_first_axis(handle, &r, &s, "recvbuf")
            call.in_place = s.ptr == r.ptr + size * into[n + rank]
            end = with_span(spare, s.ptr, s.ptr + s.nbytes, 0)
            if not call.in_place and meets_any(spans, blocks, spare, end):
                raise messages.overlap("gather")
        else:
            call.in_place = False
            if overlap(&s, &r):
                if meets_any(spans, blocks, spare, list_blocks(spare, &s, out, n, NONE, 0)):
                    raise messages.overlap("never")
            if out[rank] != into[rank]:
                raise messages.own_counts_differ(out[rank] // parts, own)
            proven = 0 < total == s.count or 0 < received_total == r.count
            if not proven or sdispls is not None or rdispls is not None:
                counts_are_elements(&s, out, n, ALLTOALLV_SENT, proven)
                counts_are_elements(&r, into, n, ALLTOALLV_RECEIVED, proven)
        as_move(&call, &s, 0)
    blocks_are_whole_tiles(&s, &r, out, n)
    # Only a buffer that has every rank's block shows the same layout on all.
    call.layout = 0 if kind == ALL_TO_ALL_V else r.layout if kind == ALL_GATHER_V else s.layout
    call.own_layout = s.layout | r.layout
    choose_stream(handle, &call, stream)
    return dispatch(handle, &call, sent, received, stream, block)


cdef int rooted_uneven(
    HandleBase handle, Operation* kind, sendbuf, recvbuf, counts, displs, root, stream
) except -1:
    """In a gather, the root's `whole` is made of each rank's `part`. A scatter is the reverse."""
    cdef Call call
    cdef View part, whole
    cdef bint gathers = kind == GATHER_V
    cdef int n = handle.nranks, rank = handle.rank
    cdef size_t parts, own
    begin(&call, kind, rank_argument(handle, root, "root"))
    block = zeroed(n * (4 * sizeof(size_t) + 2 * sizeof(Span)))
    call.table = <size_t*>PyBytes_AS_STRING(block)
    cdef size_t* of_part = call.table + 2 * n * (not gathers)
    cdef size_t* of_whole = call.table + 2 * n * gathers
    cdef Span* spans = <Span*>(call.table + 4 * n)
    if gathers:
        sent = received = readable(handle, sendbuf, &part, "sendbuf", stream)
        reads(&call, &part)
    else:
        sent = received = writable(handle, recvbuf, &part, "recvbuf", stream)
        writes(&call, &part)
    parts, name = (<Element>part.element).parts, "recvbuf" if gathers else "sendbuf"
    of_part[call.record.peer], call.own_layout = part.count * parts, part.layout
    if call.record.peer == rank:
        if gathers:
            received = writable(handle, recvbuf, &whole, name, stream)
            same_element(&part, &whole, "recvbuf", True)
            writes(&call, &whole)
        else:
            sent = readable(handle, sendbuf, &whole, name, stream)
            same_element(&whole, &part, "recvbuf", True)
            reads(&call, &whole)
        read_blocks(of_whole, n, &whole, counts, displs, (name, "counts", "displs"))
        holds_exactly(&part, of_whole[rank] // parts, "sendbuf" if gathers else "recvbuf")
        joins_first_axis(handle, &whole, &part, name)
        blocks_are_whole_tiles(call.source, call.target, call.table, n)
        own = (<Element>part.element).part_size * of_whole[n + rank]
        call.in_place = part.ptr == whole.ptr + own
        call.own_layout |= whole.layout
        if not call.in_place:
            form = "gather" if gathers else "scatter"
            apart(whole.ptr, whole.nbytes, part.ptr, part.nbytes, own, form)
        elif not gathers:
            call.target = NULL
        if gathers:
            blocks = list_blocks(spans, &whole, of_whole, n, NONE, 0) - spans
            sort_spans(spans, blocks, spans + n)
            if overlapping_neighbour(spans, blocks) != NULL:
                raise messages.blocks_overlap("displs")
    as_move(&call, &part, 0)
    call.layout = 0
    choose_stream(handle, &call, stream)
    return dispatch(handle, &call, sent, received, stream, block)


cdef tuple ALLTOALLV_SENT = ("sendbuf", "sendcounts", "sdispls")
cdef tuple ALLTOALLV_RECEIVED = ("recvbuf", "recvcounts", "rdispls")


cdef int perform_uneven(void* comm, Call* a) except? -42 nogil:
    cdef size_t* table = a.table
    cdef int n = (<HandleBase>a.handle).nranks, status, ended
    if a.record.operation == ALL_TO_ALL_V and (<HandleBase>a.handle).lists_counts:
        return c.ncclAlltoAllv(
            a.send, table, table + n, a.recv, table + 2 * n, table + 3 * n, a.datatype, comm,
            a.stream,
        )
    if (status := c.ncclGroupStart()) != c.ncclSuccess:
        return status
    try:
        status = perform_for_each_rank(comm, a, table, n)
    finally:
        ended = c.ncclGroupEnd()
    return status or ended


cdef int perform_for_each_rank(void* comm, Call* a, size_t* table, int n) except? -42 nogil:
    cdef size_t size = (<Element>a.record.element).part_size, sent, received
    cdef int peer, status
    cdef bint own
    cdef char* send
    cdef char* recv
    for peer in range(n):
        own = peer == (<HandleBase>a.handle).rank
        sent, send = table[peer], <char*>a.send + size * table[n + peer]
        received, recv = table[2 * n + peer], <char*>a.recv + size * table[3 * n + peer]
        if a.record.operation == REDUCE_SCATTER_V:
            status = c.ncclReduce(
                send, recv if own else NULL, sent, a.datatype, op_of(a), peer, comm, a.stream
            )
        elif a.record.operation == ALL_GATHER_V or n == 1:
            status = c.ncclBroadcast(
                send if own else recv, recv, received, a.datatype, peer, comm, a.stream
            )
        elif a.record.peer != NONE:
            status = perform_with_root(comm, a, peer, send, sent, recv, received)
        else:
            status = c.ncclSend(send, sent, a.datatype, peer, comm, a.stream)
            status = status or c.ncclRecv(recv, received, a.datatype, peer, comm, a.stream)
        if status != c.ncclSuccess:
            return status
    return c.ncclSuccess


cdef int perform_with_root(
    void* comm, Call* a, int peer, char* send, size_t sent, char* recv, size_t received
) except? -42 nogil:
    cdef int rank = (<HandleBase>a.handle).rank, root = a.record.peer, status = c.ncclSuccess
    cdef bint gathers = a.record.operation == GATHER_V
    if peer == rank and a.in_place:
        return status
    if root == (peer if gathers else rank):
        status = c.ncclSend(send, sent, a.datatype, peer, comm, a.stream)
    if root == (rank if gathers else peer):
        status = status or c.ncclRecv(recv, received, a.datatype, peer, comm, a.stream)
    return status
