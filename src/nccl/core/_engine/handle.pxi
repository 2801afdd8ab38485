# What every call reads and writes of its communicator: the state, the holds and the history.

from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.pythread cimport PyThread_get_thread_ident

from collections import deque
from queue import SimpleQueue

cdef extern from *:
    """
    /* For what changes only in threads that are attached to the interpreter. */
    #ifdef Py_GIL_DISABLED
    #define attached_add(place, n) __atomic_add_fetch(place, n, __ATOMIC_SEQ_CST)
    #define attached_claim(place, owner) swap_if(place, 0, owner)
    #else
    #define attached_add(place, n) (*(place) += (n))
    #define attached_claim(place, owner) (!*(place) && (*(place) = (owner)))
    #endif
    """
    void attached_add(int* place, int n) noexcept
    bint attached_claim(long* place, long owner) noexcept

cdef tuple STATES = tuple(states.State)
cdef int READY = states.State.READY, IN_PROGRESS = states.State.IN_PROGRESS
cdef int FAILED = states.State.FAILED, DESTROYING = states.State.DESTROYING
cdef int ABORTING = states.State.ABORTING
cdef void* NO_STREAM = <void*>-1
cdef uint64_t NEVER = <uint64_t>-1

#: Handles that have come to need the watchdog.
newly_watched = SimpleQueue()


cdef unsigned int bits(numbers):
    return sum([1 << number for number in set(numbers)])


