# The one description of a call, from its method to the library and the history.

cdef enum:
    # What a call needs besides the library's function. Most need none of it.
    JOINS_NULL = 1  # it runs on a framework's stream in place of the null stream; both wait for it
    KEEPS_BUFFERS = 2  # no allocator knows of its stream, so its arrays are kept until it has run
    NEW_STREAM = 4  # it must be ordered after the communicator's last call, on another stream
    BORROWED_STREAM = 8  # its stream may be destroyed as soon as the call returns
    TIMED = 16  # the communicator has a timeout, for which this call is to be followed
    ON_THE_GPU = JOINS_NULL | KEEPS_BUFFERS | NEW_STREAM | BORROWED_STREAM | TIMED
    OBSERVED = 32  # by the check between ranks, the profiler, or a workaround
    REROUTED = 64  # the library may get it wrong, so the workarounds are asked
    HOST_COPIES = 128  # a buffer is in pageable memory
    REPRODUCIBLE = 1024
    ONE_EXCHANGE = 2048  # it is reproducible, and the library gets nothing more after its launch
    IN_RANK_ORDER = REPRODUCIBLE | ONE_EXCHANGE
    # What became of it.
    CAPTURED = 256
    FAILED_CALL = 512

    NONE = -1  # as a call's op or peer


ctypedef struct Record:  # what the history keeps
    Operation* operation
    uint64_t sequence
    uint64_t collective
    size_t count  # in the array's own elements
    PyObject* element  # borrowed, as is the next: they live for ever
    PyObject* where
    Operation* method  # that this is one step of, such as barrier, or NULL
    int op
    int peer  # or the root
    uint16_t flags


ctypedef struct Call:
    Record record
    void* send
    void* recv
    void* bias
    size_t count  # in the library's elements
    size_t* table  # of an uneven call's counts
    c.ncclDataType_t datatype
    c.ncclCollConfig_t* config
    uint64_t layout
    uint64_t own_layout  # of a pairwise call, in which a rank with nothing to exchange shows none
    bint in_place
    void* stream
    void* joined  # a second framework's current stream, where the two differ
    PyObject* stream_owner  # the object that keeps `stream` in existence, if there is one
    PyObject* function  # if set, it makes the call, in Python
    PyObject* scalar  # what a pre-multiplied sum reads when it runs
    PyObject* handle
    # The arrays that it reads, writes and adds as a bias. These point into the method's frame.
    View* source
    View* target
    View* constant


cdef inline void begin(Call* call, Operation* operation, int peer) noexcept:
    call.record.operation = operation
    call.record.peer = peer
    call.record.op = NONE
    call.record.flags = call.record.sequence = call.record.collective = 0
    call.record.element = call.record.where = NULL
    call.record.method = NULL
    call.layout = call.own_layout = 0
    call.function = call.scalar = NULL
    call.send = call.recv = call.bias = call.stream = call.joined = NULL
    call.source = call.target = call.constant = NULL
    call.table, call.config, call.stream_owner, call.in_place = NULL, NULL, NULL, False


cdef inline int perform(void* comm, Call* call) except? -42 nogil:
    return call.record.operation.perform(comm, call)


cdef inline str name_of(Call* call):
    return <str>call.record.operation.name


cdef object describe(Record* record, str progress):
    return describe_as(record, dtype_of(record), progress)


cdef inline object dtype_of(Record* record):
    return None if record.element == NULL else (<Element>record.element).name


cdef object describe_as(Record* record, dtype, str progress):
    """A call as the program made it. The sizes of a method's steps would mean nothing there."""
    call = describe_operation(record, dtype, progress)
    if record.method == NULL:
        return call
    return call._replace(kind=<str>record.method.name, count=None, dtype=None, op=None)


cdef object describe_operation(Record* record, dtype, str progress):
    cdef bint collective = record.operation.traits & COLLECTIVE
    cdef bint sized = dtype is not None and not record.operation.traits & UNEVEN
    peer = None if record.peer == NONE else record.peer
    return records.CallRecord(
        record.sequence,
        record.collective or None if collective else None,
        <str>record.operation.name,
        record.count if sized else None,
        dtype,
        None if record.op == NONE else records.op_name(record.op),
        peer if collective else None,
        None if collective else peer,
        progress,
        None if record.where == NULL else <object>record.where,
    )


cdef str manner_of(Record* record, uint64_t layout):
    """Words for what the ranks must agree on, beyond what `describe` gives."""
    words = f", not in C order (layout {layout:x})" if layout else ""
    if record.flags & REPRODUCIBLE:
        words += ", reproducible" + " and grouped" * bool(record.flags & ONE_EXCHANGE)
    return words


@cython.final
cdef class Request:
    """A call as Python code sees it on its way to the library."""

    cdef readonly HandleBase handle
    cdef readonly object record
    cdef readonly Element element
    cdef readonly size_t send, recv, bias, stream, count
    cdef readonly int datatype, op
    cdef readonly str manner
    cdef readonly bint grouped
    cdef readonly list send_counts, recv_counts  # of an uneven call; otherwise empty


cdef class TwoPartCall:
    """A workaround's function that has more to do once the library has launched the call."""

    cdef public bint by_sends  # it exchanges data with every rank, by sends and receives

    def __call__(self, comm, stream):
        raise NotImplementedError

    def after_launch(self):
        raise NotImplementedError


cdef Request request_for(HandleBase handle, Call* call):
    cdef Request request = Request.__new__(Request)
    cdef int rank, nranks = 0 if call.table == NULL else handle.nranks
    request.handle = handle
    request.record = describe_operation(&call.record, dtype_of(&call.record), "in library")
    request.send, request.recv = <size_t>call.send, <size_t>call.recv
    request.bias, request.stream = <size_t>call.bias, <size_t>call.stream
    request.op, request.grouped = call.record.op, native.thread_state().depth > 0
    if call.record.element != NULL:
        request.element = <Element>call.record.element
        request.count, request.datatype = call.count, call.datatype
    request.manner = manner_of(&call.record, call.layout)
    request.send_counts = [call.table[rank] for rank in range(nranks)]
    request.recv_counts = [call.table[2 * nranks + rank] for rank in range(nranks)]
    return request
