# Work on the GPU around a call: ordering streams, and recording an event at the call's end.
#
# Several of RCCL's kernels do not wait for a call on another stream, and share its buffers. So a
# call on a new stream waits here for the handle's last one, and a handle's calls run as one chain.

ctypedef struct Runtime:
    int (*get_device)(int*) noexcept nogil
    int (*set_device)(int) noexcept nogil
    int (*take_error)() noexcept nogil
    int (*create_stream)(void**, unsigned int, int) noexcept nogil
    int (*create_event)(void**, unsigned int) noexcept nogil
    int (*destroy_event)(void*) noexcept nogil
    int (*record_event)(void*, void*) noexcept nogil
    int (*query_event)(void*) noexcept nogil
    int (*wait_for_event)(void*, void*, unsigned int) noexcept nogil
    int (*ask_capture)(void*, int*) noexcept nogil
    int (*swap_capture_mode)(int*) noexcept nogil

cdef enum:
    RELAXED_CAPTURE = 2
    FIRST_CAPTURE_ERROR = 900
    LAST_CAPTURE_ERROR = 908
    NON_BLOCKING = 1
    LOW_PRIORITY = 1
    POLL_EVERY = 32
    # Until a handle has made this many calls on one stream, an event marks the end of each. After
    # that, a call on another stream waits for all that is on the first one by then.
    CALLS_TO_SETTLE = 64
    # An event costs several times a call. So in a burst of calls with a timeout, only the first
    # ones in each tick of the watchdog get one each, and after those only one in so many.
    EVENTS_IN_A_TICK = 32
    RUN = 16

LONGEST_RUN = RUN

cdef Runtime gpu
cdef int NOT_READY = _runtime.NOT_READY, DISABLE_TIMING = _runtime.EVENT_DISABLE_TIMING
cdef bint on_hip
cdef int generation = 0  # of forks
# By GPU. torch's allocator may use a fence at any later time, so none is ever destroyed.
cdef dict spare_fences = {}


cdef bint has_runtime() except -1:
    global on_hip
    if gpu.get_device == NULL and (runtime := _runtime.find()) is not None:
        on_hip = not runtime.nvidia
        bind(&gpu.set_device, runtime.address("SetDevice"))
        bind(&gpu.take_error, runtime.address("GetLastError"))
        bind(&gpu.create_stream, runtime.address("StreamCreateWithPriority"))
        bind(&gpu.create_event, runtime.address("EventCreateWithFlags"))
        bind(&gpu.destroy_event, runtime.address("EventDestroy"))
        bind(&gpu.record_event, runtime.address("EventRecord"))
        bind(&gpu.query_event, runtime.address("EventQuery"))
        bind(&gpu.wait_for_event, runtime.address("StreamWaitEvent"))
        bind(&gpu.ask_capture, runtime.address("StreamIsCapturing"))
        bind(&gpu.swap_capture_mode, runtime.address("ThreadExchangeStreamCaptureMode"))
        bind(&gpu.get_device, runtime.address("GetDevice"))  # last: it shows that all are bound
    return gpu.get_device != NULL


cdef inline int gpu_check(int status, str function) except -1:
    if status:
        _runtime.find().check(function, status)
    return 0


cdef int enter_device(int device) except -2:
    """Make a GPU current, and return the one to go back to, or NONE."""
    cdef int previous
    gpu_check(gpu.get_device(&previous), "GetDevice")
    if previous == device:
        return NONE
    gpu_check(gpu.set_device(device), "SetDevice")
    return previous


cdef inline void leave_device(int previous) noexcept:
    if previous != NONE:
        gpu.set_device(previous)


cdef inline void swap_capture_mode(int* mode) noexcept nogil:
    if gpu.swap_capture_mode != NULL:
        gpu.swap_capture_mode(mode)


cdef bint is_capturing(void* stream) except -1:
    cdef int capture = 0
    if stream != NULL and gpu.ask_capture != NULL:
        gpu_check(gpu.ask_capture(stream, &capture), "StreamIsCapturing")
    return capture != 0


