# Handing checked calls to the library: at once or, in a group, at its end.
#
# A group's calls wait here and not in the library, which cannot take one back. Half a group, left
# by an exception, would otherwise be launched and wait for ever for its other half.

from cpython.mem cimport PyMem_Free, PyMem_Realloc
from cpython.ref cimport Py_INCREF

cdef enum Kind:
    ALL_REDUCE
    REDUCE
    BROADCAST
    ALL_GATHER
    REDUCE_SCATTER
    ALL_TO_ALL
    GATHER
    SCATTER
    SEND
    RECV
    WITH_BIAS
    PYTHON

cdef tuple SYMBOLS = (
    "ncclAllReduce", "ncclReduce", "ncclBroadcast", "ncclAllGather", "ncclReduceScatter",
    "ncclAlltoAll", "ncclGather", "ncclScatter", "ncclSend", "ncclRecv", "ncclAllReduceWithBias",
)


ctypedef struct Call:
    Kind kind
    void* send
    void* recv
    size_t count
    c.ncclDataType_t datatype
    c.ncclRedOp_t op
    int peer
    void* stream
    void* extra  # the per-call config, the bias, or the Python function
    PyObject* link


cdef inline int perform(void* comm, Call* a) except? -42 nogil:
    if a.kind == WITH_BIAS:
        return c.ncclAllReduceWithBias(
            a.send, a.recv, a.count, a.datatype, a.op, comm, a.stream, a.extra
        )
    if a.extra != NULL:
        return perform_with_config(comm, a, <c.ncclCollConfig_t*>a.extra)
    if a.kind == ALL_REDUCE:
        return c.ncclAllReduce(a.send, a.recv, a.count, a.datatype, a.op, comm, a.stream)
    if a.kind == SEND:
        return c.ncclSend(a.send, a.count, a.datatype, a.peer, comm, a.stream)
    if a.kind == RECV:
        return c.ncclRecv(a.recv, a.count, a.datatype, a.peer, comm, a.stream)
    if a.kind == REDUCE:
        return c.ncclReduce(a.send, a.recv, a.count, a.datatype, a.op, a.peer, comm, a.stream)
    if a.kind == BROADCAST:
        return c.ncclBroadcast(a.send, a.recv, a.count, a.datatype, a.peer, comm, a.stream)
    if a.kind == ALL_GATHER:
        return c.ncclAllGather(a.send, a.recv, a.count, a.datatype, comm, a.stream)
    if a.kind == REDUCE_SCATTER:
        return c.ncclReduceScatter(a.send, a.recv, a.count, a.datatype, a.op, comm, a.stream)
    if a.kind == ALL_TO_ALL:
        return c.ncclAlltoAll(a.send, a.recv, a.count, a.datatype, comm, a.stream)
    if a.kind == GATHER:
        return c.ncclGather(a.send, a.recv, a.count, a.datatype, a.peer, comm, a.stream)
    return c.ncclScatter(a.send, a.recv, a.count, a.datatype, a.peer, comm, a.stream)


cdef int perform_with_config(void* comm, Call* a, c.ncclCollConfig_t* config) except? -42 nogil:
    cdef c.ncclDataType_t t = a.datatype
    if a.kind == ALL_REDUCE:
        return c.ncclAllReduceConfig(a.send, a.recv, a.count, t, a.op, comm, a.stream, config)
    if a.kind == REDUCE:
        return c.ncclReduceConfig(a.send, a.recv, a.count, t, a.op, a.peer, comm, a.stream, config)
    if a.kind == BROADCAST:
        return c.ncclBroadcastConfig(a.send, a.recv, a.count, t, a.peer, comm, a.stream, config)
    if a.kind == ALL_GATHER:
        return c.ncclAllGatherConfig(a.send, a.recv, a.count, t, comm, a.stream, config)
    if a.kind == REDUCE_SCATTER:
        return c.ncclReduceScatterConfig(a.send, a.recv, a.count, t, a.op, comm, a.stream, config)
    if a.kind == ALL_TO_ALL:
        return c.ncclAlltoAllConfig(a.send, a.recv, a.count, t, comm, a.stream, config)
    if a.kind == GATHER:
        return c.ncclGatherConfig(a.send, a.recv, a.count, t, a.peer, comm, a.stream, config)
    return c.ncclScatterConfig(a.send, a.recv, a.count, t, a.peer, comm, a.stream, config)


