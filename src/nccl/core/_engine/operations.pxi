# The table of operations: all that the engine knows about each kind of call.

from cpython.mem cimport PyMem_Malloc
from cpython.ref cimport Py_INCREF

cdef enum:
    COLLECTIVE = 1  # every rank makes it, in one order; so it is counted, and has a root or none
    COMPARED = 2  # NCCL4PY_CHECK, too, compares it between the ranks
    UNEVEN = 4  # it has a table of counts in place of one count
    BLOCKING = 8  # it waits for other ranks on the host, and is on no stream
    PAIRWISE = 16  # only the two ranks of a pair know its count
    PLAIN_COLLECTIVE = COLLECTIVE | COMPARED
    EXCHANGE = PLAIN_COLLECTIVE | UNEVEN | PAIRWISE

# It returns the library's status, or -42 if it has raised, as all the stubs in cynccl do.
ctypedef int (*Perform)(void* comm, Call* call) except? -42 nogil


ctypedef struct Operation:
    PyObject* name  # the method's, as in histories and errors
    const char* symbol  # the library's function, for errors
    Perform perform  # NULL if each call brings a Python function
    int traits
    uint8_t number  # its row, by which other processes know it
    uint64_t bit  # its own, for sets of operations
    bint found  # the library has been seen to have the function


cdef dict operations = {}
cdef Operation* rows[64]


cdef Operation* define(str name, const char* symbol, Perform perform, int traits) except NULL:
    cdef Operation* operation = <Operation*>PyMem_Malloc(sizeof(Operation))
    if operation == NULL:
        raise MemoryError
    Py_INCREF(name)
    operation.name, operation.symbol, operation.perform = <PyObject*>name, symbol, perform
    operation.traits, operation.number = traits, len(operations)
    operation.bit, rows[operation.number] = <uint64_t>1 << operation.number, operation
    operation.found = perform == NULL or traits & UNEVEN  # these can do without it
    operations[name] = <size_t>operation
    return operation


cdef Operation* operation_named(str name) except NULL:
    if name not in operations:
        raise ValueError(f"{name!r} is not in the table of operations")
    return <Operation*><size_t>operations[name]


cdef Operation* operation_numbered(int number) except NULL:
    if number >= len(operations):
        raise ValueError(f"the table of operations has no row {number}")
    return rows[number]


cdef uint64_t operation_set(names) except? 0:
    cdef uint64_t bits = 0
    for name in names:
        bits |= operation_named(name).bit
    return bits


cdef inline bint has_trait(Call* call, int trait) noexcept:
    return call.record.operation.traits & trait


cdef Operation* ALL_REDUCE = define("allreduce", "ncclAllReduce", all_reduce, PLAIN_COLLECTIVE)
cdef Operation* REDUCE = define("reduce", "ncclReduce", reduce, PLAIN_COLLECTIVE)
cdef Operation* BROADCAST = define("broadcast", "ncclBroadcast", broadcast, PLAIN_COLLECTIVE)
cdef Operation* ALL_GATHER = define("allgather", "ncclAllGather", all_gather, PLAIN_COLLECTIVE)
cdef Operation* REDUCE_SCATTER = define(
    "reduce_scatter", "ncclReduceScatter", reduce_scatter, PLAIN_COLLECTIVE
)
cdef Operation* ALL_TO_ALL = define("alltoall", "ncclAlltoAll", all_to_all, PLAIN_COLLECTIVE)
cdef Operation* GATHER = define("gather", "ncclGather", gather, PLAIN_COLLECTIVE)
cdef Operation* SCATTER = define("scatter", "ncclScatter", scatter, PLAIN_COLLECTIVE)
cdef Operation* WITH_BIAS = define(
    "allreduce_with_bias", "ncclAllReduceWithBias", all_reduce_with_bias, PLAIN_COLLECTIVE
)
cdef Operation* ALL_TO_ALL_V = define("alltoallv", "ncclAlltoAllv", perform_uneven, EXCHANGE)
cdef Operation* GATHER_V = define("gatherv", "ncclSend", perform_uneven, EXCHANGE)
cdef Operation* SCATTER_V = define("scatterv", "ncclSend", perform_uneven, EXCHANGE)
cdef Operation* ALL_GATHER_V = define(
    "allgatherv", "ncclBroadcast", perform_uneven, PLAIN_COLLECTIVE | UNEVEN
)
cdef Operation* REDUCE_SCATTER_V = define(
    "reduce_scatterv", "ncclReduce", perform_uneven, PLAIN_COLLECTIVE | UNEVEN
)
cdef Operation* SEND = define("send", "ncclSend", send_to_peer, 0)
cdef Operation* RECV = define("recv", "ncclRecv", recv_from_peer, 0)
define("signal", "ncclSignal", NULL, 0)
define("wait_signal", "ncclWaitSignal", NULL, 0)
define("put_signal", "ncclPutSignal", NULL, 0)
cdef Operation* INIT = define("init", "ncclCommInitRankConfig", NULL, BLOCKING)
define("split", "ncclCommSplit", NULL, BLOCKING | COLLECTIVE)
define("shrink", "ncclCommShrink", NULL, BLOCKING)
define("grow", "ncclCommGrow", NULL, BLOCKING | COLLECTIVE)
define("finalize", "ncclCommFinalize", NULL, BLOCKING)
define("suspend", "ncclCommSuspend", NULL, BLOCKING | COLLECTIVE)
define("resume", "ncclCommResume", NULL, BLOCKING | COLLECTIVE)
define("register_window", "ncclCommWindowRegister", NULL, BLOCKING | COLLECTIVE)
define("create_dev_comm", "ncclDevCommCreate", NULL, BLOCKING | COLLECTIVE)
# Methods that are made of the calls above, which are recorded under their names.
define("barrier", "", NULL, 0)
define("allreduce_scalar", "", NULL, 0)
define("broadcast_object", "", NULL, 0)
define("allgather_object", "", NULL, 0)
define("gather_object", "", NULL, 0)
define("scatter_object", "", NULL, 0)
define("send_object", "", NULL, 0)
define("recv_object", "", NULL, 0)