@cython.final
cdef class Event:
    cdef void* handle
    cdef int generation

    def __dealloc__(self):
        if self.handle != NULL and self.generation == generation:
            gpu.destroy_event(self.handle)


cdef inline Event spare_event(HandleBase handle):
    cdef Event event
    try:
        return handle.spare_events.pop()
    except IndexError:
        event = Event.__new__(Event)
        event.generation = generation
        gpu_check(gpu.create_event(&event.handle, DISABLE_TIMING), "EventCreate")
        return event


cdef Event recorded_on(HandleBase handle, void* stream):
    cdef Event event = spare_event(handle)
    cdef int status
    with nogil:  # a full queue makes it wait
        status = gpu.record_event(event.handle, stream)
    gpu_check(status, "EventRecord")
    return event


cdef int wait_for(void* stream, Event event) except -1:
    cdef int status
    with nogil:
        status = gpu.wait_for_event(stream, event.handle, 0)
    return gpu_check(status, "StreamWaitEvent")


cdef inline int order_by(void* event, void* earlier, void* later) noexcept nogil:
    return gpu.record_event(event, earlier) or gpu.wait_for_event(later, event, 0)


cdef int order(HandleBase handle, void* earlier, void* later) except -1:
    cdef Event event = spare_event(handle)
    cdef int status
    with nogil:
        status = order_by(event.handle, earlier, later)
    handle.spare_events.append(event)
    return gpu_check(status, "EventRecord or StreamWaitEvent")


cdef void* fence_of(HandleBase handle) except? NULL:
    """A stream of our own that does nothing but wait for the handle's calls on borrowed streams.

    HIP reads an event's stream without checking that it still exists, so only the fence's events
    are used after such a call. Its low priority keeps it out of the program's hardware queues.
    """
    cdef int status, mode = RELAXED_CAPTURE
    if handle.fence != NULL or not has_runtime():
        return handle.fence
    try:
        handle.fence = <void*><size_t>spare_fences[handle.device].pop()
    except LookupError:
        previous = enter_device(handle.device)
        swap_capture_mode(&mode)
        status = gpu.create_stream(&handle.fence, NON_BLOCKING, LOW_PRIORITY)
        swap_capture_mode(&mode)
        leave_device(previous)
        gpu_check(status, "StreamCreateWithPriority")
    return handle.fence