cdef class HandleBase:
    """The fields of an `ncclComm_t` that calls need. `CommHandle` adds the rest.

    A call *holds* the handle while it is in the library, and nothing frees a held one.
    """

    # Identity and state.
    cdef void* comm  # the library may write this late, and from another thread
    cdef public str id  # the same on every rank
    cdef public object name
    cdef public int rank, nranks, device
    cdef public bint all_ours  # every rank runs this package, and so follows our workarounds
    cdef public bint lent  # other code has the ncclComm_t
    cdef public list kept  # objects that the library may use until the communicator is freed
    cdef readonly list registered  # the tensors among its registered buffers and windows
    cdef readonly dict stages  # memory of our own, by its use
    cdef int current_state
    cdef int holds, group_holds
    cdef readonly long caller, last_caller  # the thread that is making calls, or 0
    cdef int caller_depth
    cdef public bint reserved  # for the calls that have been submitted to the thread `worker`
    cdef public long worker
    cdef public bint reproducible
    cdef int call_flags  # those that every call gets

    # Its counters and history are on the page: see page.pxi.
    cdef readonly Seat seat
    cdef SharedSeat* own
    cdef SharedHead* head
    cdef uint64_t* rings
    cdef Operation* method  # see `Record`
    cdef int interrupts  # how many times Ctrl-C had come when the last call began
    cdef readonly dict in_flight  # the batches that returned InProgress

    # Comparing: see compare.pxi. Once all sends are received, the last two add up to 0 over ranks.
    cdef readonly uint64_t digest  # of all its collectives
    cdef uint64_t exchanges  # counts those that were made of sends
    cdef Peer* peers  # by rank, from the first send or receive
    cdef readonly uint64_t unmatched, balance

    # Streams: see streams.pxi.
    cdef Framework framework  # whose current stream was last asked for
    cdef void* last_stream
    cdef object given_stream, last_streams
    cdef void* known_stream  # the last one that was found to last while its owner does
    cdef object known_stream_owner
    cdef bint known_stream_is_torchs

    # Events: see events.pxi.
    cdef void* settled_stream  # on which a call needs no ordering, or NO_STREAM
    cdef uint64_t settles_at  # the call from which the tail's stream counts as settled
    cdef void* fence
    cdef Event joining  # keeps calls on a side stream in order with the null stream
    cdef Work tail, captured_tail  # the last work outside and inside a graph capture
    cdef readonly object pending_work  # that may still be on a stream, oldest first
    cdef uint64_t listed  # the last call that `pending_work` has reached
    cdef set held_memory  # CuPy's memory that was used by calls since the last event
    cdef size_t held_bytes
    cdef list spare_events, captured
    cdef int polling
    cdef readonly bint hidden_by_capture  # its events cannot be asked while a graph is captured
    cdef readonly object replays  # once a graph has been captured with a timeout
    cdef public bint wants_end  # the watchdog is to `record_end`

    # For the `Timekeeper`, which alone sets the first two.
    cdef double own_seconds  # 0 for NCCL4PY_TIMEOUT's
    cdef public object pending_error  # what the program's next call raises
    cdef int watched, waiters
    cdef bint timed
    cdef int events_left  # in this tick of the watchdog, before only some timed calls get one
    cdef uint64_t timed_from  # calls are flagged TIMED once `begun` is this high
    cdef uint64_t skipped_from  # the first timed call that no event follows yet, or 0

    # What `observe` has asked for.
    cdef object workarounds, checker, ranges
    cdef bint needs_device, follows_streams, launches_at_once
    cdef void* shown_stream  # the last that the workarounds were told of
    cdef bint lists_counts  # the library's all-to-all with counts serves, not sends and receives
    cdef uint64_t rerouted, succeeds_early  # sets of operations
    cdef unsigned int rerouted_types, rerouted_ops  # sets of the library's codes, as bits

    def __cinit__(self):
        self.rank = self.device = -1
        self.tail = Work.__new__(Work)  # on the null stream, which raw callers may have used
        self.kept, self.registered, self.held_memory = [], [], set()
        self.in_flight, self.pending_work, self.spare_events, self.captured = {}, deque(), [], []
        self.stages, self.last_streams = {}, deque(maxlen=4)
        self.timed_from, self.events_left = NEVER, EVENTS_IN_A_TICK
        self.sit(NO_SEAT)

    def __dealloc__(self):
        PyMem_Free(self.peers)

    # What the engine needs of `CommHandle`. engine.pyi says what each is for.

    def require(self, operation):
        raise NotImplementedError

    def close(self, why, abort):
        raise NotImplementedError

    def lose_user(self):
        raise NotImplementedError

    def locate(self, error):
        raise NotImplementedError

    def closed_error(self):
        raise NotImplementedError

    def failed(self, error, first, culprit, place, shared):
        raise NotImplementedError

    @property
    def timeout(self):
        raise NotImplementedError

    def wait(self, finished, awaited):
        raise NotImplementedError

    def wait_for(self, stream, seconds, awaited):
        raise NotImplementedError

    def fp8_kind(self):
        raise NotImplementedError

    def custom_op(self, op, element):
        raise NotImplementedError

    def in_rank_order(self, call, at_once):
        raise NotImplementedError

    def seats_by_rank(self):
        raise NotImplementedError

    @property
    def title(self):
        who = f"rank {self.rank} of {self.nranks}" if self.nranks else "a rank"
        return f'{who} on "{self.name}"'

    cpdef sit(self, Seat seat):
        self.seat, self.own = seat, seat.shared
        self.head, self.rings = seat.page.head, seat.page.rings
        self.own.on_gpu = self.device >= 0

    cpdef stop_counting(self):
        """From now on the library may get calls that we do not see."""
        self.own.uncounted = True

    def retract(self):
        """The library has refused our last calls. The program may go on to make others."""
        self.own.uncounted = self.own.retracted = True

    @property
    def has_all_ranks_on_page(self):
        return self.head.taken == self.nranks <= self.head.seats

    @property
    def begun(self):
        return self.own.begun

    @property
    def returned(self):
        return self.own.returned

    @property
    def launched(self):
        return self.own.launched

    @property
    def finished(self):
        return self.own.finished

    def transfers(self):
        """By peer, how many sends and receives have been compared."""
        cdef int rank
        return {
            rank: (self.peers[rank].turns[SENDING], self.peers[rank].turns[RECEIVING])
            for rank in range(0 if self.peers == NULL else self.nranks)
            if self.peers[rank].turns[SENDING] or self.peers[rank].turns[RECEIVING]
        }

    @property
    def ptr(self):
        return <intptr_t>self.comm

    @ptr.setter
    def ptr(self, intptr_t value):
        self.comm = <void*>value

    @property
    def ptr_address(self):
        return <intptr_t>&self.comm

    @property
    def state(self):
        return STATES[atomic_read(&self.current_state)]

    @property
    def closed(self):
        return atomic_read(&self.current_state) >= DESTROYING

    def move(self, int state, sources=None):
        """Go to `state` if the table allows that from here, and `sources` too. True if it did."""
        cdef int now
        allowed = states.SOURCES[state]
        while True:
            now = atomic_read(&self.current_state)
            if now not in allowed or (sources is not None and now not in sources):
                return False
            if swap_if(&self.current_state, now, state):
                return True

    @property
    def held(self):
        return atomic_read(&self.holds) > 0

    @property
    def held_by_open_group(self):
        return atomic_read(&self.group_holds) > 0

    @cython.final
    cdef inline int hold(self) except -1:
        # Count first and look second; a closer does the reverse, so one sees the other.
        attached_add(&self.holds, 1)
        if atomic_read(&self.current_state) >= DESTROYING:
            self.release()
            raise self.closed_error()
        return 0

    @cython.final
    cdef inline void release(self) noexcept:
        attached_add(&self.holds, -1)

    @cython.final
    cdef inline int claim(self) except -1:
        """Keep other threads from making calls: the ranks could not agree on their order."""
        cdef long thread = PyThread_get_thread_ident()
        if self.reserved and self.worker != thread:
            raise messages.behind_submitted_calls()
        if not attached_claim(&self.caller, thread) and self.caller != thread:
            raise messages.two_threads(self.title)
        self.last_caller = thread
        self.caller_depth += 1
        return 0

    @cython.final
    cdef inline void unclaim(self) noexcept:
        self.caller_depth -= 1
        if not self.caller_depth:
            self.caller = 0

    @cython.final
    cdef inline int enter(self) except -1:
        self.claim()
        try:
            return self.hold()
        except BaseException:
            self.unclaim()
            raise

    @cython.final
    cdef inline void leave(self) noexcept:
        self.release()
        self.unclaim()

    def as_steps_of(self, str method, function):
        """Call `function()`, and record the calls that it makes under the name `method`."""
        cdef Operation* outer = self.method
        self.method = operation_named(method)
        try:
            return function()
        finally:
            self.method = outer

    def holding(self, function, *arguments):
        """Call `function(ptr, *arguments)` while nothing can free the handle."""
        cdef native.ThreadState* thread = native.thread_state()
        self.hold()
        thread.busy += 1
        try:
            return function(<intptr_t>self.comm, *arguments)
        finally:
            thread.busy -= 1
            self.release()

    def awaiting(self, function):
        """`holding`, for a wait that has a timeout of its own in place of the watchdog's."""
        attached_add(&self.waiters, 1)
        try:
            return self.holding(lambda _: function())
        finally:
            attached_add(&self.waiters, -1)

    @property
    def has_waiter(self):
        return self.waiters > 0

    @property
    def in_library(self):
        """Whether a call has entered the library and not yet returned."""
        return self.own.returned != self.own.begun

    @property
    def was_interrupted(self):
        """Whether Ctrl-C has come since the call that is in the library began."""
        return self.in_library and self.interrupts != atomic_read(&interrupts)

    @cython.final
    cdef inline void keep_stream(self, stream) except *:
        # RCCL goes back to a call's stream in the next call, by when it might be collected.
        if stream is not self.given_stream:
            self.given_stream = stream
            self.last_streams.append(stream)

    def watch_calls(self, double own, bint timed):
        """Take `own` seconds in place of NCCL4PY_TIMEOUT. With `timed`, calls are watched."""
        self.own_seconds, self.timed = own, timed
        self.timed_from, self.skipped_from = 0 if timed else NEVER, 0
        if timed and self.comm != NULL:
            self.watch()

    def observe(self, workarounds, checker, ranges):
        """Have the calls of this handle pass by these. Each may be None."""
        self.workarounds, self.checker, self.ranges = workarounds, checker, ranges
        self.lists_counts = self.nranks > 1 and symbols.find("ncclAlltoAllv") != 0
        if workarounds is not None:
            self.needs_device = workarounds.needs_device
            self.launches_at_once = not workarounds.may_return_early
            if workarounds.follows_streams and not self.follows_streams:
                self.follows_streams = True
                self.settled_stream = self.shown_stream = NO_STREAM
            self.rerouted = operation_set(workarounds.kinds)
            self.succeeds_early = operation_set(workarounds.succeeds_early)
            self.rerouted_types = bits(workarounds.datatypes)
            self.rerouted_ops = bits(workarounds.ops)
        if checker is not None or ranges is not None or self.needs_device:
            self.call_flags |= OBSERVED

    @cython.final
    cdef inline int watch(self) except -1:
        if self.device >= 0 and swap_if(&self.watched, 0, 1):
            newly_watched.put(self)
        return 0

    def keep_watching(self):
        """For the watchdog: whether the handle has work out. If not, its next call will say so."""
        swap_if(&self.watched, 1, 0)
        if self.timed:
            self.events_left, self.timed_from = EVENTS_IN_A_TICK, 0
        owing = self.pending_work or self.in_library or self.first_without_event or self.wants_end
        return bool(owing) and not self.closed and swap_if(&self.watched, 0, 1)

    @property
    def first_without_event(self):
        """The first of the latest timed calls, if no event follows those yet; or 0."""
        return self.skipped_from if self.skipped_from <= self.own.launched else 0

    def ask_for_end(self):
        """Have the watchdog find out when the calls so far have finished."""
        self.wants_end = self.device >= 0
        self.watch()

    @cython.final
    cdef inline void admit(self, Call* call, bint simulated=False) noexcept:
        """Number a call that is about to enter the library, and remember it."""
        cdef SharedSeat* own = self.own
        cdef Record* record = &call.record
        record.sequence, record.method = own.begun + 1, self.method
        if has_trait(call, COLLECTIVE) and not simulated:
            record.collective = own.collectives = own.collectives + 1
        cdef Entry* entry = &own.history[record.sequence % HISTORY]
        entry.record, entry.turn, entry.layout = record[0], 0, call.layout
        entry.kind = record.operation.number
        entry.method = NOT_A_STEP if self.method == NULL else self.method.number
        if record.element != NULL:
            memcpy(entry.dtype, (<Element>record.element).short_name, DTYPE_BYTES)
        store_word(&own.begun, record.sequence)
        self.interrupts = interrupts
        self.last_stream = NULL if record.flags & JOINS_NULL else call.stream
        if not has_trait(call, BLOCKING):
            own.launched = record.sequence

    @cython.final
    cdef void flag(self, uint64_t first, uint64_t last, int flag) noexcept:
        cdef uint64_t sequence
        for sequence in range(first, last + 1):
            if self.own.history[sequence % HISTORY].record.sequence == sequence:
                self.own.history[sequence % HISTORY].record.flags |= flag

    def flag_failed(self, uint64_t first, uint64_t last):
        self.flag(first, last, FAILED_CALL)

    def saw_finish(self, uint64_t sequence, size_t stream):
        """Note that `stream` was idle after the call `sequence` had returned."""
        if sequence == self.own.begun and <void*>stream == self.last_stream:
            self.own.finished = sequence
            if self.held_memory:
                take_held_memory(self)
        self.captured.clear()
        self.poll_events()

    def record_end(self):
        """See that `pending_work` is empty only when all calls so far have finished."""
        record_end(self)

    def follow_work(self, size_t stream):
        """Make `stream` wait for every call so far."""
        if self.device >= 0 and has_runtime():
            follow_work(self, <void*>stream)

    @property
    def was_captured(self):
        return self.captured_tail is not None

    def poll_events(self):
        """Take finished work off `pending_work`, and return what only that kept alive."""
        return poll_events(self)

    def forget_work(self):
        """Let go of what the library's work used, now that the communicator has been freed."""
        self.in_flight.clear()
        self.pending_work.clear()
        self.stages.clear()
        self.spare_events.clear()
        self.captured.clear()
        self.held_memory.clear()
        self.registered.clear()
        self.joining = self.tail.event = self.tail.needed = None
        if self.fence != NULL:
            spare_fences.setdefault(self.device, []).append(<size_t>self.fence)
            self.fence = NULL

    def launch_deferred(self, batches):
        """Do what had to wait until the library had launched these batches' calls."""
        for batch in batches:
            if self.in_flight.pop(batch, None) is not None:
                (<Batch?>batch).follow_up(self)

    def history(self, uint64_t first=0):
        return [call for call, _, _ in self.seat.read(first, True)]


def claiming(handles, function):
    """Call `function()` while no other thread can make a call on any of `handles`."""
    claimed = []
    try:
        for handle in handles:
            (<HandleBase?>handle).claim()
            claimed.append(handle)
        return function()
    finally:
        for handle in claimed:
            (<HandleBase>handle).unclaim()