cdef int check_call(int status, Call* call) except -1:
    symbol = SYMBOLS[<int>call.kind].encode()
    return native.check(status, symbol)


cdef int submit(
    LinkBase link, Call* call, View* send, View* recv, sent, received, stream, config
) except -1:
    """Issue or defer a call. `sent` and `received` are what keeps its buffers alive."""
    cdef int status
    call.stream = stream_for(link, stream, send, recv)
    if config is not None:
        config = collective_struct(config, SYMBOLS[<int>call.kind])
        call.extra = native.address_of(config)
    cdef native.ThreadState* state
    if atomic_read(&native.open_groups):
        state = native.thread_state()
        if state.depth:
            return batch_of(state).add(state, link, call, sent, received, stream, config)
    link.hold()
    try:
        with nogil:
            status = perform(link.comm, call)
    finally:
        link.release()
    if status != c.ncclSuccess:
        unsuccessful(link, call, status, (sent, received, stream, config))
    return 0


cdef int unsuccessful(LinkBase link, Call* call, int status, needed) except -1:
    try:
        if status != c.ncclInProgress and link.aborting:
            raise link.aborted_error(status)
        return check_call(status, call)
    finally:
        link.note(status, needed)


@cython.final
cdef class Batch:
    """What one thread has asked for since its outermost group opened."""

    cdef Call* calls
    cdef Py_ssize_t length, capacity, issued
    cdef list needed  # every object that the calls point into
    cdef list held  # the links that the library has been shown
    cdef Py_ssize_t parked  # how many of those count as held by an open group
    cdef list steps  # calls that create or close things, which run after the others
    cdef list releases  # of resources that were closed meanwhile, which the calls may use
    cdef object error

    def __cinit__(self):
        self.needed, self.held, self.steps, self.releases = [], [], [], []

    def __dealloc__(self):
        PyMem_Free(self.calls)

    cdef int add(
        self, native.ThreadState* state, LinkBase link, Call* call, sent, received, stream, other
    ) except -1:
        cdef Call* grown
        if self.length == self.capacity:
            grown = <Call*>PyMem_Realloc(self.calls, (2 * self.capacity + 4) * sizeof(Call))
            if grown == NULL:
                raise MemoryError
            self.calls, self.capacity = grown, 2 * self.capacity + 4
        call.link = <PyObject*>link
        if self.length == 0 or self.calls[self.length - 1].link != call.link:
            self.needed.append(link)
        self.needed.append(sent)
        if received is not sent:
            self.needed.append(received)
        if stream is not None:
            self.needed.append(stream)
        if other is not None:
            self.needed.append(other)
        self.calls[self.length] = call[0]
        self.length += 1
        state.queued = True
        return 0

    def issue(self, bint ending=False):
        """Pass on the calls so far. A failure waits for finish(), so that the group ends."""
        cdef Py_ssize_t index, first = self.issued
        self.issued = self.length
        try:
            if self.error is None:
                self.hold_links(first)
                self.perform_from(first)
        except BaseException as error:
            self.error = error
        if ending:
            for index in range(self.parked):
                atomic_add(&(<LinkBase>self.held[index]).group_holds, -1)
            self.parked = 0

    cdef int hold_links(self, Py_ssize_t first) except -1:
        cdef PyObject* previous = NULL
        cdef LinkBase link
        cdef Py_ssize_t index
        for index in range(first, self.length):
            if self.calls[index].link != previous:
                previous = self.calls[index].link
                link = <LinkBase>previous
                if link not in self.held:
                    link.hold()
                    atomic_add(&link.group_holds, 1)
                    self.held.append(link)
                    self.parked += 1
        return 0

    cdef int perform_from(self, Py_ssize_t index) except -1:
        cdef int status = c.ncclSuccess
        while index < self.length:
            if self.calls[index].kind == PYTHON:
                (<object>self.calls[index].extra)((<LinkBase>self.calls[index].link).handle)
                index += 1
                continue
            with nogil:
                while index < self.length and self.calls[index].kind != PYTHON:
                    status = perform((<LinkBase>self.calls[index].link).comm, &self.calls[index])
                    index += 1
                    if status != c.ncclSuccess:
                        break
            if status != c.ncclSuccess:
                check_call(status, &self.calls[index - 1])
        return 0

    def finish(self, int status):
        """Let go of the links once the library's group has ended, then do what was put off."""
        try:
            self.conclude(status)
        finally:
            for release in self.releases:
                release()

    cdef int conclude(self, int status) except -1:
        cdef LinkBase link
        for link in self.held:
            link.release()
        if status != c.ncclSuccess:
            for link in self.held:
                if status != c.ncclInProgress and link.aborting:
                    self.error = link.aborted_error(status)
                link.note(status, self.needed)
        if self.error is None and (status == c.ncclSuccess or status == c.ncclInProgress):
            if self.steps:
                self.steps[0].run_together(self.steps)
            return 0
        self.cancel_steps(0)
        if self.error is not None:
            raise self.error
        return 0

    cdef int cancel_steps(self, Py_ssize_t first) except -1:
        while len(self.steps) > first:
            self.steps.pop().cancel()
        return 0