@cython.final
@cython.freelist(16)
cdef class Work:
    """A run of one handle's calls on one stream."""

    cdef void* stream
    cdef void* joined
    cdef object stream_owner
    cdef int flags
    cdef readonly uint64_t first, last
    cdef readonly uint64_t skipped_from  # if its event also stands for earlier timed calls
    cdef readonly bint exact  # its event follows the calls at once, with no other work between
    cdef Event event
    cdef bint listed  # in the handle's `pending_work`
    cdef object needed

    cdef inline void* lasting_stream(self, HandleBase handle) noexcept:
        """A stream that is past these calls when it is idle, and that still exists."""
        return handle.fence if self.flags & BORROWED_STREAM else self.stream

    cdef int open(self, HandleBase handle) except -1:
        """Order the stream after what its calls must follow."""
        cdef Work tail = handle.tail
        previous = enter_device(handle.device)
        try:
            if is_capturing(self.stream):
                # A graph is ordered when it is launched, and its events can never be asked.
                self.flags = self.flags & (KEEPS_BUFFERS | BORROWED_STREAM) | CAPTURED
                self.follow_in_capture(handle, tail)
                self.follow_in_capture(handle, handle.captured_tail)
                handle.stop_counting()
                if handle.timed:
                    handle.replays = handle.replays or replays.Replays()
                    handle.replays.before_calls(<size_t>self.stream)
                    self.flags |= TIMED
                return 0
            if self.flags & JOINS_NULL:
                order(handle, NULL, self.stream)
                if self.joined != NULL:
                    order(handle, self.joined, self.stream)
            if self.stream == tail.stream or (tail.stream == NULL and self.flags & JOINS_NULL):
                return 0
            if self.first == 1 and not handle.lent:
                return 0
            if tail.event is not None and tail.last + 1 == self.first:
                wait_for(self.stream, tail.event)
            elif not is_capturing(tail.lasting_stream(handle)):
                order(handle, tail.lasting_stream(handle), self.stream)
        finally:
            leave_device(previous)
        return 0

    cdef int follow_in_capture(self, HandleBase handle, Work earlier) except -1:
        if earlier is not None and not earlier.flags & BORROWED_STREAM:
            if earlier.stream != self.stream and is_capturing(earlier.stream):
                order(handle, earlier.stream, self.stream)
        return 0

    cdef int close(self, HandleBase handle, needed) except -1:
        """Once the calls are on the stream, have others wait for them, and record an event."""
        if self.flags & (CAPTURED | BORROWED_STREAM) or self.stream != handle.tail.stream:
            handle.settles_at = self.last + CALLS_TO_SETTLE
        handle.settled_stream = self.stream if self.last >= handle.settles_at else NO_STREAM
        if self.flags & CAPTURED:
            handle.flag(self.first, self.last, CAPTURED)
            handle.captured_tail = self
            if self.flags & KEEPS_BUFFERS:
                handle.captured.append(needed)
            if self.flags & TIMED:
                handle.replays.after_calls(<size_t>self.stream)
            return 0
        if handle.captured:
            handle.captured.clear()
        previous = enter_device(handle.device)
        try:
            if self.flags & BORROWED_STREAM:
                order(handle, self.stream, fence_of(handle))
            self.event, self.exact = recorded_on(handle, self.lasting_stream(handle)), True
            if self.flags & JOINS_NULL:
                wait_for(NULL, self.event)
                if self.joined != NULL:
                    wait_for(self.joined, self.event)
        finally:
            leave_device(previous)
        former, handle.tail = handle.tail, self
        if not former.listed and former.event is not None:
            handle.spare_events.append(former.event)
        if self.flags & KEEPS_BUFFERS:
            self.needed = needed
        if self.flags & (TIMED | KEEPS_BUFFERS) or handle.held_memory:
            self.enlist(handle)
        if self.flags & TIMED:
            handle.events_left -= handle.events_left > 0
            # Without an event, only the other ranks' counters can show that a call is stuck.
            if not (handle.events_left or handle.own.uncounted) and handle.has_all_ranks_on_page:
                handle.timed_from, handle.skipped_from = self.last + RUN - 1, self.last + 1
        return 0

    cdef int enlist(self, HandleBase handle) except -1:
        """Have `poll_events` follow this work, and let go of CuPy's memory when it ends."""
        if handle.held_memory and self.last == handle.own.begun:
            self.needed = self.needed, take_held_memory(handle)
        if 0 < handle.skipped_from <= self.last:
            self.skipped_from = handle.skipped_from if handle.skipped_from < self.first else 0
            handle.skipped_from = self.last + 1 if handle.timed_from else 0
        self.listed, handle.listed = True, max(handle.listed, self.last)
        handle.pending_work.append(self)
        if len(handle.pending_work) % POLL_EVERY == 0:
            poll_events(handle)
        return handle.watch()

    cdef bint has_passed(self, HandleBase handle) noexcept:
        cdef int status = FIRST_CAPTURE_ERROR, capture = 0, mode = RELAXED_CAPTURE
        with nogil:
            # In any other mode, asking would spoil a graph that some thread is capturing. Up to
            # ROCm 7.2 it does in this one too, if the event's own stream is in the capture.
            swap_capture_mode(&mode)
            if on_hip and self.stream != NULL and gpu.ask_capture != NULL:
                if not self.flags & BORROWED_STREAM:
                    gpu.ask_capture(self.stream, &capture)
            if not capture:
                status = gpu.query_event(self.event.handle)
            swap_capture_mode(&mode)
            if status:
                gpu.take_error()
        handle.hidden_by_capture = FIRST_CAPTURE_ERROR <= status <= LAST_CAPTURE_ERROR
        # Nothing more will run on a stream that has failed.
        return status != NOT_READY and not handle.hidden_by_capture


