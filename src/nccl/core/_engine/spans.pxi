# The bytes that a call reads and writes, and the rule that a group's calls keep between them.

from libc.string cimport memcpy


ctypedef struct Operand:
    View view
    Py_ssize_t call  # its place in the batch
    bint written


ctypedef struct Span:
    char* start
    char* end
    Py_ssize_t call


cdef inline bint overlap(View* one, View* other) noexcept:
    return one.ptr < other.ptr + other.nbytes and other.ptr < one.ptr + one.nbytes


cdef inline int most_spans(Call* call) noexcept:
    """How many entries `list_spans` may need for one of this call's buffers."""
    return (<HandleBase>call.handle).nranks + 1 if has_trait(call, UNEVEN) else 2


cdef inline Span* with_span(Span* spans, char* start, char* end, Py_ssize_t call) noexcept:
    if start == end:
        return spans
    spans.start, spans.end, spans.call = start, end, call
    return spans + 1


cdef Span* list_blocks(
    Span* spans, View* view, size_t* counts, int nranks, int skipped, Py_ssize_t call
) noexcept:
    """Append the blocks of an uneven call's buffer, and return the list's new end."""
    cdef size_t size = (<Element>view.element).part_size
    cdef char* start
    cdef int rank
    for rank in range(nranks):
        if rank != skipped:
            start = view.ptr + size * counts[nranks + rank]
            spans = with_span(spans, start, start + size * counts[rank], call)
    return spans


cdef inline Span* list_spans(Span* spans, Call* call, Operand* operand) noexcept:
    """Append what a call uses of one buffer, and return the list's new end."""
    cdef View* view = &operand.view
    cdef Operation* kind = call.record.operation
    cdef int nranks = (<HandleBase>call.handle).nranks
    # In place, a gather leaves this rank's own block as it is.
    cdef int own = (<HandleBase>call.handle).rank if call.in_place and operand.written else NONE
    cdef size_t block
    if kind.traits & PAIRWISE or (kind == ALL_GATHER_V and operand.written):
        return list_blocks(
            spans, view, call.table + 2 * nranks * operand.written, nranks, own,
            operand.call,
        )
    if own != NONE and (kind == ALL_GATHER or kind == GATHER):
        block = view.nbytes // nranks
        spans = with_span(spans, view.ptr, view.ptr + own * block, operand.call)
        return with_span(spans, view.ptr + (own + 1) * block, view.ptr + view.nbytes, operand.call)
    return with_span(spans, view.ptr, view.ptr + view.nbytes, operand.call)


cdef void sort_spans(Span* spans, Py_ssize_t length, Span* spare) noexcept:
    """A merge sort, which unlike qsort passes quickly over what is in order already."""
    cdef Py_ssize_t half = length // 2, left = 0, right = half
    if length < 2:
        return
    sort_spans(spans, half, spare)
    sort_spans(spans + half, length - half, spare)
    if spans[half - 1].start <= spans[half].start:
        return
    memcpy(spare, spans, half * sizeof(Span))
    while left < half:
        if right < length and spans[right].start < spare[left].start:
            spans[left + right - half] = spans[right]
            right += 1
        else:
            spans[left + right - half] = spare[left]
            left += 1


cdef Span* overlapping_neighbour(Span* spans, Py_ssize_t length) noexcept:
    """In a sorted list, the first span that overlaps the one before it, or NULL."""
    cdef Py_ssize_t index
    for index in range(1, length):
        if spans[index].start < spans[index - 1].end:
            return spans + index
    return NULL


cdef inline Span* first_to_end_after(Span* spans, Py_ssize_t length, char* address) noexcept:
    """In a sorted list with no overlaps."""
    cdef Py_ssize_t half
    if not length or address < spans.end:
        return spans
    while length:
        half = length // 2
        if spans[half].end <= address:
            spans, length = spans + half + 1, length - half - 1
        else:
            length = half
    return spans


cdef inline bint repeats_broadcast(Call* one, Call* other) noexcept:
    """As for tied weights in a state dict: both calls write the same bytes to the same place."""
    return (
        one.record.operation == other.record.operation == BROADCAST
        and one.in_place and other.in_place
        and one.handle == other.handle and one.record.peer == other.record.peer
    )


cdef int refuse_races(Call* calls, Operand* operands, Py_ssize_t length) except -1:
    """Refuse a group in which one call writes memory that another reads or writes."""
    cdef Py_ssize_t index, capacity = 0
    cdef Span* writes
    for index in range(length):
        capacity += most_spans(calls + operands[index].call)
    if (writes := <Span*>PyMem_Malloc(2 * capacity * sizeof(Span))) == NULL:
        raise MemoryError
    try:
        return find_race(calls, operands, length, writes, writes + capacity)
    finally:
        PyMem_Free(writes)


cdef int find_race(
    Call* calls, Operand* operands, Py_ssize_t length, Span* writes, Span* spare
) except -1:
    cdef Py_ssize_t index, count = 0
    cdef Span* end = writes
    cdef Span* read
    cdef Span* write
    for index in range(length):
        if operands[index].written:
            end = list_spans(end, calls + operands[index].call, operands + index)
    sort_spans(writes, end - writes, spare)
    for index in range(end - writes):
        write = writes + count - 1
        if not count or write.end <= writes[index].start:
            writes[count] = writes[index]
            count += 1
        elif not (
            write.start == writes[index].start and write.end == writes[index].end
            and repeats_broadcast(calls + write.call, calls + writes[index].call)
        ):
            raise race(calls, write.call, writes[index].call)
    for index in range(length):
        if not operands[index].written:
            read, end = spare, list_spans(spare, calls + operands[index].call, operands + index)
            while read < end:
                write = first_to_end_after(writes, count, read.start)
                while write < writes + count and write.start < read.end:
                    if write.call != read.call:
                        raise race(calls, write.call, read.call)
                    write += 1
                read += 1
    return 0


cdef object race(Call* calls, Py_ssize_t writer, Py_ssize_t other):
    return messages.race_in_group(
        writer + 1, describe(&calls[writer].record, ""),
        other + 1, describe(&calls[other].record, ""),
    )