cdef int all_reduce(void* comm, Call* a) except? -42 nogil:
    if a.config != NULL:
        return c.ncclAllReduceConfig(
            a.send, a.recv, a.count, a.datatype, op_of(a), comm, a.stream, a.config
        )
    return c.ncclAllReduce(a.send, a.recv, a.count, a.datatype, op_of(a), comm, a.stream)


cdef int reduce(void* comm, Call* a) except? -42 nogil:
    if a.config != NULL:
        return c.ncclReduceConfig(
            a.send, a.recv, a.count, a.datatype, op_of(a), a.record.peer, comm, a.stream, a.config
        )
    return c.ncclReduce(
        a.send, a.recv, a.count, a.datatype, op_of(a), a.record.peer, comm, a.stream
    )


cdef int broadcast(void* comm, Call* a) except? -42 nogil:
    if a.config != NULL:
        return c.ncclBroadcastConfig(
            a.send, a.recv, a.count, a.datatype, a.record.peer, comm, a.stream, a.config
        )
    return c.ncclBroadcast(a.send, a.recv, a.count, a.datatype, a.record.peer, comm, a.stream)


cdef int all_gather(void* comm, Call* a) except? -42 nogil:
    if a.config != NULL:
        return c.ncclAllGatherConfig(
            a.send, a.recv, a.count, a.datatype, comm, a.stream, a.config
        )
    return c.ncclAllGather(a.send, a.recv, a.count, a.datatype, comm, a.stream)


cdef int reduce_scatter(void* comm, Call* a) except? -42 nogil:
    if a.config != NULL:
        return c.ncclReduceScatterConfig(
            a.send, a.recv, a.count, a.datatype, op_of(a), comm, a.stream, a.config
        )
    return c.ncclReduceScatter(a.send, a.recv, a.count, a.datatype, op_of(a), comm, a.stream)


cdef int all_to_all(void* comm, Call* a) except? -42 nogil:
    if a.config != NULL:
        return c.ncclAlltoAllConfig(
            a.send, a.recv, a.count, a.datatype, comm, a.stream, a.config
        )
    return c.ncclAlltoAll(a.send, a.recv, a.count, a.datatype, comm, a.stream)


cdef int gather(void* comm, Call* a) except? -42 nogil:
    if a.config != NULL:
        return c.ncclGatherConfig(
            a.send, a.recv, a.count, a.datatype, a.record.peer, comm, a.stream, a.config
        )
    return c.ncclGather(a.send, a.recv, a.count, a.datatype, a.record.peer, comm, a.stream)


cdef int scatter(void* comm, Call* a) except? -42 nogil:
    if a.config != NULL:
        return c.ncclScatterConfig(
            a.send, a.recv, a.count, a.datatype, a.record.peer, comm, a.stream, a.config
        )
    return c.ncclScatter(a.send, a.recv, a.count, a.datatype, a.record.peer, comm, a.stream)


cdef int all_reduce_with_bias(void* comm, Call* a) except? -42 nogil:
    return c.ncclAllReduceWithBias(
        a.send, a.recv, a.count, a.datatype, op_of(a), comm, a.stream, a.bias
    )


cdef int send_to_peer(void* comm, Call* a) except? -42 nogil:
    return c.ncclSend(a.send, a.count, a.datatype, a.record.peer, comm, a.stream)


cdef int recv_from_peer(void* comm, Call* a) except? -42 nogil:
    return c.ncclRecv(a.recv, a.count, a.datatype, a.record.peer, comm, a.stream)


cdef inline c.ncclRedOp_t op_of(Call* call) noexcept nogil:
    return <c.ncclRedOp_t>call.record.op