cdef inline Batch batch_of(native.ThreadState* state):
    if state.batch == NULL:
        batch = Batch.__new__(Batch)
        Py_INCREF(batch)
        state.batch = <PyObject*>batch
    return <Batch>state.batch


def submit_function(LinkBase link not None, function, needed):
    """Issue or defer `function(handle)`, for a call that is made from Python."""
    cdef Call call
    cdef c.ncclResult_t progress = c.ncclSuccess
    cdef native.ThreadState* state = native.thread_state()
    if state.depth:
        call.kind = PYTHON
        call.extra = <void*>function
        batch_of(state).add(state, link, &call, function, needed, None, None)
        return
    try:
        with link as handle:
            function(handle)
            # The function does not say whether it returned InProgress.
            c.ncclCommGetAsyncError(link.comm, &progress)
    except NCCLError as error:
        aborted = link.aborting
        link.note(error.status, needed)
        if aborted:
            raise link.aborted_error(error.status) from None
        raise
    if progress == c.ncclInProgress:
        link.note(progress, needed)


def defer_step(step):
    """Keep a step for the end of this thread's group. False if no group is open."""
    cdef native.ThreadState* state = native.thread_state()
    if state.depth:
        batch_of(state).steps.append(step)
    return state.depth > 0


def release_after_group(release):
    """Call `release` now or, in a group, when that has ended in any way."""
    cdef native.ThreadState* state = native.thread_state()
    if state.depth:
        batch_of(state).releases.append(release)
    else:
        release()


def group_mark():
    """Where this thread's deferred work now ends, for drop_since()."""
    cdef native.ThreadState* state = native.thread_state()
    if state.batch == NULL:
        return 0, 0
    return (<Batch>state.batch).length, len((<Batch>state.batch).steps)


def drop_since(mark):
    """Forget the work deferred after `mark`, unless the library has seen it already."""
    cdef native.ThreadState* state = native.thread_state()
    cdef Py_ssize_t calls = mark[0], steps = mark[1]
    if state.batch != NULL:
        batch = <Batch>state.batch
        batch.length = min(batch.length, max(calls, batch.issued))
        batch.cancel_steps(steps)