cdef set take_held_memory(HandleBase handle):
    taken, handle.held_memory, handle.held_bytes = handle.held_memory, set(), 0
    return taken


cdef int record_end(HandleBase handle) except -1:
    """See that `pending_work` reaches the last call, which may have gone with no event."""
    # Another thread may be making a call, which then is not on its stream yet.
    cdef uint64_t last = min(handle.own.launched, handle.own.returned)
    cdef Work tail = handle.tail, end = Work.__new__(Work)
    if handle.device < 0 or not has_runtime() or handle.in_flight:
        return 0
    if last <= max(handle.own.finished, handle.listed):
        handle.skipped_from = 0 if handle.skipped_from <= last else handle.skipped_from
        return 0
    end.stream, end.stream_owner, end.flags = tail.stream, tail.stream_owner, tail.flags
    end.first, end.last = last + (0 < handle.skipped_from <= last), last
    cdef void* stream = end.lasting_stream(handle)
    cdef int status, device = handle.device
    cdef bint hidden = False
    try:
        end.event = handle.spare_events.pop()
    except IndexError:
        end.event = Event.__new__(Event)
        end.event.generation = generation
    # While another thread waits in a copy to pageable memory, any call to the runtime may block.
    with nogil:
        status = record_apart(&end.event.handle, stream, device, &hidden)
    gpu_check(status, "EventRecord")
    handle.hidden_by_capture = hidden
    return 0 if hidden else end.enlist(handle)


cdef int record_apart(void** event, void* stream, int device, bint* hidden) noexcept nogil:
    """Record an event, made if need be, outside any capture. If `hidden`, it must not be asked."""
    cdef int previous = device, status = gpu.get_device(&previous)
    if status == 0 and previous != device:
        status = gpu.set_device(device)
    if status == 0 and event[0] == NULL:
        status = gpu.create_event(event, DISABLE_TIMING)
    hidden[0] = would_join_capture(stream)
    if status == 0 and not hidden[0]:
        status = gpu.record_event(event[0], stream)
        hidden[0] = would_join_capture(stream)
    if previous != device:
        gpu.set_device(previous)
    return status


cdef bint would_join_capture(void* stream) noexcept nogil:
    """`is_capturing`, also for the null stream, which gives an error if a blocking one is."""
    cdef int capture = 0
    if gpu.ask_capture != NULL and gpu.ask_capture(stream, &capture):
        gpu.take_error()
        return True
    return capture != 0


cdef int follow_work(HandleBase handle, void* stream) except -1:
    cdef void* last = handle.tail.lasting_stream(handle)
    previous = enter_device(handle.device)
    try:
        return 0 if last == stream or is_capturing(last) else order(handle, last, stream)
    finally:
        leave_device(previous)


cdef list poll_events(HandleBase handle):
    cdef Work work, newest
    cdef list released = []
    if not handle.pending_work or not swap_if(&handle.polling, 0, 1):
        return released
    try:
        newest = handle.pending_work[-1]
        all_passed = newest.has_passed(handle)
        while handle.pending_work:
            work = handle.pending_work[0]
            if not (all_passed and work.stream == newest.stream or work.has_passed(handle)):
                break
            handle.pending_work.popleft()
            if atomic_read(&handle.current_state) < ABORTING:  # an abort, too, lets events pass
                handle.own.finished = max(handle.own.finished, work.last)
            if work is not handle.tail:
                handle.spare_events.append(work.event)
            if work.needed is not None:
                released.append(work.needed)
                work.needed = None
            if work is newest:
                break
    except IndexError:  # the handle has been freed meanwhile
        pass
    finally:
        swap_if(&handle.polling, 1, 0)
    return released


def let_go(list objects not None):
    """Drop objects whose finalizers may free GPU memory, without spoiling any thread's capture."""
    cdef int mode = RELAXED_CAPTURE
    swap_capture_mode(&mode)
    objects.clear()
    swap_capture_mode(&mode)


def _note_fork():
    global generation
    generation += 1


os.register_at_fork(after_in_child=_note_fork)
